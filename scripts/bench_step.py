"""A Res-27 training step over 61,240 classes, as `vmffl train` takes it and in plain fp32 PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import compare, options, print_machine
from torch import Tensor

from vmffl import VMFMixtureLoss
from vmffl.data.augment import random_draws
from vmffl.devices import reuse_freed_memory
from vmffl.model import ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import to_input
from vmffl.training import TrainConfig
from vmffl.training.batches import MicroBatch
from vmffl.training.objective import Objective
from vmffl.training.step import Stepper
from vmffl.training.world import World

RATE, PAPER_IMAGES = 1e-3, 21_500_000
FLOP_PER_IMAGE = 3 * 6.0e9  # forward, and twice that backward
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bf16


def create(tiny: bool, device: torch.device) -> Objective:
    torch.manual_seed(0)
    loss = VMFMixtureLoss(512, 200 if tiny else 61_240, check_labels=False)
    return Objective(Encoder(ModelSettings(backbone={"width": 2 if tiny else 32})), loss).to(device)


def plain_step(objective: Objective, part: MicroBatch) -> Callable[[], Tensor]:
    network, weight = objective.network.eval(), objective.loss.weight  # eval only selects torch's own PReLU
    optimizer = torch.optim.SGD(objective.parameters(), RATE, momentum=0.9, weight_decay=5e-4)

    def step() -> Tensor:
        loss = F.cross_entropy(
            16 * F.linear(F.normalize(network(to_input(part.pixels))), F.normalize(weight)), part.labels
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--batch", type=int, default=120)
    parser.add_argument("--compile", nargs="*", default=[], metavar="MODE", help="torch.compile modes to add")
    arguments = parser.parse_args()
    world, batch = World.from_environment(str(arguments.device)), 4 if arguments.tiny else arguments.batch
    device = world.device
    print_machine(device)
    part = MicroBatch(
        torch.randint(256, (batch, 112, 96, 1), dtype=torch.uint8, device=device),
        torch.arange(batch, device=device) % 200,
        torch.from_numpy(random_draws(0, 0, batch)).to(device),
        [batch],
    )
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in card), None)
    results = []

    def measure(name: str, step: Callable[[], Tensor]) -> None:
        first_loss = step().item()
        speed = batch / compare({name: step}, device, rounds=2)[name]
        results.append((first_loss, speed))
        torch.testing.assert_close(first_loss, results[0][0], atol=0.05, rtol=0)
        share = f", {speed * FLOP_PER_IMAGE / peak / 1e12:.0%} of the card's bf16 peak" if peak else ""
        print(
            f"  batch {batch}, {name}: {speed:,.1f} images/s, {speed / results[0][1]:.2f} × plain{share}; "
            f"the paper's run in {PAPER_IMAGES / speed / 60:,.0f} min",
            flush=True,
        )

    measure("plain PyTorch", plain_step(create(arguments.tiny, device), part))
    reuse_freed_memory()
    for mode in False, *arguments.compile:
        config = TrainConfig(
            output="unused", augment={"mirror": False}, optim={"lr": RATE}, run={"compile": mode}
        )
        stepper = Stepper(create(arguments.tiny, device), config, world)
        measure(f"vmffl, {stepper.dtype}, compile={mode}", lambda stepper=stepper: stepper([part], 1.0))


if __name__ == "__main__":
    main()
