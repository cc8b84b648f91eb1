"""What a config inherits from the one that it extends.

Most keys are simply inherited. There are two exceptions:

- A new warm-up replaces the inherited one, even if their units differ.
- When a layer names another backbone, loss or margin, the options of the earlier part are set aside.
  They are kept until the last layer, since a later layer may name a part that takes them again. Then
  `resolve_inherited_options` restores those that the final part takes, and drops the others.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from vmffl.backbones import BackboneSettings
from vmffl.losses.factory import LossSettings
from vmffl.registry.sections import PartSettings, with_inherited_options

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
