"""Keeping the model that does best on one validation figure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vmffl.errors import InputError, suggestion


@dataclass(frozen=True)
class Best:
    key: str
    value: float | None = None
    step: int = 0

    def after(self, figures: Mapping[str, float | None], step: int) -> "Best":
        """Itself, unless these figures are better."""
        value, sign = figures.get(self.key), -1 if self.key.endswith(("/loss", "/eer")) else 1
        if (
            value is None
            or not math.isfinite(value)
            or (self.value is not None and sign * value <= sign * self.value)
        ):
            return self
        return Best(self.key, value, step)


def best_key(wanted: str, keys: Sequence[str]) -> str:
    """`eer` serves for `held_out_people/eer` where no other figure ends so."""
    matches = [key for key in keys if wanted in (key, key.rpartition("/")[2])]
    if len(matches) == 1:
        return matches[0]
    if not keys:
        raise InputError(
            "validation.best: this run validates nothing; raise data.held_out_people, name "
            "validation.benchmarks, or set validation.best=null"
        )
    hint = f"Choose from: {', '.join(matches)}." if matches else suggestion(wanted, keys)
    raise InputError(f"validation.best: '{wanted}' is not one figure of this run. {hint}")
