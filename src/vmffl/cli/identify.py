"""`vmffl identify`: 1:N search for the faces of some images."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.shared import (
    NO_THRESHOLD,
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

if TYPE_CHECKING:
    from vmffl.embeddings import Identification
    from vmffl.embeddings.cropping import DetectorName


def identify(
    photos: Annotated[
        list[Path], typer.Argument(metavar="PHOTO...", help="Photographs, or folders of them.")
    ],
    model: Model,
    gallery: Annotated[
        Path, typer.Option(help="A folder with a folder a person, or `vmffl embed`'s .npz of one.")
    ],
    top: Annotated[int, typer.Option(min=1, help="How many matches to show.")] = 3,
    aligned: Aligned = None,
    score: Score = None,
    threshold: Threshold = None,
    as_json: Json = False,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
    fpir: Annotated[
        float | None,
        typer.Option(help="The share of strangers who may be accepted; 0.01 from 500 people on."),
    ] = None,
    face: Faces = None,
    batch_size: BatchSize = None,
) -> None:
    """Find each photograph's best matches in a gallery.

    Without --detector, the faces are found by the detector that the gallery's file records, if any.
    """
    face_model = load_model(model, device, preprocessing, detector or _detector_of(gallery), batch_size)
    results = face_model.identify(
        photos, gallery, top=top, aligned=aligned, score=score, threshold=threshold, fpir=fpir, face=face
    )
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
        return
    # Each probe has its own threshold if a teacher and its student share the search.
    have_own_thresholds = len({result.threshold for result in results}) > 1
    for result in results:
        _print_result(result)
        if have_own_thresholds:
            print(f"  {result.threshold:9.4f}  (threshold)")
    first = results[0]
    if first.threshold is None:
        print(f"No decisions: {NO_THRESHOLD}, or give --fpir")
    elif have_own_thresholds:
        print(f"thresholds: {first.score_kind}; {first.threshold_origin}")
    else:
        print(f"threshold: {first.threshold:.4f} ({first.score_kind}; {first.threshold_origin})")


def _detector_of(gallery: Path) -> "DetectorName | None":
    """Return the detector that a gallery's file records."""
    from vmffl.embeddings.file import read_cropping

    cropping = read_cropping(gallery) if gallery.is_file() else None
    return None if cropping is None else cropping.detector


def _print_result(result: "Identification") -> None:
    box = "" if result.box is None else f" at {[round(side) for side in result.box]}"
    answer = result.person or result.decision or "best matches"
    kappa = "" if result.kappa is None else f" (κ {result.kappa:.1f})"
    print(f"{result.photo}{box}: {answer}{kappa}")
    for match in result.matches:
        ratio = "" if match.log10_lr is None else f"  (log10 LR {match.log10_lr:+.2f})"
        print(f"  {match.score:9.4f}  {match.person}{ratio}")
