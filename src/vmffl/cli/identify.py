import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import (
    NO_THRESHOLD,
    Aligned,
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
) -> None:
    """Find each photograph's best matches in a gallery."""
    results = load_model(model, device, preprocessing, detector).identify(
        photos, gallery, top, aligned, score, threshold, fpir, face
    )
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
        return
    for result in results:
        kappa = "" if result.kappa is None else f" (κ {result.kappa:.1f})"
        box = "" if result.box is None else f" at {[round(side) for side in result.box]}"
        print(f"{result.photo}{box}: {result.person or result.decision or 'best matches'}{kappa}")
        for match in result.matches:
            print(f"  {match.score:9.4f}  {match.person}")
    used = results[0].threshold
    print(
        f"No decisions: {NO_THRESHOLD}, or give --fpir"
        if used is None
        else f"threshold: {used:.4f} ({results[0].score_kind}; {results[0].threshold_origin})"
    )
