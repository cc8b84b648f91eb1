"""The `vmffl export` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Model, load_model


def export(
    model: Model,
    output: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    with_detector: Annotated[
        bool,
        typer.Option(
            "--with-detector",
            help="Include YuNet and the alignment, so that the graph takes whole photographs.",
        ),
    ] = False,
) -> None:
    """Write a model as ONNX, with any κ, and check that it gives vmffl's embeddings."""
    loaded = load_model(model, device="cpu", preprocessing=None)
    if with_detector:
        cosine = loaded.export_with_detector(output)
        print(f"wrote {output}; on test images its embeddings have a cosine of {cosine:.4f} with vmffl's")
    else:
        difference = loaded.export(output)
        print(f"wrote {output}; in onnxruntime its embeddings are within {difference:.1e} of torch's")
