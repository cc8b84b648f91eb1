"""The `vmffl verify` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.options import (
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
    from vmffl.embeddings.decisions import Verification

_SIDE = "This is an image, or a folder of images of one person."
_SMALLEST_SHOWN = 0.0001  # A probability nearer to 0 or 1 would be rounded to a certainty.

_NO_THRESHOLD = (
    "the model has no threshold for this score. Store one with `vmffl eval ... --store-threshold accuracy`"
)


def verify(
    first: Annotated[Path, typer.Argument(metavar="A", help=_SIDE)],
    second: Annotated[Path, typer.Argument(metavar="B", help=_SIDE)],
    model: Model,
    aligned: Aligned = None,
    score: Score = None,
    threshold: Threshold = None,
    prior: Annotated[
        float,
        typer.Option(
            metavar="PROBABILITY",
            help="This is the prior probability that both sides show the same person. A calibrated model "
            "combines it with the likelihood ratio. It does not affect the decision.",
        ),
    ] = 0.5,
    as_json: Json = False,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
) -> None:
    """Compare two faces (1:1 verification).

    The command prints the score of `A` and `B`, and the decision: `same`, `different`, or `unsure` if the
    quality of a face is too low. Without a threshold, there is no decision. The faces in a folder are
    combined into one template.

    A calibrated model also gives the likelihood ratio, which says how strong the evidence is, and the
    probability that `A` and `B` show the same person.
    """
    loaded = load_model(model, device, preprocessing, detector)
    result = loaded.verify(first, second, aligned, score, threshold, prior)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print_result(result)


def _print_result(result: "Verification") -> None:
    if result.decision is not None:
        print(f"decision:  {result.decision}")
    print(f"score:     {result.score:.4f} ({result.score_kind})")
    if result.threshold is None:
        print(f"threshold: none; {_NO_THRESHOLD}")
    else:
        print(f"threshold: {result.threshold:.4f} ({result.threshold_origin})")
    if result.kappa is not None:
        meaning = "unsure" if result.log10_lr is None else "low"
        limit = "" if result.unsure_below is None else f" ({meaning} below {result.unsure_below:.1f})"
        print(f"κ:         {result.kappa[0]:.1f} and {result.kappa[1]:.1f}{limit}")
    if result.log10_lr is not None:
        print(f"log10 LR:  {result.log10_lr:+.2f}")
        print(_evidence_sentence(result))


def _evidence_sentence(result: "Verification") -> str:
    assert result.log10_lr is not None and result.probability is not None
    times = float(f"{10 ** abs(result.log10_lr):.2g}")  # More digits would claim too much.
    favoured, other = ("one person", "two people") if result.log10_lr >= 0 else ("two people", "one person")
    return (
        f"This similarity is {times:,.10g} times as likely for {favoured} as for {other}, so with a prior of "
        f"{result.prior:g} the probability of one person is {_as_percentage(result.probability)}."
    )


def _as_percentage(probability: float) -> str:
    if probability < _SMALLEST_SHOWN:
        return f"below {_SMALLEST_SHOWN:.2%}"
    if probability > 1 - _SMALLEST_SHOWN:
        return f"above {1 - _SMALLEST_SHOWN:.2%}"
    return f"{probability:.2%}"
