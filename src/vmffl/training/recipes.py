"""Finding a config by file or recipe name, and merging other configs and overrides into it.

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

    If the file has an `extends` key, it inherits the values of the file or recipe that this key names. The
    overrides are applied last. The training images are not opened until `train` runs.

    Args:
        name: The path of a YAML file, or the name of a built-in recipe such as `small-data`. A file takes
            precedence over a recipe of the same name.
        overrides: Changes of the form `section.key=value`, as on the command line. A value can also be a
            YAML list or mapping, or `null`.

    Returns:
        The validated config. Unless `output` is set, it is `runs/NAME` in the current folder, where `NAME` is
        the file's name without its extension.

    Raises:
        InputError: If there is no such file or recipe, the file is not valid YAML, a key is unknown, or a
            value is invalid.

    Example:
        >>> from vmffl.training import load_config
        >>> config = load_config("small-data", ["optim.lr=0.05", "optim.epochs=10"])
        >>> config.optim.lr, config.optim.epochs
        (0.05, 10)
        >>> config.output.name
        'small-data'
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
    """Return a file's values, merged with those it inherits. `extending` lists the files that led here."""
    if path.resolve() in extending:
        raise InputError(f"{path}: this config extends itself, directly or through other configs")
    return extended(read_yaml(path), path.parent, (*extending, path.resolve()))


def extended(values: dict[str, object], beside: Path, extending: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return `values` merged into those of the file or recipe that `extends` names, if there is one."""
    if "extends" not in values:
        return values
    parent_path = find_config(str(values["extends"]), beside)
    parent = read_config(parent_path, extending)
    parent.pop("output", None)  # A config does not inherit its parent's run folder.
    changes = {key: value for key, value in values.items() if key != "extends"}
    return overlaid(parent, changes)


def overlaid(base: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Return `base` with `changes` merged into it. The result must still go through `overridden`."""
    return merged(prepared_for_layer(base, changes), changes)


def overridden(values: Mapping[str, object], overrides: Sequence[str]) -> dict[str, object]:
    """Apply the overrides as the last layer, and return values that are ready for `TrainConfig.parse`."""
    result = prepared_for_overrides(values, overrides)
    apply_overrides(result, overrides)
    resolve_inherited_options(result)
    return result
