"""What every backbone must do: shapes, a step, a κ head, saving and loading, and ONNX."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PLUGIN

from vmffl import FaceModel, VMFMixtureLoss
from vmffl.backbones import BACKBONES, IRESNET_BLOCKS
from vmffl.model import ModelSettings
from vmffl.model.card import ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.network import Network
from vmffl.plugins import load_plugins

SMALL = {"width": 2, "dim": 8}
SQUARE = {"template": "resize", "size": [64, 64]}
MODELS = {
    "res27": {"backbone": {**SMALL, "blocks": [1, 0, 1, 0]}, "mirror": "max"},
    "caffe": {
        "backbone": {**SMALL, "blocks": [0, 1, 0], "padding": "caffe", "downsample": 2, "batch_norm": "all"},
        "mirror": "none",
    },
    "ensemble": {"backbone": {**SMALL, "blocks": [0, 1, 0], "strided": 2, "dropout": 0.3}, "members": 2},
    "casianet": {"backbone": {**SMALL, "name": "casianet"}, "mirror": "mean"},
    # The depths differ only in `blocks`, and test_backbones.py counts each one's parameters.
    "iresnet": {"backbone": {**SMALL, "name": "iresnet34", "blocks": [1, 2, 1]}, "channel_order": "bgr"},
    "mobilefacenet": {
        "backbone": {**SMALL, "name": "mobilefacenet", "blocks": [1, 1, 1, 1], "downsample": 4}
    },
    "timm map": {"backbone": {"name": "timm/test_resnet", "dim": 8}, "crop": {"color": "grey"}},
    "timm tokens": {"backbone": {"name": "timm/test_vit"}, "crop": SQUARE},
    "plugin tokens": {"backbone": {"name": "tokens"}},
    "plugin feature": {"backbone": {"name": "plain"}},
}


def test_every_built_in_backbone_is_covered():
    covered = {model["backbone"].get("name", "res27") for model in MODELS.values()}
    covered |= {"timm/", *IRESNET_BLOCKS}
    covered.add("graph")  # It is tested in model/interchange/test_onnx_import.py.
    for name in list(BACKBONES):
        full_name = f"{name}member" if name.endswith("/") else name
        if BACKBONES.is_built_in(full_name):
            assert name in covered


@pytest.mark.parametrize("name", MODELS)
def test_the_contract(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    load_plugins([str(PLUGIN)])
    card = ModelCard(model=ModelSettings(**MODELS[name]), has_head=True)
    encoder = Encoder(card.model, has_head=True)
    torch.nn.init.normal_(encoder.head.layers[-1].weight, std=0.1)
    images = 2 * torch.rand(7, *card.model.input_shape) - 1
    labels = torch.arange(7)
    output = encoder.output(images)
    traits = encoder.traits
    assert output.feature.shape == (7, traits.dim)
    assert output.map.shape == (7, *traits.map_shape)
    assert output.log_kappa.shape == (7,)

    loss = VMFMixtureLoss(traits.dim, 7)
    values = []
    for _ in range(2):
        torch.manual_seed(0)  # Both steps get the same dropout.
        values.append(loss(encoder.output(images).feature, labels))
        values[-1].backward()
        torch.nn.utils.clip_grad_norm_(encoder.parameters(), 1)
        torch.optim.SGD(encoder.parameters(), 1e-3).step()
    assert values[1] < values[0]

    FaceModel(card, Network(encoder.eval(), encoder.device)).save("model.safetensors")
    loaded = FaceModel.load("model.safetensors", "cpu")
    assert loaded.card == card
    loaded.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for count in 1, 7:
        with torch.no_grad():
            wanted = encoder(images[:count])
            torch.testing.assert_close(loaded.encoder(images[:count]), wanted, atol=1e-4, rtol=1e-4)
        found = session.run(["embedding", "norm", "kappa"], {"images": images[:count].numpy()})
        torch.testing.assert_close(tuple(map(torch.tensor, found)), wanted, atol=1e-4, rtol=1e-4)
    assert b"site-packages" not in Path("model.onnx").read_bytes()


def test_a_timm_model_gets_timms_own_preprocessing_and_opens_offline(monkeypatch):
    import timm
    from PIL import Image

    settings = ModelSettings(
        backbone={"name": "timm/test_resnet.r160_in1k", "pretrained": True}, crop=SQUARE, mirror="none"
    )
    encoder = Encoder(settings, pretrained=False).eval()
    FaceModel(ModelCard(model=settings), Network(encoder, encoder.device)).save("model.safetensors")
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("downloads"))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    published = timm.data.resolve_model_data_config(encoder.backbone) | {
        "input_size": (3, 64, 64),
        "crop_pct": 1,
    }
    wanted = encoder.backbone(timm.data.create_transform(**published)(image)[None]).detach()
    found = FaceModel.load("model.safetensors", "cpu").embed(image)
    np.testing.assert_allclose(found.embeddings * found.norms, wanted, atol=1e-4)


def test_mean_and_std_are_by_channel_in_the_networks_order():
    settings = ModelSettings(
        crop={"color": "rgb"}, channel_order="bgr", mean=[10, 20, 30], std=[1, 2, 4], backbone=SMALL
    )
    rgb = torch.tensor([250.0, 100, 50]).view(1, 3, 1, 1)
    assert Encoder(settings).normalise(rgb / 127.5 - 1).flatten().tolist() == pytest.approx(
        [40, 40, 55], abs=1e-4
    )
