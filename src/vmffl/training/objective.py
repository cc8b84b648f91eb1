"""What each stage trains: a network, and a loss on its output."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vmffl.backbones import Output
from vmffl.confidence.selection import few_of_each
from vmffl.devices import evaluating
from vmffl.devices.torch_internals import BatchNorm
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.losses import EnsembleLoss, ShardedVMFMixtureLoss, confidence_loss
from vmffl.losses.factory import create_loss
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.vmf import split_direction


class Objective(nn.Module):
    """With a head on the encoder, `loss` takes the whole `Output`; without, the feature."""

    def __init__(self, encoder: Encoder, loss: nn.Module) -> None:
        super().__init__()
        # Checkpoints name their tensors after `network`, so the encoder is no second submodule.
        self.network = encoder.backbone if encoder.head is None else encoder
        self.loss, self.output, self.layout = loss, encoder.output, encoder.layout
        self.frozen: list[nn.Module] = []  # stay in evaluation mode, or their statistics would drift

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self

    def forward(
        self, images: Tensor, labels: Tensor, sizes: list[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the features. `sizes` spares a sharded loss asking the processes for theirs."""
        output = self.output(images)
        if output.log_kappa is not None:
            return self.loss(output, labels), output.feature
        extra = [] if self.shard is None else [sizes]
        return self.loss(output.feature, labels, *extra), output.feature

    @property
    def first_loss(self) -> nn.Module:
        """The loss, or that of an ensemble's first member."""
        return self.loss[0] if isinstance(self.loss, EnsembleLoss) else self.loss

    @property
    def shard(self) -> ShardedVMFMixtureLoss | None:
        return self.loss if isinstance(self.loss, ShardedVMFMixtureLoss) else None


def create_objective(
    config: TrainConfig, model: FaceModel, data: TrainingData, resumes: bool = False
) -> Objective:
    encoder, members = model.encoder, config.model.members
    if config.stage == "confidence":
        objective = Objective(encoder, _ConfidenceLoss(_class_directions(model, data)))
        objective.frozen.append(encoder.backbone.requires_grad_(False))
    else:
        dim = encoder.traits.dim // members
        losses = [create_loss(config.loss, dim, len(data.people)).to(model.device) for _ in range(members)]
        _try_loss(losses[0], config.loss.name, dim, model.device)
        if config.optim.fit_directions and not resumes:
            _fit_directions(losses, config.loss.name, model, data)
        objective = Objective(encoder, EnsembleLoss(losses) if members > 1 else losses[0])
    if config.optim.freeze_batch_norm:
        objective.frozen += [module for module in encoder.backbone.modules() if isinstance(module, BatchNorm)]
    _freeze(encoder.backbone, objective.loss, config.optim.freeze)
    if not any(parameter.requires_grad for parameter in objective.parameters()):
        raise InputError("there is nothing to train: every parameter of the network and the loss is frozen")
    return objective


def _try_loss(loss: nn.Module, name: str, dim: int, device: torch.device) -> None:
    features = torch.linspace(-1, 1, 4 * dim, device=device).view(4, dim).requires_grad_()
    labels = torch.tensor([0, 0, 1, 1], device=device)
    with evaluating(loss), torch.random.fork_rng([]):
        try:
            value = loss(features, labels)
        except Exception as error:  # a user's code can raise anything
            raise InputError.caused_by(
                f"the loss '{name}' failed as loss(features, labels)", error
            ) from error
    if not isinstance(value, Tensor) or value.dim():
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"the loss '{name}' must give a scalar tensor, the batch's mean, but gave {found}")
    if not value.requires_grad:
        raise InputError(f"the loss '{name}' gives a value that has no gradient")


def _fit_directions(losses: list[Any], name: str, model: FaceModel, data: TrainingData) -> None:
    """So that random class directions do not pull a good network apart."""
    if not hasattr(losses[0], "fit_directions"):
        raise InputError(f"the loss '{name}' has no class directions to fit: add optim.fit_directions=false")
    faces = data.train.where(few_of_each(data.train.labels, 10, None))
    features = torch.from_numpy(Embeddings.join(model.embed_stored(data.crops, faces.indices)).embeddings)
    for loss, own in zip(losses, features.to(model.device).chunk(len(losses), 1), strict=True):
        try:
            loss.fit_directions(own, torch.from_numpy(faces.labels).to(model.device))
        except ValueError as error:
            raise InputError(f"{error}: add optim.fit_directions=false") from None


def _freeze(backbone: nn.Module, loss: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern names parameters, or a module of them, with or without the model file's `backbone.`."""
    named = dict([*backbone.named_parameters(), *loss.named_parameters("loss")])
    for pattern in patterns:
        own = pattern.removeprefix("backbone.")
        matches = [
            name
            for name in named
            if any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in (pattern, own))
        ]
        if pattern in ("backbone", "backbone.*"):
            matches = [name for name, _ in backbone.named_parameters()]
        if not matches:
            modules = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in named))
            raise InputError(
                f"optim.freeze: '{pattern}' matches no parameter. They are in: {', '.join(modules[:40])}"
            )
        for name in matches:
            named[name].requires_grad_(False)


def _class_directions(model: FaceModel, data: TrainingData) -> Tensor:
    """Each person's mean direction: the vMF's estimate of μ, which needs no training checkpoint."""
    sums = torch.zeros(len(data.people), model.encoder.traits.dim)
    labels = torch.from_numpy(data.train.labels.astype(np.int64))
    for batch in model.embed_stored(data.crops, data.train.indices):
        sums.index_add_(0, labels[: len(batch)], torch.from_numpy(batch.embeddings))
        labels = labels[len(batch) :]
    return split_direction(sums)[0]


class _ConfidenceLoss(nn.Module):
    directions: Tensor

    def __init__(self, directions: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, output: Output, labels: Tensor) -> Tensor:
        assert output.log_kappa is not None
        dim = self.directions.shape[1]
        cosines = (split_direction(output.feature)[0] * self.directions[labels]).sum(1)
        return confidence_loss(output.log_kappa.exp(), cosines, dim).mean() / dim
