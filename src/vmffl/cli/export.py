"""The `vmffl export` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Model, load_model


def export(model: Model, output: Annotated[Path, typer.Option(help="The .onnx file to write.")]) -> None:
    """Write a model as ONNX, with any κ, and check it against torch."""
    loaded = load_model(model, device="cpu", preprocessing=None)
    difference = loaded.export(output)
    print(f"wrote {output}; in onnxruntime its embeddings are within {difference:.1e} of torch's")
