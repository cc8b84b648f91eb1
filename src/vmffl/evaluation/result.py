"""An evaluation's figures, and their wording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks import Benchmark
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.figures import Figures

NOT_MEASURABLE = "not measurable"
PAPER = "The paper's figures are those of Hasnat et al. (2017), for Res-27 trained on MS-Celeb-1M."


def far_key(far: float) -> str:
    return np.format_float_positional(far)


def percent(value: float | None) -> str:
    return NOT_MEASURABLE if value is None else f"{value:.2%}"


def _share(key: str) -> str:
    return f"{far_key(round(100 * float(key), 10)).rstrip('.')}%"


@dataclass(frozen=True)
class Mistake:
    same: bool  # the truth
    score: float
    faces: tuple[int, int]  # the first face of each template
    kappa: tuple[float, float] | None


@dataclass
class Details:
    """What only the report needs."""

    rocs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # FAR and TAR
    histogram: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # edges; genuine and impostor shares
    threshold: float | None = None
    cmc: np.ndarray | None = None  # from rank 1
    mistakes: list[Mistake] = field(default_factory=list)
    faces: dict[int, Face] = field(default_factory=dict)  # of the mistakes, with their files if any


def headline_keys(benchmark: Benchmark) -> list[str]:
    """The keys that `Result.headline` will have."""
    has_roc = bool(benchmark.folds or benchmark.trials)
    present = {
        "accuracy": bool(benchmark.folds) or (has_roc and benchmark.operating_far is None),
        "eer": has_roc,
        **dict.fromkeys(("vr", "dir"), benchmark.less_deviation),
        **dict.fromkeys(("tar@0.01", "tar@0.001"), has_roc),
        "rank1": bool(benchmark.searches),
        **dict.fromkeys(("recall@1", "map@r"), benchmark.retrieves),
    }
    return [key for key in present if present[key]]


@dataclass
class Result:
    benchmark: Benchmark
    figures: Figures
    notes: list[str]
    details: Details | None = None
    scorer: Scorer | None = field(default=None, repr=False, compare=False)
    label: str = ""  # of the model
    draws: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)  # of the bootstrap

    def headline(self) -> dict[str, float | None]:
        """The few figures worth a curve during training."""
        return {key: self.value(key) for key in headline_keys(self.benchmark)}

    def value(self, key: str) -> Any:
        """A figure by its headline key, such as `accuracy` or `tar@0.001`."""
        figures: Mapping[str, Any] = self.figures
        for prefix, nested in {"tar@": "tar_at_far", "rank": "rank", "recall@": "recall_at"}.items():
            if key.startswith(prefix):
                return figures[nested][key.removeprefix(prefix)]
        return figures["map_at_r" if key == "map@r" else key]

    def leading_keys(self) -> Sequence[str]:
        """The few figures that the benchmark is known by."""
        tars = ["tar@0.01", "tar@0.001"] if self.benchmark.trials else []
        retrieval = [f"recall@{rank}" for rank in self.figures.get("recall_at", ())]
        return self.benchmark.known_by or [
            "accuracy",
            "auc",
            *tars,
            "rank1",
            *retrieval,
            "map@r",
            "threshold",
        ]

    def rows(self) -> list[tuple[str, str, str]]:
        """Each figure's name, its value, and the paper's value if there is one."""
        return [
            (name, value, percent(self.benchmark.paper[key]) if key in self.benchmark.paper else "")
            for key, name, value in self.lines()
        ]

    def lines(self) -> list[tuple[str, str, str]]:
        """Each figure's key, its name and its value as text."""
        figures: Mapping[str, Any] = self.figures
        lines = []
        spread = figures.get("deviation", {})

        def shown(value: float | None, deviation: float | None) -> str:
            return percent(value) + ("" if deviation is None else f" ± {100 * deviation:.2f}")

        if "vr" in figures:
            lines.append(("vr", "VR at FAR 0.1%, mean − deviation", percent(figures["vr"])))
            lines.append(("dir", "rank-1 DIR at FAR 1%, mean − deviation", percent(figures["dir"])))
        if "accuracy" in figures:
            name = "accuracy" if self.benchmark.folds else "balanced accuracy"
            name += "" if figures["standard_error"] is None else " ± standard error"
            lines.append(("accuracy", name, shown(figures["accuracy"], figures["standard_error"])))
        if "auc" in figures:
            lines += [("auc", "AUC", f"{figures['auc']:.5f}"), ("eer", "EER", percent(figures["eer"]))]
        for key, name in ("tar_at_far", "TAR at FAR"), ("dir_at_far", "rank-1 DIR at FAR"):
            for far, value in figures.get(key, {}).items():
                lines.append(
                    (f"{key[:3]}@{far}", f"{name} {_share(far)}", shown(value, spread.get(key, {}).get(far)))
                )
                if value is None:
                    break
        for rank, value in figures.get("rank", {}).items():
            lines.append((f"rank{rank}", f"rank {rank}", shown(value, spread.get("rank", {}).get(rank))))
        for rank, value in figures.get("recall_at", {}).items():
            lines.append((f"recall@{rank}", f"Recall@{rank}", percent(value)))
        if "map_at_r" in figures:
            lines.append(("map@r", "MAP@R", percent(figures["map_at_r"])))
        if figures.get("threshold") is not None:
            where = (
                f" at FAR {_share(far_key(figures['operating_far']))}" if "operating_far" in figures else ""
            )
            lines.append(
                ("threshold", f"threshold ({figures['score']}){where}", f"{figures['threshold']:.4f}")
            )
            lines += [
                (key, key.replace("_", " "), f"{figures[key]:,}")
                for key in ("false_accepts", "false_rejects")
            ]
        lines += [(key, key, f"{figures[key]:,}") for key in ("pairs", "faces") if key in figures]
        return lines + [
            (f"crops: {way}", f"crops: {way}", f"{count:,}")
            for way, count in figures.get("crops", {}).items()
        ]
