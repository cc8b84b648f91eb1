"""An evaluation's figures, and their wording."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks import Benchmark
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
    }
    return [key for key in present if present[key]]


@dataclass
class Result:
    benchmark: Benchmark
    figures: Figures
    notes: list[str]
    details: Details | None = None

    def headline(self) -> dict[str, float | None]:
        """The few figures worth a curve during training."""
        figures: Mapping[str, Any] = self.figures
        tars = {f"tar@{far}": value for far, value in figures.get("tar_at_far", {}).items()}
        flat = {**figures, **tars, "rank1": figures.get("rank", {}).get("1")}
        return {key: flat[key] for key in headline_keys(self.benchmark)}

    def rows(self) -> list[tuple[str, str, str]]:
        """Each figure's name, its value, and the paper's value if there is one."""
        return [
            (name, value, percent(self.benchmark.paper[key]) if key in self.benchmark.paper else "")
            for key, name, value in self._lines()
        ]

    def _lines(self) -> list[tuple[str, str, str]]:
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
            ("", f"crops: {way}", f"{count:,}") for way, count in figures.get("crops", {}).items()
        ]


def summary_table(results: list[Result]) -> tuple[list[str], list[list[str]]]:
    """One table for all: a header and rows."""
    header = ["benchmark", "figure", "measured", "the paper's"]
    rows = [[r.benchmark.title if i == 0 else "", *row] for r in results for i, row in enumerate(r.rows())]
    width = 4 if any(row[3] for row in rows) else 3
    return header[:width], [row[:width] for row in rows]
