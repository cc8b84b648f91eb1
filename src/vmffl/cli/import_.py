"""The `vmffl import` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Preprocessing


def import_(
    source: Annotated[
        Path,
        typer.Argument(
            help="sface, an ONNX file, or a PyTorch checkpoint. Those of arcface_torch, MagFace, AdaFace, "
            "TFace and CVLface are recognised; any other needs --backbone."
        ),
    ],
    output: Annotated[Path, typer.Option(help="The .safetensors model to write.")],
    preprocessing: Preprocessing = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            help="The checkpoint's network: a name, or YAML such as '{name: timm/resnet18, dim: 512}'."
        ),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(help="With --backbone, what precedes the tensors' names, if several copies fit."),
    ] = None,
) -> None:
    """Make a published model one of vmffl's own, which can be trained and given a threshold or a κ head."""
    from vmffl.errors import InputError
    from vmffl.files import check_outputs
    from vmffl.model.file import model_file, write_model
    from vmffl.model.importing import import_model

    if output.suffix.lower() != ".safetensors":
        raise InputError(f"{output}: the name of a model must end in .safetensors")
    check_outputs({".safetensors": output}, [model_file(source)])
    card, encoder, recognised = import_model(source, preprocessing, backbone, prefix)
    write_model(output, card, encoder, [])
    print(f"{recognised}\nwrote {output}; the weights stay under their publisher's terms")
