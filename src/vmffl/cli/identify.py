"""`vmffl identify`: 1:N search for the faces of some images."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.options import (
    Aligned,
    BatchSize,
    Detector,
    Device,
    Faces,
    Json,
    Model,
    Preprocessing,
    Score,
    Threshold,
    load_model,
)
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.embeddings import Identification


def identify(
    photos: Annotated[
        list[Path], typer.Argument(metavar="IMAGE", help="These are the probe images, or folders of them.")
    ],
    model: Model,
    gallery: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="The gallery is a folder with one subfolder per identity, or an `.npz` file from `vmffl "
            "embed` or `vmffl gallery add`.",
        ),
    ],
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="Show this many of the best matches for each probe.")
    ] = 3,
    aligned: Aligned = None,
    score: Score = None,
    threshold: Threshold = None,
    as_json: Json = False,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
    fpir: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="Set the threshold for this false-positive identification rate (FPIR), which is the "
            "fraction of non-mated probes that are wrongly accepted. It cannot be used with "
            "`--threshold`. The default is 0.01.",
        ),
    ] = None,
    face: Faces = None,
    batch_size: BatchSize = None,
) -> None:
    """Search a gallery for faces (1:N identification).

    For each probe, the command prints the best matches and an open-set decision: the name of an enrolled
    identity, `unknown`, or `unsure` if the quality of the face is too low. A calibrated model also gives the
    likelihood ratio of each match.

    The probes' faces are found by the gallery's detector. An image without a usable face is listed with its
    status, and the exit code is 2 if no image has one.
    """
    face_model = load_model(model, device, preprocessing, detector, batch_size)
    results = face_model.identify(
        photos, gallery, top, aligned, score, threshold, fpir, face, keep_unusable=True
    )
    searched = [result for result in results if result.status == "ok"]
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    else:
        _print_results(results, searched)
    if not searched:
        raise InputError(
            f"no usable face was found in {results[0].photo}{' or any other image' * (len(results) > 1)}"
        )


def _print_results(results: list["Identification"], searched: list["Identification"]) -> None:
    from vmffl.gallery.threshold import why_no_threshold

    # Each probe has its own threshold if a teacher and its student share the search.
    have_own_thresholds = len({result.threshold for result in searched}) > 1
    for result in results:
        _print_result(result)
        if have_own_thresholds and result.threshold is not None:
            print(f"  {result.threshold:9.4f}  (threshold)")
    if not searched:
        return
    first = searched[0]
    if first.threshold is None:
        print(f"No decisions: {why_no_threshold()}")
    elif have_own_thresholds:
        print(f"thresholds: {first.score_kind}; {first.threshold_origin}")
    else:
        print(f"threshold: {first.threshold:.4f} ({first.score_kind}; {first.threshold_origin})")


def _print_result(result: "Identification") -> None:
    box = "" if result.box is None else f" at {[round(side) for side in result.box]}"
    without_decision = {"ok": "best matches", "no_face": "no face found", "unreadable": "cannot be read"}
    answer = result.person or result.decision or without_decision[result.status]
    kappa = "" if result.kappa is None else f" (κ {result.kappa:.1f})"
    print(f"{result.photo}{box}: {answer}{kappa}")
    for match in result.matches:
        ratio = "" if match.log10_lr is None else f"  (log10 LR {match.log10_lr:+.2f})"
        print(f"  {match.score:9.4f}  {match.person}{ratio}")
