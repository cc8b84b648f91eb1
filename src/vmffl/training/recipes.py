"""Finding a config by file or recipe name, and merging other configs and overrides into it.

Most keys are simply inherited. There are two exceptions:

- A new warm-up replaces the inherited one, even if their units differ.
- When a layer names another backbone, loss or margin, the options of the earlier part are set aside.
  They are kept until the last layer, since a later layer may name a part that takes them again. Then
  `resolve_inherited_options` restores those that the final part takes, and drops the others.

A config is built in layers: `extended` and `overlaid` add a layer each, and `overridden` adds the last.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from vmffl.backbones import BackboneSettings
from vmffl.errors import InputError, suggestion
from vmffl.losses.factory import LossSettings
from vmffl.registry import PartSettings, with_inherited_options
from vmffl.settings import apply_overrides, merged, read_yaml
from vmffl.training.config import TrainConfig

# Between layers, a section holds the options that were set aside under this key.
_SET_ASIDE = "<inherited>"


class _PartSection(NamedTuple):
    path: str
    settings: type[PartSettings]
    naming_keys: tuple[str, ...]  # The keys that choose a part.


_PART_SECTIONS = (
    _PartSection("model.backbone", BackboneSettings, ("name",)),
    _PartSection("loss", LossSettings, ("name", "margin")),
)
_WARMUP_KEYS = ("warmup_epochs", "warmup_steps")


def prepared_for_layer(values: Mapping[str, object], layer: Mapping[str, object]) -> dict[str, object]:
    """Return a deep copy of a config's values, ready for another config's to be merged into it."""
    part_paths = [part_section.path for part_section in _PART_SECTIONS]
    changes: dict[str, object] = {}
    for path in ["optim", *part_paths]:
        section = _section_at(layer, path) or {}
        changes |= {f"{path}.{key}": value for key, value in section.items()}
    return _prepared_for(values, changes)


def prepared_for_overrides(values: Mapping[str, object], overrides: Sequence[str]) -> dict[str, object]:
    """Return a deep copy of a config's values, ready for `section.key=value` overrides to be applied."""
    changes = {}
    for override in overrides:
        key, _, text = override.partition("=")
        changes[key] = text
    return _prepared_for(values, changes)


def _prepared_for(values: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Prepare for changes that are given by dotted key, as in `{"loss.name": "softmax"}`."""
    result = copy.deepcopy(dict(values))

    optim = result.get("optim")
    has_new_warmup = any(f"optim.{key}" in changes for key in _WARMUP_KEYS)
    if has_new_warmup and isinstance(optim, dict):
        result["optim"] = {key: value for key, value in optim.items() if key not in _WARMUP_KEYS}

    for part_section in _PART_SECTIONS:
        section = _section_at(result, part_section.path)
        if section is not None and _names_another_part(part_section, section, changes):
            _set_options_aside(section)
    return result


def resolve_inherited_options(values: dict[str, object]) -> None:
    """Restore or drop, in place, every option that was set aside. Call this after the last layer."""
    for part_section in _PART_SECTIONS:
        section = _section_at(values, part_section.path)
        if section is not None and _SET_ASIDE in section:
            inherited = _take_set_aside(section)
            section.update(with_inherited_options(part_section.settings, section, inherited))


def _section_at(values: Mapping[str, object], path: str) -> dict[str, object] | None:
    """Return the section at a dotted path, or None if there is no section there."""
    section = dict(values)
    for key in path.split("."):
        inner = section.get(key)
        if not isinstance(inner, dict):
            return None
        section = inner
    return section


def _names_another_part(
    part_section: _PartSection, section: Mapping[str, object], changes: Mapping[str, object]
) -> bool:
    for key in part_section.naming_keys:
        current = section.get(key, part_section.settings.model_fields[key].default)
        new = changes.get(f"{part_section.path}.{key}", current)
        if new != current:
            return True
    return False


def _set_options_aside(section: dict[str, object]) -> None:
    set_aside = _take_set_aside(section)
    for key in list(section):
        if key != "name":
            set_aside[key] = section.pop(key)
    section[_SET_ASIDE] = set_aside


def _take_set_aside(section: dict[str, object]) -> dict[str, object]:
    """Remove the options that were set aside from a section, and return them."""
    return dict(cast("Mapping[str, object]", section.pop(_SET_ASIDE, {})))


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
