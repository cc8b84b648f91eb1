"""Options and output that several commands have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from vmffl.model import FaceModel

Model = Annotated[Path, typer.Option(help="sface, a .safetensors or .onnx model, or a run's folder.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Aligned = Annotated[
    bool | None, typer.Option(help="The images are 112×96 or 112×112 crops already.", show_default=False)
]
Detector = Annotated[
    Literal["mtcnn", "yunet"] | None, typer.Option(help="Instead of the model's own face detector.")
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"] | None,
    typer.Option(help="16 bits are faster on a GPU; the default is fp32."),
]
BatchSize = Annotated[
    int | None,
    typer.Option(min=1, help="How many images to embed at a time; by default 8 on a CPU and 256 on a GPU."),
]
Faces = Annotated[
    Literal["central", "largest", "confident", "all"] | None,
    typer.Option(help="Which face of several, or all of them."),
]
Preprocessing = Annotated[
    str | None, typer.Option(help="For another project's model: arcface, or YAML as text or a file.")
]
Score = Annotated[Literal["cosine", "mls"] | None, typer.Option(help="mls needs a model with a κ.")]
Threshold = Annotated[float | None, typer.Option(help="Use this instead of the model's threshold.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[SECTION.KEY=VALUE]...")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

NO_THRESHOLD = (
    "the model has no threshold for this score: store one with `vmffl eval ... --store-threshold accuracy`"
)


def load_model(
    path: Path,
    device: str,
    preprocessing: str | None,
    detector: Literal["mtcnn", "yunet"] | None = None,
    batch_size: int | None = None,
) -> "FaceModel":
    """Load a command's model, and tune this process's memory allocator for running it."""
    from vmffl.devices import reuse_freed_memory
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
