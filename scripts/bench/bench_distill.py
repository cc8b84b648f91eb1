"""Time the `distill` recipe's network against `sface`, and measure a teacher's cost per training step."""

import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from made_up_crops import write_crops
from timing import compare, options, print_machine, report

from vmffl import FaceModel
from vmffl.devices import reuse_freed_memory
from vmffl.devices.processes import ALONE
from vmffl.training import load_config, train
from vmffl.training.dataset import load_data
from vmffl.training.models import starting_model
from vmffl.training.objective import create_objective
from vmffl.training.step import Batches, Stepper

STEP_ROUNDS = 41
CROPS = 64


def training_step(
    overrides: list[str], teacher: FaceModel | None, device: torch.device
) -> Callable[[], object]:
    """Return a function that loads the next batch and trains on it, as a run does."""
    config = load_config("distill", overrides)
    model = starting_model(config, None, device, ALONE, resumes=False)
    data = load_data(config.data, config.model.crop, str(device), teacher=teacher)
    stepper = Stepper(create_objective(config, model, data), config, device)
    steps = Batches(data, config, device).steps(0, 10**6)
    return lambda: stepper(next(steps), 0.01)


def time_steps(settings: list[str], teacher: FaceModel, device: torch.device, rounds: int) -> None:
    works = {
        "labels": training_step([*settings, "loss.name=vmf", "teacher.model=null"], None, device),
        "labels and a teacher": training_step([*settings, "loss.name=vmf"], teacher, device),
        "a teacher alone": training_step(settings, teacher, device),
    }
    times = compare(works, device, rounds)
    for name, time in times.items():
        ratio = time / times["labels"]
        report(
            f"a step with {name}", f"{1000 * time:.0f} ms, {ratio:.3f} × the time with labels", ratio=ratio
        )


def embedding(model: FaceModel, batch_size: int) -> Callable[[], object]:
    pixels = np.random.default_rng(0).integers(
        256, size=(CROPS, *model.card.model.crop.shape), dtype=np.uint8
    )
    return lambda: [model.snapshot().embed(batch) for batch in np.split(pixels, CROPS // batch_size)]


def time_networks(teacher: FaceModel, student_file: Path, device: torch.device) -> None:
    student = FaceModel.load(student_file, device)
    student.export(student_file.with_suffix(".onnx"))
    models = {
        "the teacher": teacher,
        "the student": student,
        "the student in ONNX": FaceModel.load(student_file.with_suffix(".onnx"), "cpu"),
    }
    for batch_size in 1, 8:
        times = compare(
            {name: embedding(model, batch_size) for name, model in models.items()}, device, rounds=9
        )
        for name, time in times.items():
            speed = times["the teacher"] / time
            text = f"{1000 * time / CROPS:.2f} ms per crop, {speed:.1f} × the teacher's speed"
            report(f"batches of {batch_size}, {name}", text, speed=speed)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--teacher", default="sface")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    reuse_freed_memory()
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # The synthetic crops are grey, and the run is short.
    teacher = FaceModel.load(arguments.teacher, arguments.device)
    device = arguments.device
    with TemporaryDirectory() as scratch:
        crops = write_crops(Path(scratch, "crops"), identities=4 if arguments.tiny else 40, each=6)
        settings = [
            f"teacher.model={arguments.teacher}",
            f"model.backbone.dim={len(teacher.signature())}",
            f"data.root={crops}",
            "data.aligned=true",
            f"run.device={arguments.device}",
            f"output={Path(scratch, 'run')}",
        ]
        time_steps(settings, teacher, device, rounds=1 if arguments.tiny else STEP_ROUNDS)
        student_file = train(load_config("distill", [*settings, "optim.max_steps=1"])).model
        time_networks(teacher, student_file, arguments.device)


if __name__ == "__main__":
    main()
