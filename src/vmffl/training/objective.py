"""What each stage trains: a network, its frozen parts, and a loss on its output."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from vmffl.backbones import Output
from vmffl.calibration.samples import few_of_each
from vmffl.devices.inference import evaluating
from vmffl.devices.torch_internals import BatchNorm, NormWithStatistics
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import pool_into
from vmffl.errors import InputError
from vmffl.losses import EnsembleLoss, ShardedVMFMixtureLoss, VMFMixtureLoss, confidence_loss, teacher_loss
from vmffl.losses.factory import create_loss
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.vmf import split_direction

_MOST_LISTED_MODULES = 40  # In the error about a pattern that matches nothing.
_FACES_PER_DIRECTION = 10  # `optim.fit_directions` embeds at most this many faces of each identity.


class Objective(nn.Module):
    """A network and its loss. With a κ head, the loss takes the whole `Output`; without, only the feature.

    A sharded loss sees the images of every process, and exchanges its own gradients. Any other loss sees
    this process's images, and DDP averages its gradients. Only this class tells the two apart.
    """

    def __init__(self, encoder: Encoder, loss: nn.Module, teacher_weight: float = 1) -> None:
        super().__init__()
        # Checkpoints name their tensors after `network`, so the encoder must not be a second submodule.
        self.network = encoder.backbone if encoder.head is None else encoder
        self.loss = loss
        self.teacher_weight = teacher_weight
        self.output = encoder.output
        self.layout = encoder.layout
        self.frozen: list[nn.Module] = []  # These stay in evaluation mode, or their statistics would drift.
        self._is_sharded = isinstance(loss, ShardedVMFMixtureLoss)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every module that is not frozen."""
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self

    def forward(
        self, images: Tensor, labels: Tensor, sizes: list[int] | None = None, targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the features.

        `sizes` is every process's number of images. Without it, a sharded loss must ask the processes.
        `targets` is a teacher's embeddings of the images, whose loss is then added.
        """
        output = self.output(images)
        if output.log_kappa is not None:
            return self.loss(output, labels), output.feature
        features = output.feature
        loss = self.loss(features, labels, sizes) if self._is_sharded else self.loss(features, labels)
        if targets is None:
            return loss, features
        teacher_losses = teacher_loss(features, targets)
        if self._is_sharded and sizes is not None:
            # Once DDP has averaged it, this too is the mean over every process's images.
            teacher_mean = teacher_losses.sum() * (len(sizes) / sum(sizes))
        else:
            teacher_mean = teacher_losses.mean()
        return loss + self.teacher_weight * teacher_mean, features

    def summed(self, loss: Tensor, sizes: list[int], rank: int) -> Tensor:
        """Weight a loss from `forward`, so that its mean over the processes is the sum over their images."""
        return loss * (sum(sizes) if self._is_sharded else sizes[rank] * len(sizes))

    @property
    def replicated(self) -> list[nn.Module]:
        """The modules whose gradients DDP must average."""
        return [self.network] if self._is_sharded else [self.network, self.loss]

    @property
    def local_parameters(self) -> list[nn.Parameter]:
        """The parameters of which each process has only its `share` of the rows."""
        return self.loss.local_parameters() if isinstance(self.loss, ShardedVMFMixtureLoss) else []

    @property
    def sparse_parameters(self) -> list[nn.Parameter]:
        """The parameters that get sparse gradients."""
        return self.loss.sparse_parameters() if isinstance(self.loss, ShardedVMFMixtureLoss) else []

    @property
    def noise_estimators(self) -> list[VMFMixtureLoss]:
        """The losses that estimate label noise: none, the loss, or one for each member of an ensemble."""
        losses = list(self.loss) if isinstance(self.loss, EnsembleLoss) else [self.loss]
        return [loss for loss in losses if isinstance(loss, VMFMixtureLoss) and loss.noise_model is not None]

    @property
    def first_loss(self) -> nn.Module:
        """The loss, or that of an ensemble's first member."""
        return self.loss[0] if isinstance(self.loss, EnsembleLoss) else self.loss


def create_objective(
    config: TrainConfig, model: FaceModel, data: TrainingData, resumes: bool = False
) -> Objective:
    """Create the loss of the config's stage for this model, and freeze what the config asks to be frozen."""
    encoder = model.encoder
    if config.stage == "confidence":
        objective = Objective(encoder, _ConfidenceLoss(_class_directions(model, data)))
        encoder.backbone.requires_grad_(False)
        objective.frozen.append(encoder.backbone)
    else:
        loss = _create_backbone_loss(config, model, data, resumes)
        objective = Objective(encoder, loss, config.teacher.weight)
    if config.optim.freeze_batch_norm:
        objective.frozen += [module for module in encoder.backbone.modules() if isinstance(module, BatchNorm)]
    objective.frozen += _freeze(encoder.backbone, objective.loss, config.optim.freeze)
    if not any(parameter.requires_grad for parameter in objective.parameters()):
        raise InputError("there is nothing to train: every parameter of the network and the loss is frozen")
    return objective


def _create_backbone_loss(
    config: TrainConfig, model: FaceModel, data: TrainingData, resumes: bool
) -> nn.Module:
    """Return the config's loss. Each member of an ensemble gets one of its own."""
    members = config.model.members
    dim = model.encoder.traits.dim // members
    # The prior must be what the loss sees, and `data.balance` changes how often each identity is sampled.
    frequencies = torch.from_numpy(np.bincount(data.train.labels) ** (1.0 - config.data.balance)).float()
    losses = [
        create_loss(config.loss, dim, len(data.people), frequencies).to(model.device) for _ in range(members)
    ]
    if not config.loss.uses_labels:
        return losses[0]
    _check_loss(losses[0], config.loss.name, dim, model.device)
    if config.optim.fit_directions and not resumes:
        _fit_directions(losses, config.loss.name, model, data)
    return EnsembleLoss(losses) if members > 1 else losses[0]


def _check_loss(loss: nn.Module, name: str, dim: int, device: torch.device) -> None:
    """Call the loss on four synthetic features, and raise InputError if it cannot be used for training."""
    features = torch.linspace(-1, 1, 4 * dim, device=device).view(4, dim).requires_grad_()
    labels = torch.tensor([0, 0, 1, 1], device=device)
    with evaluating(loss), torch.random.fork_rng([]):
        try:
            value = loss(features, labels)
        except Exception as error:  # A user's code can raise anything.
            raise InputError.caused_by(
                f"the loss '{name}' failed when it was called as loss(features, labels)", error
            ) from error
    if not isinstance(value, Tensor) or value.dim() > 0:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(
            f"the loss '{name}' must return the mean over the batch as a scalar tensor, but returned {found}"
        )
    if not value.requires_grad:
        raise InputError(f"the loss '{name}' returns a value that has no gradient")


def _fit_directions(losses: Sequence[nn.Module], name: str, model: FaceModel, data: TrainingData) -> None:
    """Start each class at the mean of its faces. Random directions would damage a trained network."""
    if not all(hasattr(loss, "fit_directions") for loss in losses):
        raise InputError(f"the loss '{name}' has no class directions to fit. Add optim.fit_directions=false")
    faces = data.train.where(few_of_each(data.train.labels, _FACES_PER_DIRECTION, in_all=None))
    embedded = Embeddings.join(model.snapshot().stored(data.crops, faces.indices))
    features = torch.from_numpy(embedded.embeddings).to(model.device)
    labels = torch.from_numpy(faces.labels).to(model.device)
    features_by_member = features.chunk(len(losses), dim=1)
    for loss, member_features in zip(losses, features_by_member, strict=True):
        try:
            loss.fit_directions(member_features, labels)  # type: ignore[operator]
        except ValueError as error:
            raise InputError(f"{error}. Add optim.fit_directions=false") from None


def _class_directions(model: FaceModel, data: TrainingData) -> Tensor:
    """Return each identity's mean direction: the vMF's estimate of μ, which needs no training checkpoint."""
    sums = np.zeros((len(data.people), model.encoder.traits.dim), np.float32)
    start = 0
    for batch in model.snapshot().stored(data.crops, data.train.indices):
        stop = start + len(batch)
        pool_into(sums, batch.embeddings, owners=data.train.labels[start:stop])
        start = stop
    directions, _ = split_direction(torch.from_numpy(sums))
    return directions


class _ConfidenceLoss(nn.Module):
    """The loss of a κ head: how unlikely each identity's direction is, given the face's feature and κ."""

    directions: Tensor

    def __init__(self, directions: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, output: Output, labels: Tensor) -> Tensor:
        assert output.log_kappa is not None
        dim = self.directions.shape[1]
        unit_features, _ = split_direction(output.feature)
        cosines = (unit_features * self.directions[labels]).sum(1)
        return confidence_loss(output.log_kappa.exp(), cosines, dim).mean() / dim


def _freeze(backbone: nn.Module, loss: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Turn off the gradient of every parameter that a pattern matches.

    A pattern names parameters or a module, with or without the prefix `backbone.` that a model file has.
    Return the frozen layers that have buffers, such as batch norms. They must stay in evaluation mode.
    """
    parameters = dict(backbone.named_parameters("backbone", remove_duplicate=False))
    parameters |= loss.named_parameters("loss", remove_duplicate=False)
    owners = _owners_of_buffers(backbone, loss)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in [*parameters, *owners]):
            outer_names = [".".join(name.removeprefix("backbone.").split(".")[:2]) for name in parameters]
            modules = list(dict.fromkeys(outer_names))[:_MOST_LISTED_MODULES]
            raise InputError(
                f"optim.freeze: '{pattern}' matches no parameter. "
                f"The parameters are in these modules: {', '.join(modules)}"
            )

    frozen = {parameter for name, parameter in parameters.items() if _matches_any(name, patterns)}
    for parameter in frozen:
        parameter.requires_grad_(False)

    frozen_layers = []
    for name, layer in owners.items():
        own_parameters = set(layer.parameters())
        is_named = bool(own_parameters & frozen) or _matches_any(name, patterns)
        if is_named and not any(parameter.requires_grad for parameter in own_parameters):
            frozen_layers.append(layer)
    return frozen_layers


def _owners_of_buffers(backbone: nn.Module, loss: nn.Module) -> dict[str, nn.Module]:
    """Return the layer that holds each buffer, by the buffer's name.

    In a loss only the norm layers count: in evaluation mode, the loss itself may compute something else.
    """
    layers = dict(backbone.named_modules(prefix="backbone", remove_duplicate=False))
    for name, layer in loss.named_modules(prefix="loss", remove_duplicate=False):
        if isinstance(layer, NormWithStatistics):
            layers[name] = layer
    return {
        buffer_name: layer
        for name, layer in layers.items()
        for buffer_name, _ in layer.named_buffers(name, recurse=False)
    }


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    """Return whether the pattern names this tensor or a module around it."""
    if pattern in ("backbone", "backbone.*"):
        return name.startswith("backbone.")
    name = name.removeprefix("backbone.")
    spellings = pattern, pattern.removeprefix("backbone.")
    return any(fnmatchcase(name, spelling) or fnmatchcase(name, f"{spelling}.*") for spelling in spellings)
