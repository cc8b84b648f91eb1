"""The `vmffl export` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.options import load_model


def export(
    model: Annotated[
        Path,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="The model is `sface`, a `.safetensors` file, or a training run's folder.",
        ),
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the model to this `.onnx` file.")],
    with_detector: Annotated[
        bool,
        typer.Option(
            "--with-detector",
            help="Include the YuNet face detector and the alignment, so that the graph takes whole images "
            "instead of aligned crops.",
        ),
    ] = False,
) -> None:
    """Export a model to ONNX.

    The file includes the model's confidence κ, if it has one. The command checks that the exported graph
    gives the same embeddings as the original model. It needs the `onnx` extra.
    """
    loaded = load_model(model, device="cpu", preprocessing=None)
    if with_detector:
        cosine = loaded.export_with_detector(output)
        print(
            f"wrote {output}; on test images, its embeddings have a cosine similarity of at least "
            f"{cosine:.4f} with vmffl's"
        )
    else:
        difference = loaded.export(output)
        print(f"wrote {output}; in onnxruntime its embeddings are within {difference:.1e} of torch's")
