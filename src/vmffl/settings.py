"""Typed settings read from YAML, with errors that name the key."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from vmffl.errors import InputError, suggestion
from vmffl.files.reading import existing_file

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Count = Annotated[int, Field(ge=1, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Positive = Annotated[float, Field(gt=0, le=1e30)]  # The limit is well inside the range of float32.
NonNegative = Annotated[float, Field(ge=0, le=1e30)]

# Limits on a YAML document, so that a damaged or hostile one cannot exhaust the memory or the stack.
_MAX_BYTES = 1_000_000
_MAX_VALUES = 20_000
_MAX_DEPTH = 20


class OptionError(ValueError):
    """A mistake in one option of a part. If the part has no such option, `choices` lists those it has."""

    def __init__(self, key: str, message: str, choices: Sequence[str] | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.choices = choices

    def described_in(self, section: str) -> str:
        """Return the message, with the option's key as it is written under this dotted section."""
        prefix = f"{section}." if section else ""
        if self.choices is None:
            return f"{prefix}{self.key}: {self}"
        if nearest := get_close_matches(self.key.lower(), self.choices, n=1):
            hint = f"Did you mean '{prefix}{nearest[0]}'?"
        else:
            hint = f"Its options are: {', '.join(self.choices) or 'none'}."
        return f"unknown key '{prefix}{self.key}': {self}. {hint}"


class Settings(BaseModel):
    """The base class of every config section. It is immutable, and rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: object, origin: object, context: object = None) -> Self:
        """Validate plain values, such as those from a YAML file, and create the settings.

        Args:
            values: A mapping from keys to values, with a nested mapping for each section.
            origin: Where the values came from, such as a path. An error message starts with it.
            context: The validation context that pydantic passes to validators.

        Returns:
            The validated settings.

        Raises:
            InputError: A key is unknown or missing, or a value is invalid. The message lists the problems.
        """
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            descriptions = [
                _describe(cls, problem)
                for problem in error.errors()
                if problem["type"] != "default_factory_not_called"  # Only a result of another problem.
            ]
            raise InputError(f"{origin}: " + "\n  ".join(descriptions)) from None


def _describe(schema: type[BaseModel], problem: "ErrorDetails") -> str:
    key = ".".join(map(str, problem["loc"]))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, OptionError):
        return cause.described_in(section=key)
    if problem["type"] == "extra_forbidden":
        known_keys = list(_dotted_keys(schema))
        in_other_sections = [known for known in known_keys if known.rpartition(".")[2] == problem["loc"][-1]]
        hint = f"Did you mean '{in_other_sections[0]}'?" if in_other_sections else suggestion(key, known_keys)
        return f"unknown key '{key}'. {hint}"
    if problem["type"] == "missing":
        return f"'{key}' is required"
    return f"{key}: {problem_text(problem)}" if key else problem_text(problem)


def problem_text(problem: "ErrorDetails") -> str:
    """Describe one of pydantic's problems, with the value that caused it."""
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    return f"{problem['msg']}, not {problem['input']!r:.80}"


def _dotted_keys(annotation: object, prefix: str = "") -> Iterator[str]:
    """Yield every key of a section and of the sections inside it, as in `optim.lr`."""
    for inner in get_args(annotation):
        yield from _dotted_keys(inner, prefix)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _dotted_keys(field.annotation, f"{prefix}{name}.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the keys and values of a YAML file."""
    if existing_file(path).stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {_MAX_BYTES:,} bytes for a config")
    values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of 'key: value'")
    return values


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Return the value of a YAML document. `origin` says in an error where the text came from."""
    try:
        _check_size(text, origin)
        return yaml.load(text, _UniqueKeyLoader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin}: not a YAML text file in UTF-8") from None
    except (ValueError, LookupError, RecursionError) as error:  # A number or a tag cannot be built.
        raise InputError(f"{origin}: {error!s:.100}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """A loader that refuses a repeated key, which in PyYAML silently replaces the first one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        """Build a mapping, after checking that its keys differ."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# In a config, text such as 2026-01-31 is the name of a folder, never a date.
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _check_size(text: str | bytes, origin: object) -> None:
    """Refuse a document that has too many values or is nested too deeply.

    A few aliases of aliases can stand for billions of values, so this counts the parser's events before
    anything is built.
    """
    count = 0
    size_of_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # Each one's anchor, and the count at its start.
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            size_of_anchor[event.anchor] = _MAX_VALUES  # A collection that contains itself is endless.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            size_of_anchor[anchor] = count - count_at_start

        if isinstance(event, yaml.AliasEvent):
            count += size_of_anchor.get(event.anchor, 1)
        else:
            count += 1
        if count > _MAX_VALUES or len(open_collections) > _MAX_DEPTH:
            raise InputError(
                f"{origin}: the YAML exceeds the limit of {_MAX_VALUES:,} values "
                f"or {_MAX_DEPTH} levels of nesting"
            )


def merged(base: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Return `base` updated with `changes`. Nested sections are merged recursively."""
    result = dict(base)
    for key, value in changes.items():
        earlier = result.get(key)
        if isinstance(earlier, Mapping) and isinstance(value, Mapping):
            result[key] = merged(earlier, value)
        else:
            result[key] = value
    return result


def flattened(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return the values of nested sections by their dotted keys, as in `{"optim.lr": 0.1}`."""
    result: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            result |= flattened(value, f"{prefix}{key}.")
        else:
            result[f"{prefix}{key}"] = value
    return result


def apply_overrides(values: dict[str, object], overrides: Sequence[str]) -> None:
    """Set each `section.key=value` in place. A number in the key picks an item of a list."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or key.count(".") > _MAX_DEPTH:
            raise InputError(f"'{override}': expected section.key=value")
        # Scalars stay text for pydantic to convert, so that a folder named 2024 is still a path.
        is_yaml = text.startswith(("[", "{")) or text in ("", "null")
        value = parse_yaml(text, f"'{override}'") if is_yaml else text
        *sections, last = key.split(".")
        node: Any = values
        try:
            for section in sections:
                node = node[int(section)] if isinstance(node, list) else node.setdefault(section, {})
            node[int(last) if isinstance(node, list) else last] = value
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(f"'{override}': there is no setting '{key}'") from None
