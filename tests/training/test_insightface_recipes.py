"""InsightFace's recipes, against the losses that arcface_torch itself gave."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, records, save, weights

from vmffl.backbones.layers import PReLU
from vmffl.losses import ArcFace, ShardedVMFMixtureLoss, VMFMixtureLoss
from vmffl.training import load_config, run, train

RECIPES = ["arcface-ms1mv3-r50", "cosface-glint360k-r100"]
# From train_v2.py of deepinsight/insightface at 7fadd420, in float32 on a CPU, with this network, these first
# weights and these batches: each step's loss, and the norm of each matrix after the last step.
THEIRS = json.loads(Path(__file__).with_name("arcface_torch_results.json").read_text())
SMALL = [
    "model.backbone.width=4",
    "model.backbone.blocks=[1,1,1,1]",
    "model.backbone.downsample=4",
    "optim.batch_size=48",
    "optim.epochs=4",
    "run={device: cpu, precision: fp32, log_every: 1}",
]


@pytest.fixture
def images():
    for index in range(242):  # An epoch is five batches, and two images are left over.
        channels = [pattern(index // 2, 3 * index + channel, size=(112, 112))[..., 0] for channel in range(3)]
        save(f"crops/{index // 2}/{index}.png", np.dstack(channels))


@pytest.fixture
def portable_first_weights(monkeypatch):
    """Draw the first weights from NumPy's legacy generator, which gives the same numbers in every version.

    They are large, and PReLU's slopes start at 1, so that the run does not amplify rounding errors.
    """
    create_objective = run.create_objective

    def create(*arguments, **options):
        objective = create_objective(*arguments, **options)
        random = np.random.RandomState(0)
        for name, parameter in objective.named_parameters():
            if parameter.dim() > 1 or name.endswith("neck.2.bias"):
                deviation = 1 if parameter.dim() == 4 else 0.1
                parameter.data.copy_(torch.from_numpy(random.normal(0, deviation, parameter.shape)))
        for layer in objective.modules():
            if isinstance(layer, PReLU):
                torch.nn.init.ones_(layer.weight)
        return objective

    monkeypatch.setattr(run, "create_objective", create)


@pytest.mark.parametrize("recipe", RECIPES)
def test_twenty_steps_equal_those_of_arcface_torch(recipe, images, portable_first_weights):
    train(load_config(recipe, [*SMALL, "data.root=crops", "output=run"]))
    np.testing.assert_allclose(
        [record["loss"] for record in records("run")], THEIRS[recipe]["losses"], rtol=2e-5
    )
    found = weights("run")
    norms = [found[f"objective/{name}"].norm().item() for name in THEIRS[recipe]["norms"]]
    np.testing.assert_allclose(norms, list(THEIRS[recipe]["norms"].values()), rtol=2e-5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "loss", ["loss={margin: null, kappa: 16}", "loss.margin=magface", "loss.name=softmax"]
)
def test_only_the_loss_section_changes_for_a_comparison(recipe, loss):
    changes = load_config(recipe, [loss]).changes_since(load_config(recipe).model_dump(), ["output"])
    assert changes
    assert all(change.startswith("loss.") for change in changes)


def test_the_straight_through_margin_has_arcfaces_value_and_the_cosines_gradient():
    cosine = torch.linspace(-0.99, 0.99, 9, dtype=torch.float64, requires_grad=True)
    found = ArcFace(0.5, straight_through=True)(cosine, None, None)
    torch.testing.assert_close(found, (cosine.acos() + 0.5).cos())
    assert torch.autograd.grad(found.sum(), cosine)[0].tolist() == [1] * 9


@pytest.mark.parametrize("create", [VMFMixtureLoss, ShardedVMFMixtureLoss])
def test_class_weights_can_start_from_a_normal_distribution(create):
    weight = create(64, 5000, init_std=0.01).weight.detach()
    assert weight.std().item() == pytest.approx(0.01, rel=0.01)
    assert weight.abs().max() > 0.035  # A uniform distribution would end at 0.018.


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_only_the_backbones_gradient_is_clipped(images, precision):
    def first_gradients(name, *overrides):
        plain = "optim.max_steps=1", "optim.weight_decay=0", "loss.kappa=1"
        settings = [*SMALL, *plain, f"run.precision={precision}", "data.root=crops", f"output={name}"]
        train(load_config(RECIPES[0], [*settings, *overrides]))
        momenta = {key: value for key, value in weights(name).items() if key.endswith("momentum_buffer")}
        of_classes = momenta.pop("optimizer/loss.weight/momentum_buffer")
        return torch.cat([value.flatten() for value in momenta.values()]).norm().item(), of_classes

    backbone, classes = first_gradients("free", "optim.clip=null")
    clipped_backbone, same_classes = first_gradients("clipped", "optim.clip=0.01")
    assert backbone > 0.02
    assert clipped_backbone == pytest.approx(0.01, rel=1e-3)
    torch.testing.assert_close(same_classes, classes)
