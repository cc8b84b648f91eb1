"""Typed settings read from YAML, with errors that name the key."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from vmffl.errors import InputError, suggestion
from vmffl.files import existing_file

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Count = Annotated[int, Field(ge=1, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Positive = Annotated[float, Field(gt=0, le=1e30)]  # well inside float32
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 1_000_000, 20_000, 20


class OptionError(ValueError):
    """A mistake in one option of a part. With `choices`, the part has no such option, but these."""

    def __init__(self, key: str, message: str, choices: Sequence[str] | None = None) -> None:
        super().__init__(message)
        self.key, self.choices = key, choices


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, origin: object, context: Any = None) -> Self:
        """Validate `values`; `origin` says where they came from in an error."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            causes = [
                problem for problem in error.errors() if problem["type"] != "default_factory_not_called"
            ]
            problems = "\n  ".join(_describe(cls, problem) for problem in causes)
            raise InputError(f"{origin}: {problems}") from None


def _describe(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key, error = ".".join(map(str, problem["loc"])), problem.get("ctx", {}).get("error")
    if isinstance(error, OptionError):
        section = f"{key}." if key else ""
        if error.choices is None:
            return f"{section}{error.key}: {error}"
        nearest = get_close_matches(error.key.lower(), error.choices, n=1)
        hint = (
            f"Did you mean '{section}{nearest[0]}'?"
            if nearest
            else f"It has: {', '.join(error.choices) or 'none'}."
        )
        return f"unknown key '{section}{error.key}': {error}. {hint}"
    if problem["type"] == "extra_forbidden":
        known = list(_dotted_keys(schema))
        elsewhere = [name for name in known if name.rpartition(".")[2] == problem["loc"][-1]]
        hint = f"Did you mean '{elsewhere[0]}'?" if elsewhere else suggestion(key, known)
        return f"unknown key '{key}'. {hint}"
    if problem["type"] == "missing":
        return f"'{key}' is required"
    return f"{key}: {problem_text(problem)}" if key else problem_text(problem)


def problem_text(problem: Mapping[str, Any]) -> str:
    """One of pydantic's problems, with the value that caused it."""
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    return f"{problem['msg']}, not {problem['input']!r:.80}"


def _dotted_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    for inner in get_args(annotation):
        yield from _dotted_keys(inner, prefix)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _dotted_keys(field.annotation, f"{prefix}{name}.")


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets a repeated section silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# 2026-01-31 is a folder's name here, never a date.
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _check_size(text: str | bytes, origin: object) -> None:
    """From the parser's events, before anything is built: aliases of aliases can stand for billions."""
    count, anchored = 0, {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            anchored[event.anchor] = _MOST_VALUES  # while it is open, an alias of it has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = count - start
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MOST_VALUES or len(open_collections) > _DEEPEST:
            raise InputError(f"{origin}: past the limit of {_MOST_VALUES:,} values, nested {_DEEPEST} deep")


def parse_yaml(text: str | bytes, origin: object) -> Any:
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
    except (ValueError, LookupError, RecursionError) as error:  # from a number or a tag that cannot be built
        raise InputError(f"{origin}: {error!s:.100}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if existing_file(path).stat().st_size > _MOST_BYTES:
        raise InputError(f"{path}: larger than the limit of {_MOST_BYTES:,} bytes for a config")
    values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of 'key: value'")
    return values


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """Set each `section.key=value` in place. A number in the key picks an item of a list."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or key.count(".") > _DEEPEST:
            raise InputError(f"'{override}': expected section.key=value")
        # Scalars stay text for pydantic to convert, so that a folder named 2024 is still a path.
        structured = text.startswith(("[", "{")) or text in ("", "null")
        value = parse_yaml(text, f"'{override}'") if structured else text
        *sections, last = key.split(".")
        node: Any = values
        try:
            for section in sections:
                node = node[int(section)] if isinstance(node, list) else node.setdefault(section, {})
            node[int(last) if isinstance(node, list) else last] = value
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(f"'{override}': there is no setting '{key}'") from None
