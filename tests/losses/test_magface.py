"""MagFace, and the hook through which a margin adds a term to the loss."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import records, tiny_run

from vmffl import VMFMixtureLoss
from vmffl.losses import MagFace, Margin, ShardedVMFMixtureLoss


def naive_magface(features, weight, labels):
    """Each face's loss by Eq. 2 of Meng et al., with the authors' settings."""
    norms = features.norm(dim=1).clamp(10, 110)
    margins = 0.45 + (0.8 - 0.45) * (norms - 10) / (110 - 10)
    cosines = F.normalize(features) @ F.normalize(weight).T
    own = cosines[range(len(labels)), labels]
    angles = own.acos() + margins
    with_margin = torch.where(angles < math.pi, angles.cos(), own - margins * margins.sin())
    logits = 64 * cosines.scatter(1, labels[:, None], with_margin[:, None])
    return F.cross_entropy(logits, labels, reduction="none") + 35 * (1 / norms + norms / 110**2)


@pytest.mark.parametrize("create", [VMFMixtureLoss, ShardedVMFMixtureLoss])
@pytest.mark.parametrize("options", [{}, {"fused": False}, {"chunk_size": 2}])
def test_values_and_gradients_equal_the_naive_formula(create, options, device):
    loss = create(3, 5, 64, margin=MagFace(), **options).to(device, torch.float64)
    lengths = torch.linspace(5, 120, 60, dtype=torch.float64)[:, None]  # Some are outside the range.
    features = (lengths * F.normalize(torch.randn(60, 3, dtype=torch.float64))).to(device).requires_grad_()
    labels = torch.arange(60, device=device) % 5
    labels[7] = -100
    counted = labels >= 0
    found = loss(features, labels)
    wanted = naive_magface(features[counted], loss.weight, labels[counted]).mean()
    torch.testing.assert_close(found, wanted)
    inputs = features, loss.weight
    torch.testing.assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(wanted, inputs))


def test_it_compiles_to_one_graph():
    torch.compiler.reset()
    loss = VMFMixtureLoss(4, 3, margin=MagFace())
    features = 20 * torch.randn(3, 4)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(features, torch.arange(3)), loss(features, torch.arange(3)))


def test_a_margin_of_your_own_can_add_a_term_which_follows_the_class_weights():
    class Plain(Margin):
        def forward(self, cosine, feature_norm, counted):
            return cosine

    class Shrinking(Plain):
        def norm_regularizer(self, feature_norm):
            return self.m * feature_norm

    loss = VMFMixtureLoss(4, 3, margin=Plain(2), class_weight=[1, 2, 3], reduction="none")
    features = torch.randn(3, 4)
    without = loss(features, torch.arange(3))
    loss.margin = Shrinking(2)
    torch.testing.assert_close(
        loss(features, torch.arange(3)), without + torch.tensor([2, 4, 6]) * features.norm(dim=1)
    )


def test_a_config_takes_its_options_and_names_a_wrong_one(cli, crops):
    settings = "loss.margin=magface", "loss.min_norm=1", "optim.max_steps=1"
    cli(*tiny_run(crops, *settings, "output=with"))
    cli(*tiny_run(crops, *settings, "loss.regularizer_weight=0", "output=without"))
    assert records("with")[0]["loss"] > records("without")[0]["loss"] + 35 / 8
    assert "below max_norm" in cli(*tiny_run(crops, *settings, "loss.max_norm=0.5"), code=2).err
