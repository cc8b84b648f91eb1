"""Train the encoder under each loss, then a decoder on the vMF encoder's frozen features."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from vmffl.devices import choose_device
from vmffl.experiments.mnist.digits import CLASSES, Digits, read_mnist
from vmffl.experiments.mnist.networks import DIM, create_decoder, create_encoder
from vmffl.experiments.mnist.pictures import draw_digits, draw_spheres
from vmffl.losses import SoftmaxLoss, VMFMixtureLoss
from vmffl.vmf import VonMisesFisher, estimate_kappa

_BATCH, _RATE = 64, 5e-3
_KAPPA = 10.0  # the default, √(d/2) = 1.2, could not tell ten classes apart
_SAMPLES = 8


def make_pictures(
    data: Path | None, output: Path, steps: int, device: str = "auto"
) -> tuple[dict[str, float], list[Path]]:
    """Each loss's accuracy on the test digits, and the two pictures' files."""
    where = choose_device(device)
    train, test = (Digits(part.images.to(where), part.labels.to(where)) for part in read_mnist(data))
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    losses: dict[str, SoftmaxLoss | VMFMixtureLoss] = {
        "softmax": SoftmaxLoss(DIM, CLASSES),
        "vMFML": VMFMixtureLoss(DIM, CLASSES, _KAPPA),
    }
    encoders, accuracies, spheres = {}, {}, {}
    for name, loss in losses.items():
        encoders[name] = encoder = create_encoder().to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _fit(name, encoder, loss.to(where), train.images, train.labels, steps)
        features = _apply(encoder, test.images)
        accuracies[name] = (loss.predict(features) == test.labels).float().mean().item()
        spheres[f"{name}: {accuracies[name]:.1%} right"] = F.normalize(features).cpu().numpy()
    pictures = [output / "sphere.png", output / "autoencoder.png"]
    draw_spheres(pictures[0], spheres, test.labels.cpu().numpy())
    draw_digits(pictures[1], _generate(encoders["vMFML"], train, test, steps).cpu().numpy())
    return accuracies, pictures


def _generate(encoder: nn.Module, train: Digits, test: Digits, steps: int) -> Tensor:
    """(10, 11, 28, 28): a test digit, its reconstruction, its class's mean, and samples of the class."""
    points = F.normalize(_apply(encoder, train.images))
    decoder = create_decoder().to(points.device)
    _fit("decoder", decoder, nn.BCEWithLogitsLoss(), points, train.images, steps)
    means = torch.stack([points[train.labels == digit].mean(0) for digit in range(CLASSES)])
    classes = VonMisesFisher(F.normalize(means), estimate_kappa(means.norm(dim=1), DIM).clamp_max(1e9))
    originals = torch.stack([test.images[test.labels == digit][0] for digit in range(CLASSES)])
    codes = torch.stack(
        [F.normalize(_apply(encoder, originals)), classes.loc, *classes.sample((_SAMPLES,))], 1
    )
    drawn = _apply(decoder, codes.flatten(0, 1)).sigmoid().unflatten(0, (CLASSES, -1))
    return torch.cat([originals, drawn[:, :, 0]], dim=1)


def _fit(name: str, network: nn.Module, loss: nn.Module, inputs: Tensor, targets: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([*network.parameters(), *loss.parameters()], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=name, unit="step", disable=None):
        batch = torch.randint(len(inputs), (_BATCH,), device=inputs.device)
        optimizer.zero_grad()
        loss(network(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    network.eval()


@torch.no_grad()
def _apply(network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return torch.cat([network(batch) for batch in inputs.split(500)])
