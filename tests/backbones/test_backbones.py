import pytest
import torch

from vmffl.backbones import BackboneSettings, Res27, create_backbone
from vmffl.backbones.prelu import PReLU
from vmffl.errors import InputError


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_res27_is_figure_4():
    with torch.device("meta"):
        network, caffe = Res27(), Res27((3, 112, 96), padding="caffe")
    assert parameters(network) == 33_309_664
    assert sum(isinstance(module, torch.nn.Conv2d) for module in network.modules()) == 27
    assert (parameters(caffe), caffe.map_shape) == (27_536_800, (512, 5, 4))


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "relu"}, {"padding": "caffe"}, {"batch_norm": "feature"}, {"batch_norm": "all", "downsample": 2}],
)
@pytest.mark.parametrize("shape", [(1, 112, 96), (3, 112, 112)])
def test_every_option_trains(options, shape):
    network = create_backbone(BackboneSettings(width=2, blocks=(1, 0, 1, 1), dim=8, **options), shape)
    images = torch.randn(3, *shape)
    assert network.forward_features(images).shape == (3, *network.map_shape)
    features = network(images)
    features.sin().sum().backward()
    assert features.shape == (3, 8)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_an_impossible_network_is_refused():
    with pytest.raises(InputError, match="too small"):
        create_backbone(BackboneSettings(padding="caffe", downsample=8))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_prelu_equals_torchs(layout):
    ours = PReLU(5).double()
    torch.nn.init.normal_(ours.weight)
    inputs = torch.randn(2, 5, 3, 4, dtype=torch.float64).round(decimals=1).to(memory_format=layout).requires_grad_()
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), (inputs, ours.weight)))
        for output in (ours(inputs), torch.prelu(inputs, ours.weight))
    ]
    torch.testing.assert_close(*results)
