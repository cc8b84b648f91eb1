"""A user's own module as a FaceModel."""

import numpy as np
import pytest
from helpers import pattern
from networks import PIXELS, Assorted, as_if_trained, embeddings

from vmffl import FaceModel, InputError
from vmffl.backbones import Res27


def test_anyones_module_embeds_and_exports_and_is_left_as_it_was():
    pytest.importorskip("onnx")
    network = as_if_trained(Assorted())
    wanted = embeddings(network)
    network.train().neck.eval()
    model = FaceModel.from_module(network)
    np.testing.assert_allclose(model.embed(list(PIXELS), aligned=True), wanted, atol=1e-5)
    model.export("mine.onnx")
    np.testing.assert_allclose(
        FaceModel.load("mine.onnx", "cpu").embed(PIXELS, aligned=True), wanted, atol=1e-4
    )
    assert network.training
    assert network.stem[1].training
    assert not network.neck[1].training
    with pytest.raises(InputError, match="needs a registered backbone"):
        model.save("mine.safetensors")
    before = model.signature()
    network.neck[-1].weight.data[:4] *= -1
    assert np.abs(model.signature() - before).max() > 0.01


def test_a_registered_module_can_be_saved():
    options = {"dim": 8, "width": 2, "downsample": 4}
    model = FaceModel.from_module(
        Res27(**options), {"template": "112x96", "color": "grey"}, {"name": "res27", **options}
    )
    model.save("mine.safetensors")
    np.testing.assert_allclose(
        *(m.embed(pattern(0), aligned=True) for m in (model, FaceModel.load("mine.safetensors"))), atol=1e-5
    )
