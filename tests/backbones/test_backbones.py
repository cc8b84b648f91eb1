import pytest
import torch

from vmffl.backbones import BackboneSettings, Res27, create_backbone
from vmffl.backbones.layers import PReLU
from vmffl.errors import InputError
from vmffl.model import ModelSettings
from vmffl.model.encoder import Encoder


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_res27_is_figure_4():
    with torch.device("meta"):
        network = Res27()
        caffe = Res27((3, 112, 96), padding="caffe")
    assert parameters(network) == 33_309_664
    assert sum(isinstance(module, torch.nn.Conv2d) for module in network.modules()) == 27
    assert parameters(caffe) == 27_536_800
    assert caffe.map_shape == (512, 5, 4)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("iresnet18", 24_025_600),
        ("iresnet34", 34_139_328),
        ("iresnet50", 43_590_848),
        ("iresnet100", 65_156_160),
        ("iresnet200", 118_833_920),
        ("mobilefacenet", 2_059_520),
    ],
)
def test_iresnets_have_insightfaces_size_and_input(name, count):
    settings = ModelSettings(backbone={"name": name})
    with torch.device("meta"):
        network = Encoder(settings).backbone
    assert parameters(network) == count
    assert network.map_shape == (512, 7, 7)
    assert settings.crop.shape == (112, 112, 3)


def test_casianet_is_its_papers_table():
    network = create_backbone(BackboneSettings(name="casianet"), (1, 100, 100))
    channels = [layer.out_channels for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert channels == [32, 64, 64, 128, 96, 192, 128, 256, 160, 320]
    assert network.forward_features(torch.zeros(1, 1, 100, 100)).shape == (1, 320, 7, 7)


SMALL = {"blocks": (1, 0, 1, 1)}


@pytest.mark.parametrize(
    "options",
    [
        SMALL,
        {**SMALL, "activation": "relu"},
        {**SMALL, "padding": "caffe"},
        {**SMALL, "batch_norm": "feature"},
        {**SMALL, "batch_norm": "all", "downsample": 2},
        {**SMALL, "batch_norm": "all", "downsample": 3, "strided": 3, "dropout": 0.3},
        {**SMALL, "padding": "caffe", "strided": 4},
        {"name": "casianet"},
        {"name": "casianet", "batch_norm": "all", "downsample": 3},
        {"name": "iresnet18", "downsample": 2, "dropout": 0.2},
    ],
)
@pytest.mark.parametrize("shape", [(1, 112, 96), (3, 112, 112)])
def test_every_option_trains(options, shape):
    network = create_backbone(BackboneSettings(width=2, dim=8, **options), shape)
    images = torch.randn(3, *shape)
    assert network.forward_features(images).shape == (3, *network.map_shape)
    features = network(images)
    features.sin().sum().backward()
    assert features.shape == (3, 8)
    assert all(
        parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad
    )


def test_an_impossible_network_is_refused():
    with pytest.raises(InputError, match="too small"):
        create_backbone(BackboneSettings(padding="caffe", downsample=8))
    with pytest.raises(InputError, match=r"^x: unknown key 'backbone.blocks': the backbone casianet[^\n]*$"):
        ModelSettings.parse({"backbone": {"name": "casianet", "blocks": [1]}}, "x")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_prelu_equals_torchs(layout):
    ours = PReLU(5).double()
    torch.nn.init.normal_(ours.weight)
    inputs = torch.randn(2, 5, 3, 4, dtype=torch.float64).round(decimals=1)
    inputs = inputs.to(memory_format=layout).requires_grad_()

    def gradients(output):
        return torch.autograd.grad(output.sin().sum(), (inputs, ours.weight))

    found = ours(inputs)
    expected = torch.prelu(inputs, ours.weight)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found), gradients(expected))
