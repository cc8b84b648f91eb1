"""Time the loss's forward and backward pass against other implementations.

The script also measures the loss's memory use with a million classes.
"""

import math
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from timing import compare, in_new_process, options, peak_gigabytes, print_machine, report, seconds
from torch import Tensor

from vmffl import VMFMixtureLoss
from vmffl.devices import reuse_freed_memory
from vmffl.devices.hardware import total_memory

DIM = 512


def time_peers(batch: int, classes: int, device: torch.device, compiled: bool) -> None:
    loss = VMFMixtureLoss(DIM, classes).to(device)
    features = torch.randn(batch, DIM, device=device, requires_grad=True)
    labels = torch.randint(classes, (batch,), device=device)
    weight = loss.weight

    def plain() -> Tensor:
        return F.cross_entropy(F.linear(16 * F.normalize(features), F.normalize(weight)), labels)

    forms = {"vmffl": (lambda: loss(features, labels), weight), "normalize + cross_entropy": (plain, weight)}
    if compiled:
        forms["the same, compiled"] = torch.compile(plain, dynamic=False), weight
    if hasattr(F, "linear_cross_entropy"):
        forms["linear_cross_entropy"] = (
            lambda: F.linear_cross_entropy(16 * F.normalize(features), F.normalize(weight), labels),
            weight,
        )
    if find_spec("pytorch_metric_learning"):
        from pytorch_metric_learning.losses import NormalizedSoftmaxLoss

        peer = NormalizedSoftmaxLoss(classes, DIM, temperature=1 / 16).to(device)
        peer.W.data.copy_(weight.data.T)
        forms["pytorch-metric-learning"] = lambda: peer(features, labels), peer.W

    def both_passes(form: Callable[[], Tensor], parameter: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(form(), (features, parameter))

    @torch.no_grad()
    def products() -> tuple[Tensor, Tensor]:
        table = features @ weight.T
        return table @ weight, table.T @ features

    works = {name: both_passes(*form) for name, form in forms.items()}
    torch.testing.assert_close(works["vmffl"](), works["normalize + cross_entropy"](), atol=1e-5, rtol=1e-3)
    times = compare({**works, "three matrix products": products}, device)
    for name, time in times.items():
        ratio = time / times["vmffl"]
        report(
            f"{batch} × {classes:,}, {name}",
            f"{1000 * time:.1f} ms, {ratio:.2f} × vmffl's",
            seconds=time,
            ratio=ratio,
        )


def time_options(batch: int, classes: int, device: torch.device) -> None:
    features = torch.randn(batch, DIM, device=device, requires_grad=True)
    labels = torch.randint(classes, (batch,), device=device)
    losses = {
        "without": VMFMixtureLoss(DIM, classes),
        "class_prior": VMFMixtureLoss(DIM, classes, class_prior=1 / torch.arange(1, classes + 1)),
        "label_noise": VMFMixtureLoss(DIM, classes, label_noise=True),
    }
    for loss in losses.values():
        loss.to(device).weight = losses["without"].weight

    def both_passes(loss: VMFMixtureLoss) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(loss(features, labels), (features, loss.weight))

    works = {name: both_passes(loss) for name, loss in losses.items()}
    times = compare(works, device, rounds=41)  # The differences are small, so they need more rounds.
    for option in "class_prior", "label_noise":
        ratio = times[option] / times["without"]
        report(f"{batch} × {classes:,}, with {option}", f"{ratio:.3f} × the time without", ratio=ratio)


def extra_gigabytes(batch: int, classes: int, device: torch.device) -> tuple[float, float]:
    """Return the peak memory beyond the weights and their gradient, and the seconds taken."""
    with device:
        loss = VMFMixtureLoss(DIM, classes)
        features = torch.randn(batch, DIM, requires_grad=True)
        labels = torch.randint(classes, (batch,))

    def peak() -> float:
        if device.type == "cpu":
            return peak_gigabytes()
        module = torch.get_device_module(device)  # MPS keeps no record of its peak.
        return (
            module.max_memory_allocated(device) / 1e9 if hasattr(module, "max_memory_allocated") else math.nan
        )

    before = peak()
    time = seconds(lambda: loss(features, labels).backward(), device)
    return peak() - before - loss.weight.nbytes / 1e9, time


def main() -> None:
    arguments = options(__doc__).parse_args()
    device = arguments.device
    scale = 100 if arguments.tiny else 1
    print_machine(device)
    reuse_freed_memory()  # for every side alike
    print(f"batch × classes, d = {DIM}, float32")
    for batch, classes in (120, 61_240), (512, 360_000 if total_memory(device) > 32e9 else 61_240):
        time_peers(batch, classes // scale, device, compiled=not arguments.tiny)
        time_options(batch, classes // scale, device)
    extra, time = in_new_process(extra_gigabytes, 512, 1_000_000 // scale, device)
    text = f"{extra:.3f} GB beyond the weights and gradient, {time:.1f} s"
    report(f"512 × {1_000_000 // scale:,}", text, gigabytes=extra, seconds=time)


if __name__ == "__main__":
    main()
