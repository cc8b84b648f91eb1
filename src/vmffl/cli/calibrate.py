"""The `vmffl calibrate` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.options import (
    Aligned,
    AssumeUnseen,
    BatchSize,
    Detector,
    Device,
    Model,
    Preprocessing,
    load_model,
)
from vmffl.errors import InputError


def calibrate(
    model: Model,
    root: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR",
            help="This folder holds the images, with one subfolder per identity. Give either it or "
            "`--embeddings`.",
        ),
    ] = None,
    embeddings: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Use this `.npz` embeddings file, made by the same model, instead of a folder of images. "
            "κ is then not fitted.",
        ),
    ] = None,
    protocol: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Use only the identities that this file lists, one on each line."),
    ] = None,
    assume_unseen: AssumeUnseen = False,
    aligned: Aligned = None,
    detector: Detector = None,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Calibrate a model's likelihood ratio, search and confidence κ.

    The likelihood ratio says how strong the evidence of a comparison is. The distribution of non-mated scores
    sets the threshold of a gallery of any size. The confidence κ measures the quality of a face, and is
    fitted only if the model has no confidence head. All are stored in the model's file, or beside it for an
    ONNX file. To calibrate `sface`, first make a copy with `vmffl import`.

    The model's training identities are left out. The likelihood ratio needs at least 20 other identities with
    two or more faces each, and a few hundred are better.
    """
    from vmffl.calibration.calibrate import calibrate_on_embeddings, calibrate_on_folder
    from vmffl.calibration.ratio import FOLDS, CrossValidation
    from vmffl.evaluation import BenchmarkSettings
    from vmffl.model.loading import card_file

    if (root is None) == (embeddings is None):
        raise InputError("give either a folder of images or --embeddings")
    if embeddings is not None and aligned is not None:
        raise InputError("--aligned describes images, so it cannot be used with --embeddings")
    file = card_file(model)
    loaded = load_model(model, device, preprocessing, detector, batch_size)
    validation: CrossValidation | None
    if embeddings is None:
        folder = {"benchmark": "folder", "root": root, "protocol": protocol, "aligned": aligned}
        settings = BenchmarkSettings.parse(folder, "vmffl calibrate")
        validation = calibrate_on_folder(loaded, settings, assume_unseen)
        faces = "half of the faces degraded"
    else:
        validation = calibrate_on_embeddings(loaded, embeddings, protocol, assume_unseen)
        faces = "none of the faces degraded"
    loaded.store_card(model)
    if validation is not None:
        print(
            f"likelihood ratio: Cllr {validation.cllr:.3f}, minimum Cllr {validation.min_cllr:.3f}, by "
            f"{FOLDS}-fold cross-validation over {validation.identities:,} identities, with {faces}"
        )
    print(f"stored in {file}")
