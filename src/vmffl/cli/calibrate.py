"""The `vmffl calibrate` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Aligned, Detector, Device, Model, Preprocessing, load_model


def calibrate(
    root: Annotated[Path, typer.Argument(help="A folder a person, of people whom the model has not seen.")],
    model: Model,
    protocol: Annotated[Path | None, typer.Option(help="A list of the people to use.")] = None,
    aligned: Aligned = None,
    detector: Detector = None,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
) -> None:
    """Give a model without a κ head a κ from its feature's length, and store that with it."""
    from vmffl.confidence.length import calibrate_on_folder
    from vmffl.evaluation import BenchmarkSettings
    from vmffl.model.opening import card_file

    file = card_file(model)
    loaded = load_model(model, device, preprocessing, detector)
    folder = {"benchmark": "folder", "root": root, "protocol": protocol, "aligned": aligned}
    calibrate_on_folder(loaded, BenchmarkSettings.parse(folder, "vmffl calibrate"))
    loaded.store_card(model)
    print(f"stored in {file}")
