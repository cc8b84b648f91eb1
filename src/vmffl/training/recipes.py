"""Finding a config by file or recipe name, and laying overrides on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vmffl.errors import InputError, suggestion
from vmffl.settings import apply_overrides, merged, read_yaml
from vmffl.training.config import TrainConfig

_PACKAGE = Path(__file__).parents[1]
# In a wheel the recipes are inside the package; in a checkout they are its configs/.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1] / "configs"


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
    return merged(parent, {key: value for key, value in values.items() if key != "extends"})


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """`name` is a YAML file or a recipe; each override is `section.key=value`."""
    path = find_config(name)
    values = {"output": f"runs/{path.stem}", **read_config(path)}
    apply_overrides(values, overrides)
    return TrainConfig.parse(values, name)
