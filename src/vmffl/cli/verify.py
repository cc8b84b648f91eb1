"""The `vmffl verify` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.shared import (
    NO_THRESHOLD,
    Aligned,
    Detector,
    Device,
    Json,
    Model,
    Preprocessing,
    Score,
    Threshold,
    load_model,
)

if TYPE_CHECKING:
    from vmffl.model import Verification

_SIDE = "A photograph, or a folder of one person's."


def verify(
    first: Annotated[Path, typer.Argument(metavar="A", help=_SIDE)],
    second: Annotated[Path, typer.Argument(metavar="B", help=_SIDE)],
    model: Model,
    aligned: Aligned = None,
    score: Score = None,
    threshold: Threshold = None,
    as_json: Json = False,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
) -> None:
    """Say whether A and B show the same person."""
    loaded = load_model(model, device, preprocessing, detector)
    result = loaded.verify(first, second, aligned, score, threshold)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print_result(result)


def _print_result(result: "Verification") -> None:
    if result.decision is not None:
        print(f"decision:  {result.decision}")
    print(f"score:     {result.score:.4f} ({result.score_kind})")
    if result.threshold is None:
        print(f"threshold: none; {NO_THRESHOLD}")
    else:
        print(f"threshold: {result.threshold:.4f} ({result.threshold_origin})")
    if result.kappa is not None:
        limit = "" if result.unsure_below is None else f" (unsure below {result.unsure_below:.1f})"
        print(f"κ:         {result.kappa[0]:.1f} and {result.kappa[1]:.1f}{limit}")
