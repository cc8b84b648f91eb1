"""Parts by name: backbones, losses, margins and benchmarks, with the config sections that choose them.

A `Registry` maps a name to the function that builds the part. That function's typed arguments are the part's
`Option`s, against which a `PartSettings` section is validated.
"""

import inspect
import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, GetPydanticSchema, TypeAdapter, ValidationError, model_validator

from vmffl.errors import InputError, suggestion
from vmffl.plugins import load_plugins
from vmffl.settings import OptionError, Settings, problem_text

logger = logging.getLogger(__name__)

Built = TypeVar("Built")
Function = TypeVar("Function", bound=Callable[..., Any])

# A field declared as `SharedOption[T]` is a T to a type checker, but pydantic stores and dumps it as it is.
# It is validated against the signature of the part that the section names, like any other option.
_SHARED = GetPydanticSchema(lambda _declared_type, schema_of: schema_of(Any))
_Declared = TypeVar("_Declared")
SharedOption = Annotated[_Declared, _SHARED]


class Option(NamedTuple):
    """The type and the default of one option. A required option has `inspect.Parameter.empty` as default."""

    annotation: object
    default: object = inspect.Parameter.empty

    @property
    def is_required(self) -> bool:
        """Whether the option has no default."""
        return self.default is inspect.Parameter.empty

    def is_set_by(self, value: object) -> bool:
        """Return whether a config's value sets the option. Null selects the default, unless it is valid."""
        return value is not None or type(None) in get_args(self.annotation)

    def parse(self, key: str, value: object) -> object:
        """Convert a config's value, or the text of an override, to the option's type. Raise `OptionError`."""
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        # The type is wrapped in a tuple because TypeAdapter rejects a config for a model or a dataclass.
        adapter = TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
        try:
            return adapter.validate_python((value,))[0]
        except ValidationError as error:
            raise OptionError(key, problem_text(error.errors()[0])) from None


class Registry(dict[str, Callable[..., Built]], Generic[Built]):
    """A dictionary from names to the functions that build the parts of one kind.

    A name that ends in `/`, such as `timm/`, is a family of parts. Its function takes the text after the
    slash as an extra first argument.

    Args:
        kind: What the parts are called in messages, such as "backbone".
        supplied: The number of leading arguments of each function that vmffl supplies. The remaining
            arguments are the part's options.
    """

    def __init__(self, kind: str, supplied: int) -> None:
        super().__init__()
        self.kind = kind
        self._supplied = supplied
        self._built_in: frozenset[str] = frozenset()

    def mark_as_built_in(self) -> None:
        """Reserve the names that are registered so far. Later parts count as a user's own."""
        self._built_in = frozenset(self)

    def register(self, name: str) -> Callable[[Function], Function]:
        """Return a decorator that registers a function under a name.

        Args:
            name: The name of the part, or of a family if it ends in `/`.

        Returns:
            A decorator that registers its argument and returns it unchanged.

        Raises:
            InputError: `name` is empty or is not a string. The decorator raises it if `name` belongs to a
                built-in part.
        """
        if not isinstance(name, str) or not name:
            raise InputError(f'register_{self.kind} needs a name, as in @register_{self.kind}("mine")')

        def decorator(function: Function) -> Function:
            if name in self._built_in:
                raise InputError(f"'{name}' is a built-in {self.kind}. Register yours under another name.")
            if name in self and (old := _source(self[name])) != (new := _source(function)):
                logger.warning(f"the {self.kind} '{name}' from {new} replaces the one from {old}")
            self[name] = function
            return function

        return decorator

    def find(self, name: str) -> Callable[..., Built]:
        """Look up the function that builds a part. If the name is unknown, the plugins are loaded first.

        Args:
            name: The name of the part.

        Returns:
            The function. For a member of a family, its first argument is already bound.

        Raises:
            InputError: No part has this name.
        """
        prefix, slash, member = name.partition("/")
        family = prefix + slash
        if name not in self and family not in self:
            load_plugins()
        if member and family in self:
            return partial(self[family], member)
        if name not in self or name.endswith("/"):
            raise InputError(
                f"there is no {self.kind} '{name}'. {suggestion(name, self.names())} "
                "If it comes from a plugin, load the file that registers it: "
                "run `vmffl --plugin FILE.py COMMAND`, set VMFFL_PLUGINS=FILE.py, "
                "or import the file in Python."
            )
        return self[name]

    def names(self) -> list[str]:
        """List the registered names.

        Returns:
            The names as a user writes them. A family has the form `timm/NAME`.
        """
        return [f"{name}NAME" if name.endswith("/") else name for name in self]

    def is_built_in(self, name: str) -> bool:
        """Check whether a part comes with vmffl.

        Args:
            name: The name of the part.

        Returns:
            True for a built-in part, and False for one that a user or a plugin registered.

        Raises:
            InputError: No part has this name.
        """
        self.find(name)  # This rejects an unknown name.
        prefix, slash, _ = name.partition("/")
        return prefix + slash in self._built_in

    def options(self, name: str) -> dict[str, Option]:
        """Read the options of a part from the signature of its function.

        Args:
            name: The name of the part.

        Returns:
            The type and the default of each option, by the option's name.

        Raises:
            InputError: No part has this name.
        """
        function = self.find(name)
        parameters = list(inspect.signature(function).parameters.values())
        return {
            parameter.name: Option(_type_of(parameter, function), parameter.default)
            for parameter in parameters[self._supplied :]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }

    def arguments(self, name: str, section: Mapping[str, object]) -> dict[str, Any]:
        """Collect the keyword arguments for a part's function.

        Args:
            name: The name of the part.
            section: The keys and values of a validated config section.

        Returns:
            Every option of the part, with its value in `section` or else its default.

        Raises:
            InputError: No part has this name.
        """
        return {
            key: section[key] if key in section and option.is_set_by(section[key]) else option.default
            for key, option in self.options(name).items()
        }

    def create(self, name: str, /, *supplied: object, **options: object) -> Built:
        """Build a part by calling its function.

        Args:
            name: The name of the part.
            *supplied: The leading arguments, which vmffl supplies.
            **options: The part's options.

        Returns:
            The result of the function.

        Raises:
            InputError: No part has this name, or its function raised an error. Only an `OSError` from a
                built-in part is passed on unchanged.
        """
        try:
            return self.find(name)(*supplied, **options)
        except InputError:
            raise
        except Exception as error:  # A user's code can raise anything.
            if isinstance(error, OSError) and self.is_built_in(name):
                raise
            raise InputError.caused_by(f"the {self.kind} '{name}' could not be built", error) from error


def _module_name(function: Callable[..., object]) -> str:
    while isinstance(function, partial):
        function = function.func
    return function.__module__


def _source(function: Callable[..., object]) -> str:
    """Return the file that defines a function, or the name of its module if that has no file."""
    name = _module_name(function)
    return getattr(sys.modules.get(name), "__file__", None) or name


def _type_of(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    """Return the annotated type. If there is none that can be resolved, return the type of the default."""
    if parameter.annotation is not parameter.empty:
        # One annotation is evaluated alone, since the others may use names that only a type checker imports.
        alone = SimpleNamespace(__annotations__={"option": parameter.annotation})
        module = sys.modules.get(_module_name(function))
        with suppress(NameError):
            return get_type_hints(alone, vars(module) if module else {}, include_extras=True)["option"]
    if isinstance(parameter.default, bool | int | float | str):
        return type(parameter.default)
    return Any


class Part(NamedTuple):
    """The part that a section names."""

    description: str  # For messages, as in "the loss vmf with the margin arcface".
    options: dict[str, Option]
    is_built_in: bool


class PartSettings(Settings):
    """A config section that names a part, with that part's options beside the name.

    A section has three kinds of key:

    - Ordinary fields, such as the name, belong to the section whichever part it names.
    - `SharedOption` fields are options of built-in parts that every section has as attributes and in its
      dump, at the field's default while they are unset. The declared type is that of the built-in parts:
      a plugin may have an option of the same name and another type.
    - The part's other options are stored as pydantic's extra keys.
    """

    model_config = ConfigDict(extra="allow")
    registry: ClassVar[Registry[Any]]
    name_key: ClassVar[str] = "name"

    def options(self) -> dict[str, Any]:
        """Collect the options with which the selected part is built.

        Returns:
            The value of every option of the part, by name. An option that is not set has the part's default.
        """
        return self.registry.arguments(getattr(self, self.name_key), dict(self))

    @classmethod
    def _spelled(cls, name: str) -> str:
        """Return the registered spelling of a name. A subclass may accept other spellings."""
        return name

    @classmethod
    def _find_part(cls, name: str, section: Mapping[str, object]) -> Part:
        """Look up a part. A subclass may add options that depend on the rest of the section."""
        description = f"the {cls.registry.kind} {name}"
        return Part(description, cls.registry.options(name), cls.registry.is_built_in(name))

    @model_validator(mode="before")
    @classmethod
    def _validate_options(cls, section: object) -> object:
        if not isinstance(section, Mapping):
            return section
        name = cls._name_in(section)
        if name is None:
            return dict(section)  # Pydantic reports what is wrong with the name.
        part = cls._find_part(name, section)
        values = cls._parse_options(part, {**section, cls.name_key: name})

        # Defaults are recorded, so that a model still opens if they change later. The shared options of a
        # built-in part are the exception: those stay unset.
        unrecorded = set(cls.model_fields) if part.is_built_in else cls._ordinary_fields()
        for key, option in part.options.items():
            if key in values:
                continue
            if option.is_required:
                raise OptionError(key, f"{part.description} needs this option")
            if key not in unrecorded and _is_plain_data(option.default):
                values[key] = option.default
        return dict(sorted(values.items()))

    @classmethod
    def _name_in(cls, section: Mapping[str, object]) -> str | None:
        """Return the name of a section's part, or None if that is missing or is not text."""
        name = section.get(cls.name_key, cls.model_fields[cls.name_key].default)
        return cls._spelled(name) if isinstance(name, str) else None

    @classmethod
    def _shared_defaults(cls) -> dict[str, object]:
        return {key: field.default for key, field in cls.model_fields.items() if _SHARED in field.metadata}

    @classmethod
    def _ordinary_fields(cls) -> set[str]:
        return cls.model_fields.keys() - cls._shared_defaults().keys()

    @classmethod
    def _parse_options(cls, part: Part, section: Mapping[str, object]) -> dict[str, object]:
        """Return the section with its options parsed and the unset ones left out, or raise OptionError."""
        ordinary_fields = cls._ordinary_fields()
        shared_defaults = cls._shared_defaults()
        values = {}
        for key, value in section.items():
            if key in ordinary_fields:
                values[key] = value  # Pydantic validates it.
            elif key in part.options:
                if part.options[key].is_set_by(value):
                    values[key] = part.options[key].parse(key, value)
            elif key in shared_defaults and _is_unset(key, value, shared_defaults[key]):
                continue  # A stored config lists every shared option, whether its part takes it or not.
            else:
                choices = [*part.options, *sorted(ordinary_fields - {"name"})]
                raise OptionError(str(key), f"{part.description} has no such option", choices)
        return values


def with_inherited_options(
    settings: type[PartSettings], section: Mapping[str, object], inherited: Mapping[str, object]
) -> dict[str, object]:
    """Return a section with those `inherited` options that its part accepts, and log the others.

    `inherited` holds options that were set for another part. The section's own options win over them.
    The result is not validated: a mistake in the section is left for `settings` to report.
    """
    name = settings._name_in(section)
    if name is None:
        return dict(section)
    shared_defaults = settings._shared_defaults()
    candidates = {
        key: value
        for key, value in inherited.items()
        if key not in section and value is not None and value != shared_defaults.get(key)
    }
    # A candidate can decide which options there are: an inherited margin brings its own.
    with_candidates = {**section, **candidates}
    try:
        part = settings._find_part(name, with_candidates)
        settings._parse_options(part, section)
    except ValueError:
        return with_candidates  # Validation finds the same mistake, and reports it with its key.

    kept = {}
    for key, value in candidates.items():
        with suppress(KeyError, OptionError):
            part.options[key].parse(key, value)
            kept[key] = value
    dropped = ", ".join(f"{key}={value}" for key, value in candidates.items() if key not in kept)
    if dropped:
        logger.info(f"Dropped the inherited options that {part.description} does not take: {dropped}")
    return {**section, **kept}


def _is_unset(key: str, value: object, default: object) -> bool:
    """Return whether a shared option is null or at its default. An override's value is still text."""
    try:
        return value is None or Option(type(default)).parse(key, value) == default
    except OptionError:
        return False


def _is_plain_data(value: object) -> bool:
    """Return whether a value is a scalar that JSON can hold, or a sequence of those."""
    if isinstance(value, list | tuple):
        return all(_is_plain_data(item) for item in value)
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, bool | int | str | None)
