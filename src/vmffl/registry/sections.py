"""Config sections that name a part and set its options, such as `loss: {name: vmf, kappa: 16}`."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import ConfigDict, GetPydanticSchema, model_validator

from vmffl.registry.options import Option
from vmffl.registry.parts import Registry
from vmffl.settings import OptionError, Settings

logger = logging.getLogger(__name__)

# A field declared as `SharedOption[T]` is a T to a type checker, but pydantic stores and dumps it as it is.
# It is validated against the signature of the part that the section names, like any other option.
_SHARED = GetPydanticSchema(lambda _declared_type, schema_of: schema_of(Any))
_BuiltInType = TypeVar("_BuiltInType")
SharedOption = Annotated[_BuiltInType, _SHARED]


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
        _check_required(part, values)
        values = cls._defaults_to_store(part) | values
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
                if value is not None or part.options[key].takes_none:
                    values[key] = _parse_option(key, part.options[key], value)
            elif key in shared_defaults and _is_unset(value, shared_defaults[key]):
                continue  # A stored config lists every shared option, whether its part takes it or not.
            else:
                choices = [*part.options, *sorted(ordinary_fields - {"name"})]
                raise OptionError(str(key), f"{part.description} has no such option", choices)
        return values

    @classmethod
    def _defaults_to_store(cls, part: Part) -> dict[str, object]:
        """Return the defaults that a section records, so that a model still opens if they change later.

        The shared options of a built-in part are not among them: those stay unset.
        """
        skipped = set(cls.model_fields) if part.is_built_in else cls._ordinary_fields()
        return {
            key: option.default
            for key, option in part.options.items()
            if key not in skipped and _is_plain_data(option.default)
        }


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

    kept = {key: value for key, value in candidates.items() if _accepts(part, key, value)}
    dropped = ", ".join(f"{key}={value}" for key, value in candidates.items() if key not in kept)
    if dropped:
        logger.info(f"Dropped the inherited options that {part.description} does not take: {dropped}")
    return {**section, **kept}


def _accepts(part: Part, key: str, value: object) -> bool:
    """Return whether the part has this option, and the value is valid for it."""
    try:
        part.options[key].parse(value)
    except (KeyError, ValueError):
        return False
    return True


def _parse_option(key: str, option: Option, value: object) -> object:
    try:
        return option.parse(value)
    except ValueError as error:
        raise OptionError(key, str(error)) from None


def _check_required(part: Part, values: Mapping[str, object]) -> None:
    for key, option in part.options.items():
        if option.is_required and key not in values:
            raise OptionError(key, f"{part.description} needs this option")


def _is_unset(value: object, default: object) -> bool:
    """Return whether a shared option is null or at its default. An override's value is still text."""
    if value is None:
        return True
    try:
        return Option(type(default)).parse(value) == default
    except ValueError:
        return False


def _is_plain_data(value: object) -> bool:
    """Return whether a value is a scalar that JSON can hold, or a sequence of those."""
    if isinstance(value, list | tuple):
        return all(_is_plain_data(item) for item in value)
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, bool | int | str | None)
