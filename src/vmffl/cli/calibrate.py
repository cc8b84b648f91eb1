"""The `vmffl calibrate` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Aligned, BatchSize, Detector, Device, Model, Preprocessing, load_model
from vmffl.errors import InputError


def calibrate(
    model: Model,
    root: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR", help="One subfolder per identity, of people whom the model has not seen."
        ),
    ] = None,
    embeddings: Annotated[
        Path | None, typer.Option(help="The model's .npz of such a folder, to fit only the ratio on.")
    ] = None,
    protocol: Annotated[Path | None, typer.Option(help="A list of the identities to use.")] = None,
    aligned: Aligned = None,
    detector: Detector = None,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Fit a likelihood ratio, and a κ if the model has no κ head. Both are stored with the model."""
    from vmffl.confidence.calibrating import calibrate_on_embeddings, calibrate_on_folder
    from vmffl.confidence.ratio import FOLDS, CrossValidation
    from vmffl.evaluation import BenchmarkSettings
    from vmffl.model.opening import card_file

    if (root is None) == (embeddings is None):
        raise InputError("give either a folder of images or --embeddings")
    if embeddings is not None and aligned is not None:
        raise InputError("--aligned describes images, so it does not go with --embeddings")
    file = card_file(model)
    loaded = load_model(model, device, preprocessing, detector, batch_size)
    validation: CrossValidation | None
    if embeddings is None:
        folder = {"benchmark": "folder", "root": root, "protocol": protocol, "aligned": aligned}
        validation = calibrate_on_folder(loaded, BenchmarkSettings.parse(folder, "vmffl calibrate"))
        faces = "half of the faces degraded"
    else:
        validation = calibrate_on_embeddings(loaded, embeddings, protocol)
        faces = "the faces as they are"
    loaded.store_card(model)
    if validation is not None:
        print(
            f"likelihood ratio: Cllr {validation.cllr:.3f}, minimum Cllr {validation.min_cllr:.3f}, by "
            f"{FOLDS}-fold cross-validation over {validation.identities:,} identities, with {faces}"
        )
    print(f"stored in {file}")
