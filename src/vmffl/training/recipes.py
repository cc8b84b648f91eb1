"""Finding a config by file or recipe name, and laying other configs and overrides over it.

A config is built in layers: `extended` and `overlaid` add a layer each, and `overridden` adds the last.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vmffl.errors import InputError, suggestion
from vmffl.settings import apply_overrides, merged, read_yaml
from vmffl.training.config import TrainConfig
from vmffl.training.inheritance import prepared_for_layer, prepared_for_overrides, resolve_inherited_options


def _recipe_folder() -> Path:
    """Return `recipes` inside the package if it came from a wheel, or else the checkout's `configs`."""
    package = Path(__file__).parents[1]
    if (package / "recipes").is_dir():
        return package / "recipes"
    return package.parents[1] / "configs"


RECIPES = _recipe_folder()


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """Read and validate a training config.

    `name` is a YAML file or the name of a recipe. Each override has the form `section.key=value`.
    """
    path = find_config(name)
    values = {"output": f"runs/{path.stem}", **read_config(path)}
    return TrainConfig.parse(overridden(values, overrides), name)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """Return the file of this name in the folder `beside`, or else the recipe of this name."""
    for path in beside / name, RECIPES / f"{name}.yaml":
        if path.is_file():
            return path
    recipes = sorted(path.relative_to(RECIPES).with_suffix("").as_posix() for path in RECIPES.rglob("*.yaml"))
    raise InputError(f"'{name}' is neither a file nor a recipe. {suggestion(str(name), recipes)}")


def read_config(path: Path, extending: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return a file's values, laid over those that it extends. `extending` lists the files that led here."""
    if path.resolve() in extending:
        raise InputError(f"{path}: extends itself")
    return extended(read_yaml(path), path.parent, (*extending, path.resolve()))


def extended(values: dict[str, object], beside: Path, extending: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return `values` laid over those of the file or recipe that their `extends` key names, if any."""
    if "extends" not in values:
        return values
    parent_path = find_config(str(values["extends"]), beside)
    parent = read_config(parent_path, extending)
    parent.pop("output", None)  # A config does not inherit its parent's run folder.
    changes = {key: value for key, value in values.items() if key != "extends"}
    return overlaid(parent, changes)


def overlaid(base: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Return `base` with `changes` laid over it. The result must still go through `overridden`."""
    return merged(prepared_for_layer(base, changes), changes)


def overridden(values: Mapping[str, object], overrides: Sequence[str]) -> dict[str, object]:
    """Apply the overrides as the last layer, and return values that are ready for `TrainConfig.parse`."""
    result = prepared_for_overrides(values, overrides)
    apply_overrides(result, overrides)
    resolve_inherited_options(result)
    return result
