"""Time a Res-27 training step with 61,240 classes, in `vmffl train` and in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import compare, device_name, options, print_machine, report
from torch import Tensor

from vmffl import VMFMixtureLoss
from vmffl.data.augment import random_draws
from vmffl.devices import reuse_freed_memory
from vmffl.devices.hardware import choose_dtype
from vmffl.model import ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import to_input
from vmffl.training import TrainConfig
from vmffl.training.objective import Objective
from vmffl.training.step import MicroBatch, Stepper

LEARNING_RATE = 1e-3
PAPER_IMAGES = 21_500_000
FLOP_PER_IMAGE = 3 * 6.0e9  # forward, and twice that backward
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bf16


def create(tiny: bool, device: torch.device) -> Objective:
    torch.manual_seed(0)
    loss = VMFMixtureLoss(512, 200 if tiny else 61_240, check_labels=False)
    return Objective(Encoder(ModelSettings(backbone={"width": 2 if tiny else 32})), loss).to(device)


def plain_step(objective: Objective, batch: MicroBatch, mode: str | None) -> Callable[[], Tensor]:
    """Return a step in plain PyTorch, with vmffl's precision, memory layout and optimiser."""
    objective.to(memory_format=torch.channels_last)
    network = objective.network.eval()  # eval only selects torch's own PReLU
    weight = objective.loss.weight
    optimizer = torch.optim.SGD(
        objective.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4, fused=True
    )
    dtype = choose_dtype("auto", weight.device)

    def forward() -> Tensor:
        with torch.autocast(weight.device.type, dtype, dtype != torch.float32):
            cosines = F.linear(F.normalize(network(to_input(batch.pixels))), F.normalize(weight))
            return F.cross_entropy(16 * cosines, batch.labels)

    run = torch.compile(forward, mode=mode) if mode else forward

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = run()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--batch", type=int, default=120)
    parser.add_argument("--compile", nargs="*", default=[], metavar="MODE", help="torch.compile modes to add")
    arguments = parser.parse_args()
    batch = 4 if arguments.tiny else arguments.batch
    device = arguments.device
    print_machine(device)
    part = MicroBatch(
        torch.randint(256, (batch, 112, 96, 1), dtype=torch.uint8, device=device),
        torch.arange(batch, device=device) % 200,
        torch.from_numpy(random_draws(0, 0, batch)).to(device),
        [batch],
    )
    peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device_name(device)), None)
    reuse_freed_memory()
    torch.backends.cudnn.benchmark = True
    first_losses = []
    for mode in None, *arguments.compile:
        config = TrainConfig(
            output="unused",
            augment={"mirror": False},
            optim={"lr": LEARNING_RATE},
            run={"compile": mode or False},
        )
        stepper = Stepper(create(arguments.tiny, device), config, device)
        steps = {
            "plain PyTorch": plain_step(create(arguments.tiny, device), part, mode),
            "vmffl": partial(stepper, [part], 1.0),
        }
        first_losses += [step().item() for step in steps.values()]
        assert max(first_losses) - min(first_losses) < 0.05
        times = compare(steps, device, rounds=2)
        for name, time in times.items():
            speed = batch / time
            ratio = times["plain PyTorch"] / time
            share = f", {speed * FLOP_PER_IMAGE / peak / 1e12:.0%} of the GPU's bf16 peak" if peak else ""
            minutes = PAPER_IMAGES / speed / 60
            text = f"{speed:,.1f} images/s, {ratio:.2f} × plain{share}; the paper's run in {minutes:,.0f} min"
            report(
                f"batch {batch}, {stepper.dtype}, compile={mode}, {name}",
                text,
                images_per_second=speed,
                ratio=ratio,
            )


if __name__ == "__main__":
    main()
