"""Parts by name. A part is a function, and its options are that function's typed arguments."""

import inspect
import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError, ValidationInfo, model_validator

from vmffl.errors import InputError, suggestion
from vmffl.plugins import HOW_TO_SUPPLY, load_plugins
from vmffl.settings import OptionError, Settings, problem_text

logger = logging.getLogger(__name__)
Built = TypeVar("Built")
Function = TypeVar("Function", bound=Callable[..., Any])

INHERITED = "<inherited>"  # in a section, holds the options that were set for another part
UNCHECKED = "unchecked"  # the validation context of a part that is only named, and will never be built
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    annotation: Any
    default: Any = REQUIRED

    def parse(self, value: Any) -> Any:
        """Raises ValueError on a bad value."""
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        try:
            return TypeAdapter(tuple[self.annotation], config=config).validate_python((value,))[0]  # type: ignore[name-defined]
        except ValidationError as error:
            raise ValueError(problem_text(error.errors()[0])) from None

    @property
    def takes_none(self) -> bool:
        """If not, null in a config stands for the default."""
        return type(None) in get_args(self.annotation)


class Registry(dict[str, Callable[..., Built]], Generic[Built]):
    """The parts of one kind. Their first `supplied` arguments come from vmffl, and the rest are options.

    A name that ends in `/` is a family: its function gets what follows the slash as one more first argument.
    """

    def __init__(self, kind: str, supplied: int) -> None:
        super().__init__()
        self.kind, self._supplied = kind, supplied

    def register(self, name: str) -> Callable[[Function], Function]:
        if not isinstance(name, str) or not name:
            raise InputError(f'register_{self.kind} needs a name, as in @register_{self.kind}("mine")')

        def decorator(function: Function) -> Function:
            if name in self and _is_ours(self[name]):
                raise InputError(f"'{name}' is a built-in {self.kind}: give yours another name")
            if name in self and _source(self[name]) != _source(function):
                logger.warning(
                    f"the {self.kind} '{name}' of {_source(function)} replaces that of {_source(self[name])}"
                )
            self[name] = function
            return function

        return decorator

    def find(self, name: str) -> Callable[..., Built]:
        family, slash, member = name.partition("/")
        if name not in self and family + slash not in self:
            load_plugins()
        if member and family + slash in self:
            return partial(self[family + slash], member)
        if name not in self or name.endswith("/"):
            raise InputError(
                f"there is no {self.kind} '{name}'. {suggestion(name, self.names())} {HOW_TO_SUPPLY}"
            )
        return self[name]

    def names(self) -> list[str]:
        return [f"{name}NAME" if name.endswith("/") else name for name in self]

    def is_built_in(self, name: str) -> bool:
        return _is_ours(self.find(name))

    def options(self, name: str) -> dict[str, Option]:
        function = self.find(name)
        parameters = list(inspect.signature(function).parameters.values())[self._supplied :]
        return {
            parameter.name: Option(_annotation(parameter, function), parameter.default)
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }

    def arguments(self, name: str, section: Mapping[str, Any]) -> dict[str, Any]:
        """Every option of this part, with its value in a checked section."""
        values = {}
        for key, option in self.options(name).items():
            value = section.get(key, option.default)
            values[key] = option.default if value is None and not option.takes_none else value
        return values

    def create(self, name: str, /, *supplied: Any, **options: Any) -> Built:
        try:
            return self.find(name)(*supplied, **options)
        except Exception as error:  # a user's code can raise anything
            if isinstance(error, InputError) or (isinstance(error, OSError) and self.is_built_in(name)):
                raise
            raise InputError.caused_by(f"the {self.kind} '{name}' could not be built", error) from error


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _is_ours(function: Any) -> bool:
    return _unwrapped(function).__module__.startswith("vmffl.")


def _source(function: Any) -> str:
    module = sys.modules.get(_unwrapped(function).__module__)
    return getattr(module, "__file__", None) or _unwrapped(function).__module__


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    """The argument's type, or without one that can be resolved, its default's."""
    if parameter.annotation is not parameter.empty:
        module = sys.modules.get(_unwrapped(function).__module__)
        # One at a time, since the others may name what is imported only for a type checker.
        holder = SimpleNamespace(__annotations__={"option": parameter.annotation})
        with suppress(NameError):
            return get_type_hints(holder, vars(module) if module else {}, include_extras=True)["option"]
    return type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | str | None) or (isinstance(value, float) and math.isfinite(value))


class PartSettings(Settings):
    """A section that names a part, with that part's options beside the name.

    A field declared as `Any` is an option that built-in parts share. Every section has it, at the field's
    default while it is unset.
    """

    model_config = ConfigDict(extra="allow")
    registry: ClassVar[Registry[Any]]
    name_key: ClassVar[str] = "name"

    def options(self) -> dict[str, Any]:
        """Every option that this part has, with its value."""
        return self.registry.arguments(getattr(self, self.name_key), dict(self))

    @classmethod
    def _offered(cls, name: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Option]]:
        """What to call the part in a message, and the options that it takes."""
        return f"the {cls.registry.kind} {name}", cls.registry.options(name)

    @classmethod
    def _spelled(cls, name: str) -> str:
        return name

    @model_validator(mode="before")
    @classmethod
    def _with_options_checked(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, Mapping) or info.context == UNCHECKED:
            return values
        given = dict(values)
        inherited = {key: value for key, value in given.pop(INHERITED, {}).items() if value is not None}
        name = given.get(cls.name_key, cls.model_fields[cls.name_key].default)
        if not isinstance(name, str):
            return given  # pydantic says what is wrong with it
        name = given[cls.name_key] = cls._spelled(name)
        part, options = cls._offered(name, inherited | given)
        shared = {key: field.default for key, field in cls.model_fields.items() if field.annotation is Any}
        fixed = cls.model_fields.keys() - shared

        checked = {key: given[key] for key in fixed & given.keys()}
        for key in [key for key in given if key not in fixed]:
            if key not in options and not (key in shared and _is_unset(given[key], shared[key])):
                raise OptionError(
                    str(key), f"{part} has no such option", [*options, *sorted(fixed - {"name"})]
                )
            if key in options and (given[key] is not None or options[key].takes_none):
                checked[key] = _parsed(key, options[key], given[key])
        inherited = {
            key: value for key, value in inherited.items() if key not in given and value != shared.get(key)
        }
        checked |= _taken(inherited, options, part)

        # Defaults are written down, so that a model still opens after its plugin's defaults have changed.
        unwritten = cls.model_fields if cls.registry.is_built_in(name) else fixed
        for key in options.keys() - checked.keys():
            if options[key].default is REQUIRED:
                raise OptionError(key, f"{part} needs this option")
            if key not in unwritten and _is_plain(options[key].default):
                checked[key] = options[key].default
        return dict(sorted(checked.items()))


def _parsed(key: str, option: Option, value: Any) -> Any:
    try:
        return option.parse(value)
    except ValueError as error:
        raise OptionError(key, str(error)) from None


def _taken(inherited: Mapping[str, Any], options: Mapping[str, Option], part: str) -> dict[str, Any]:
    """Those of another part's options that fit this one."""
    taken = {}
    for key, value in inherited.items():
        with suppress(KeyError, ValueError):
            taken[key] = options[key].parse(value)
    if dropped := [f"{key}={value}" for key, value in inherited.items() if key not in taken]:
        logger.info(f"Dropped the inherited options that {part} does not take: {', '.join(dropped)}")
    return taken


def _is_unset(value: Any, unset: Any) -> bool:
    try:
        return value is None or Option(type(unset)).parse(value) == unset
    except ValueError:
        return False
