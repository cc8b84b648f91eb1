"""The `vmffl import` command."""

from pathlib import Path
from typing import Annotated

import typer


def import_(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SRC",
            help="The model to import is `sface`, an ONNX file, or a PyTorch checkpoint. Checkpoints from "
            "arcface_torch, MagFace, AdaFace, TFace and CVLface are recognised. Any other checkpoint "
            "needs `--backbone`.",
        ),
    ],
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="Write the model to this `.safetensors` file.")
    ],
    preprocessing: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help="State the model's preprocessing, if it cannot be recognised from the file. Give `arcface` "
            "for InsightFace's preprocessing, or YAML as text or as a file.",
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help="Name the network of a checkpoint that is not recognised. Give a backbone's name, or YAML "
            "as text or as a file, such as `{name: timm/resnet18, dim: 512}`.",
        ),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="With `--backbone`, use the tensors whose names start with this prefix. This is needed "
            "only if the checkpoint holds several copies of the network.",
        ),
    ] = None,
) -> None:
    """Convert a model from another project to vmffl's format.

    The imported model can be fine-tuned, calibrated and exported, and can be given a threshold or a
    confidence head. The weights remain under their publisher's licence terms.
    """
    from vmffl.errors import InputError
    from vmffl.files.writing import check_outputs
    from vmffl.model.files import model_file, write_model
    from vmffl.model.interchange.importing import import_model

    if output.suffix.lower() != ".safetensors":
        raise InputError(f"{output}: the name of a model file must end in .safetensors")
    check_outputs({".safetensors": output}, [model_file(source)])
    card, encoder, recognised = import_model(source, preprocessing, backbone, prefix)
    write_model(output, card, encoder, [])
    print(f"{recognised}\nwrote {output}; the weights remain under their publisher's licence terms")
