"""Finding a config by file or recipe name, and merging other configs and overrides into it.

Most keys are simply inherited. There are three exceptions:

- A new warm-up replaces the inherited one, even if their units differ.
- When a layer names another backbone, loss or margin, the options of the earlier part are set aside.
  They are kept until the last layer, since a later layer may name a part that takes them again. Then
  `overridden` restores those that the final part takes, and drops the others.
- With `init`, the network is that model's, so `overridden` drops what a built-in recipe says about it.

A config is built in layers: `extended` and `overlaid` add a layer each, and `overridden` adds the last.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vmffl.backbones import BackboneSettings
from vmffl.errors import InputError, suggestion
from vmffl.losses.factory import LossSettings
from vmffl.registry import PartSettings, with_inherited_options
from vmffl.settings import apply_overrides, flattened, merged, read_yaml
from vmffl.training.config import KEYS_FREE_OF_WEIGHTS, TrainConfig

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package, and a checkout has them in `configs`.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1] / "configs"

_WARMUP_KEYS = ("warmup_epochs", "warmup_steps")
# The sections that select a part, each with its settings and the keys that name a part.
_PART_SECTIONS: dict[str, tuple[type[PartSettings], tuple[str, ...]]] = {
    "model.backbone": (BackboneSettings, ("name",)),
    "loss": (LossSettings, ("name", "margin")),
}
_SET_ASIDE = "<inherited>"  # Between layers, a section holds the options that were set aside under this key.
_FROM_RECIPE = "<from recipe>"  # Between layers, this lists the keys of `model` that only a recipe has set.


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
    values = {"output": f"runs/{path.stem}", **_read_config(path)}
    return TrainConfig.parse(overridden(values, overrides), name)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """Return the file of this name in the folder `beside`, or else the recipe of this name."""
    for path in beside / name, RECIPES / f"{name}.yaml":
        if path.is_file():
            return path
    recipes = sorted(path.relative_to(RECIPES).with_suffix("").as_posix() for path in RECIPES.rglob("*.yaml"))
    advice = suggestion(str(name), recipes)
    if name in ("msceleb-stable", "casia-stable"):  # The nearest spelling is the recipe that stalls.
        advice = (
            f"It is now called '{str(name).removesuffix('-stable')}'. To resume a run, use the "
            "config.yaml in its folder as the config."
        )
    raise InputError(f"'{name}' is neither a file nor a recipe. {advice}")


def _read_config(path: Path, extending: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return a file's values, merged with those it inherits. `extending` lists the files that led here."""
    if path.resolve() in extending:
        raise InputError(f"{path}: this config extends itself, directly or through other configs")
    values = extended(read_yaml(path), path.parent, (*extending, path.resolve()))
    if path.parent == RECIPES:
        keys = flattened(_section_at(values, "model") or {}, "model.")
        values[_FROM_RECIPE] = [key for key in keys if key not in KEYS_FREE_OF_WEIGHTS]
    return values


def extended(values: dict[str, object], beside: Path, extending: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return `values` merged into those of the file or recipe that `extends` names, if there is one."""
    if "extends" not in values:
        return values
    parent_path = find_config(str(values["extends"]), beside)
    parent = _read_config(parent_path, extending)
    parent.pop("output", None)  # A config does not inherit its parent's run folder.
    changes = {key: value for key, value in values.items() if key != "extends"}
    return overlaid(parent, changes)


def overlaid(base: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Return `base` with `changes` merged into it. The result must still go through `overridden`."""
    return merged(_prepared_for(base, flattened(changes)), changes)


def overridden(values: Mapping[str, object], overrides: Sequence[str]) -> dict[str, object]:
    """Apply the overrides as the last layer, and return values that are ready for `TrainConfig.parse`."""
    changes = {key: text for key, _, text in (override.partition("=") for override in overrides)}
    result = _prepared_for(values, changes)
    apply_overrides(result, overrides)
    for path, (settings, _) in _PART_SECTIONS.items():
        section = _section_at(result, path)
        if section is not None and _SET_ASIDE in section:
            inherited = section.pop(_SET_ASIDE)
            section.update(with_inherited_options(settings, section, inherited))
    for key in result.pop(_FROM_RECIPE, []):
        path, _, last = key.rpartition(".")
        section = _section_at(result, path)
        if result.get("init") is not None and section is not None:
            section.pop(last, None)
    return result


def _prepared_for(values: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, Any]:
    """Return a deep copy of the values, ready for changes such as `{"loss.name": "softmax"}`."""
    result: dict[str, Any] = copy.deepcopy(dict(values))

    if _FROM_RECIPE in result:
        changed = tuple(f"{key}." for key in changes)  # A change may replace a whole section.
        result[_FROM_RECIPE] = [key for key in result[_FROM_RECIPE] if not f"{key}.".startswith(changed)]

    optim = result.get("optim")
    has_new_warmup = any(f"optim.{key}" in changes for key in _WARMUP_KEYS)
    if has_new_warmup and isinstance(optim, dict):
        result["optim"] = {key: value for key, value in optim.items() if key not in _WARMUP_KEYS}

    for path, (settings, naming_keys) in _PART_SECTIONS.items():
        section = _section_at(result, path)
        if section is None:
            continue
        names = {key: section.get(key, settings.model_fields[key].default) for key in naming_keys}
        if any(changes.get(f"{path}.{key}", name) != name for key, name in names.items()):
            set_aside = section.pop(_SET_ASIDE, {})
            options = {key: section.pop(key) for key in list(section) if key != "name"}
            section[_SET_ASIDE] = set_aside | options
    return result


def _section_at(values: dict[str, Any], path: str) -> dict[str, Any] | None:
    """Return the section at a dotted path, or None if there is no section there."""
    for key in path.split("."):
        if not isinstance(values.get(key), dict):
            return None
        values = values[key]
    return values
