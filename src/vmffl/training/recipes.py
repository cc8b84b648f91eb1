"""Finding a config by file or recipe name, and laying overrides on it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vmffl.errors import InputError, suggestion
from vmffl.registry import INHERITED
from vmffl.settings import apply_overrides, merged, read_yaml
from vmffl.training.config import TrainConfig

_PACKAGE = Path(__file__).parents[1]
# In a wheel the recipes are inside the package; in a checkout they are its configs/.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1] / "configs"
# The keys that name a part, with their defaults.
_NAMING_KEYS = {"model.backbone.name": "res27", "loss.name": "vmf", "loss.margin": None}
_WARMUP_KEYS = ("warmup_epochs", "warmup_steps")
_UNSET = object()


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    for path in beside / name, RECIPES / f"{name}.yaml":
        if path.is_file():
            return path
    recipes = sorted(path.relative_to(RECIPES).with_suffix("").as_posix() for path in RECIPES.rglob("*.yaml"))
    raise InputError(f"'{name}' is neither a file nor a recipe. {suggestion(str(name), recipes)}")


def read_config(path: Path, extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in extending:
        raise InputError(f"{path}: extends itself")
    return extended(read_yaml(path), path.parent, (*extending, path.resolve()))


def extended(values: dict[str, Any], beside: Path, extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    """`values` laid over those of the file or recipe that their `extends` key names."""
    if "extends" not in values:
        return values
    parent = read_config(find_config(str(values["extends"]), beside), extending)
    parent.pop("output", None)
    return overlaid(parent, {key: value for key, value in values.items() if key != "extends"})


def overlaid(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return merged(_set_aside(base, lambda key: _get(changes, key)), changes)


def overridden(values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    given = {key: text for key, _, text in (override.partition("=") for override in overrides)}
    result = _set_aside(values, lambda key: given.get(key, _UNSET))
    apply_overrides(result, overrides)
    return result


def _set_aside(values: Mapping[str, Any], newly_named: Callable[[str], Any]) -> dict[str, Any]:
    """A copy that makes way: a replaced part's options count as inherited, and a replaced warm-up is gone."""
    result = copy.deepcopy(dict(values))
    has_new_warmup = any(newly_named(f"optim.{key}") is not _UNSET for key in _WARMUP_KEYS)
    if has_new_warmup and isinstance(optim := result.get("optim"), dict):
        result["optim"] = {key: value for key, value in optim.items() if key not in _WARMUP_KEYS}
    for key, default in _NAMING_KEYS.items():
        place, _, field = key.rpartition(".")
        section = _get(result, place)
        if isinstance(section, dict) and newly_named(key) not in (_UNSET, section.get(field, default)):
            options = {
                option: section.pop(option) for option in list(section) if option not in ("name", INHERITED)
            }
            section[INHERITED] = section.get(INHERITED, {}) | options
    return result


def _get(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part, _UNSET) if isinstance(values, Mapping) else _UNSET
    return values


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """`name` is a YAML file or a recipe; each override is `section.key=value`."""
    path = find_config(name)
    values = {"output": f"runs/{path.stem}", **read_config(path)}
    return TrainConfig.parse(overridden(values, overrides), name)
