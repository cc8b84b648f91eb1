"""Options and output that several commands have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from vmffl.errors import spelling_flags

if TYPE_CHECKING:
    from vmffl.model import FaceModel

Model = Annotated[
    Path,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="The model is `sface`, a `.safetensors` or `.onnx` file, or a training run's folder.",
    ),
]
Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="The device to compute on is `auto`, `cpu`, or an accelerator such as `cuda:1`, `mps` or "
        "`xpu`. `auto` uses a CUDA GPU if there is one.",
    ),
]
Aligned = Annotated[
    bool | None,
    typer.Option(
        show_default=False,
        help="Say whether the images are already aligned face crops, of 112×96 or 112×112 pixels. By "
        "default, faces are detected and aligned, but it is an error if the images all have one of "
        "those sizes.",
    ),
]
AssumeUnseen = Annotated[
    bool,
    typer.Option(
        "--assume-unseen",
        help="Fit on all the identities. By default, those that have the name of one of the model's training "
        "identities are left out. Use this if unrelated sets share names, such as numbers.",
    ),
]
Detector = Annotated[
    Literal["mtcnn", "yunet"] | None,
    typer.Option(
        metavar="mtcnn|yunet", help="Use this face detector instead of the one that the model names."
    ),
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"] | None,
    typer.Option(
        metavar="auto|fp32|bf16|fp16",
        help="Run the model in this floating-point precision. The default is `fp32`. The 16-bit formats are "
        "faster on a GPU, and `auto` uses one if the hardware supports it.",
    ),
]
BatchSize = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="Embed this many images at a time. The default is 8 on a CPU and 256 on a GPU.",
    ),
]
Faces = Annotated[
    Literal["central", "largest", "confident", "all"] | None,
    typer.Option(
        metavar="central|largest|confident|all",
        help="If an image shows several faces, use the most central one, the largest one, the one that the "
        "detector is most confident of, or all of them. By default, the model's setting is used.",
    ),
]
Preprocessing = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC",
        help="State the preprocessing of an ONNX model from another project. Give `arcface` for "
        "InsightFace's preprocessing, or YAML as text or as a file.",
    ),
]
Score = Annotated[
    Literal["cosine", "mls"] | None,
    typer.Option(
        metavar="cosine|mls",
        help="Compare faces with this score. `mls` is the mutual likelihood score, which needs each face's "
        "confidence κ. The default is the score of the model's threshold, or `cosine` if it has none.",
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="SCORE",
        help="Accept a match if its score is at least this value, instead of using the model's threshold.",
    ),
]
Table = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Write the table of results to this file. Its extension chooses the format: `.csv`, `.md` "
        "or `.tex`.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class PlainCommand(TyperCommand):
    """A command whose messages name its flags, and whose help shows each argument by its metavar alone."""

    def invoke(self, ctx: Any) -> Any:
        with spelling_flags(flag for parameter in self.params for flag in parameter.opts):
            return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(usage_of(argument) for argument in self.params if is_argument(argument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record is None:
                continue
            if is_argument(parameter):
                sections["Arguments"].append((str(parameter.metavar), record[1]))
            else:
                sections["Options"].append(record)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def is_argument(parameter: Any) -> bool:
    """Return whether a command's parameter is positional, as opposed to an option."""
    return bool(parameter.param_type_name == "argument")


def usage_of(argument: Any) -> str:
    """Return the usual notation: `[NAME]` if the argument is optional, and `...` if it may be repeated."""
    name = str(argument.metavar) if argument.required else f"[{argument.metavar}]"
    return name if argument.nargs == 1 else f"{name}..."


def load_model(
    path: Path,
    device: str,
    preprocessing: str | None,
    detector: Literal["mtcnn", "yunet"] | None = None,
    batch_size: int | None = None,
) -> "FaceModel":
    """Load a command's model, and tune this process's memory allocator for running it."""
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.model import FaceModel

    reuse_freed_memory()
    return FaceModel.load(path, device, preprocessing, detector, batch_size=batch_size)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows of text in left-aligned columns."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(padded).rstrip())
