"""Whatever runs a model, and whatever is cached, the results are those of its current weights."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, unit, write
from networks import PIXELS

from vmffl import FaceModel, register_backbone
from vmffl.backbones import BACKBONES
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import open_source
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate_model


@pytest.fixture(params=["trained", "sface"])
def model(request):
    """A model that torch runs, and one that onnxruntime runs until its weights change."""
    if request.param == "trained":
        return FaceModel.load(request.getfixturevalue("trained"), "cpu")
    request.getfixturevalue("stand_in")
    return FaceModel.load("sface", "cpu")


def test_weights_changed_through_the_encoder_are_used_with_no_extra_call(model, crops):
    cached = CachedCrops(open_source(crops, aligned=True), model.card.model.crop, "cpu")

    def results_of(model):
        return {
            "embed": model.embed(pattern(0), aligned=True).embeddings,
            "signature": model.signature(),
            "cache": model.snapshot().cached(cached).embeddings,
            "evaluation": evaluate_model(model, "folder", root=crops, aligned=True).figures["threshold"],
        }

    before = results_of(model)
    encoder = model.encoder
    for _ in range(2):  # The second change goes through a reference that the caller has kept.
        for parameter in encoder.parameters():
            parameter.data += 0.2 * parameter.data.abs().mean() * torch.randn_like(parameter)
        after = results_of(model)
        model.save("changed.safetensors")
        wanted = results_of(FaceModel.load("changed.safetensors", "cpu"))
        for key in wanted:
            np.testing.assert_allclose(after[key], wanted[key], atol=1e-5, err_msg=key)
            assert np.abs(after[key] - before[key]).max() > 1e-4, key
        before = after


def test_the_published_model_gets_rgb_pixels_from_0_to_255(stand_in):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(stand_in)
    images = PIXELS.transpose(0, 3, 1, 2).astype(np.float32)
    input_name = session.get_inputs()[0].name
    wanted = np.concatenate([session.run(None, {input_name: image[None]})[0] for image in images])
    faces = FaceModel.load("sface", "cpu").embed(list(PIXELS), aligned=True)
    np.testing.assert_allclose(faces.embeddings, unit(wanted), atol=1e-5)
    np.testing.assert_allclose(faces.norms, np.linalg.norm(wanted, axis=1), rtol=1e-4)


@pytest.mark.parametrize("name", ["trained", "confident"])
def test_the_cache_gives_what_the_network_gives(request, name, crops):
    model = FaceModel.load(request.getfixturevalue(name), "cpu")
    stored = CachedCrops(open_source(crops, aligned=True), model.card.model.crop, "cpu")
    wanted = Embeddings.join(model.snapshot().stored(stored, np.arange(42))).arrays()
    for _ in "made", "read back":
        found = model.snapshot().cached(stored).arrays()
        assert found.keys() == wanted.keys()
        for key in wanted:
            np.testing.assert_allclose(found[key], wanted[key], rtol=1e-4, atol=1e-6, err_msg=key)


def test_a_damaged_conversion_of_the_published_model_is_made_again(stand_in, monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    wanted = FaceModel.load("sface", "cpu").signature()
    for path in Path("cache/models").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
        np.testing.assert_array_equal(FaceModel.load("sface", "cpu").signature(), wanted)


def test_each_precision_has_its_own_cached_embeddings(trained, crops):
    model = FaceModel.load(trained, "cpu")
    stored = CachedCrops(open_source(crops, aligned=True), model.card.model.crop, "cpu")
    exact = model.snapshot().cached(stored).embeddings
    model.use_precision("bf16")
    rounded = Embeddings.join(model.snapshot().stored(stored, np.arange(42))).embeddings
    assert np.abs(rounded - exact).max() > 1e-4
    np.testing.assert_allclose(model.snapshot().cached(stored).embeddings, rounded, atol=1e-6)


def test_a_heads_kappa_is_the_geometric_mean_over_the_image_and_its_flip(confident):
    model = FaceModel.load(confident, "cpu")
    pixels = pattern(0)[None, ..., :1]
    found = model.embed(pixels.copy(), aligned=True).kappa
    model.encoder.mirror = "none"
    plain = model.embed(pixels.copy(), aligned=True).kappa
    flipped = model.embed(pixels[:, :, ::-1].copy(), aligned=True).kappa
    assert plain != pytest.approx(flipped, rel=1e-4)
    assert found == pytest.approx(np.sqrt(plain * flipped), rel=1e-5)


def test_a_plugin_whose_feature_changes_only_in_length_gets_no_stale_norms(crops, request):
    class Scaled(torch.nn.Linear):
        gain = 1

        def forward(self, images):
            return self.gain * super().forward(images.flatten(1))

    register_backbone("scaled")(lambda input_shape: Scaled(112 * 96, 8))
    request.addfinalizer(lambda: BACKBONES.pop("scaled"))
    preprocessing = {"template": "112x96", "color": "grey"}
    FaceModel.from_module(Scaled(112 * 96, 8), preprocessing, {"name": "scaled"}).save("m.safetensors")
    model = FaceModel.load("m.safetensors", "cpu")
    stored = CachedCrops(open_source(crops, aligned=True), model.card.model.crop, "cpu")
    before = model.snapshot().cached(stored).norms
    Scaled.gain = 2
    after = FaceModel.load("m.safetensors", "cpu").snapshot().cached(stored).norms
    np.testing.assert_allclose(after, 2 * before, rtol=1e-5)


@pytest.mark.parametrize("edited", ["network", "helper"])
def test_an_edit_to_a_plugin_that_noise_does_not_show_changes_the_key(monkeypatch, request, edited):
    sources = {
        "helper": "LIMIT = 0.1",
        "network": """import helper, torch
class Network(torch.nn.Linear):
    def forward(self, images):
        pixels = images.flatten(1)
        is_dull = pixels.std(1, keepdim=True) < helper.LIMIT
        return super().forward(pixels + 0.1 * is_dull)""",
    }
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    request.addfinalizer(lambda: [BACKBONES.pop("edited"), *map(sys.modules.pop, sources)])

    def key():
        for name, source in sources.items():
            write(f"{name}.py", [source])
            sys.modules.pop(name, None)
        torch.manual_seed(0)
        network = import_module("network").Network(112 * 96, 8)
        BACKBONES["edited"] = lambda input_shape: network
        return (
            FaceModel.from_module(network, {"template": "112x96", "color": "grey"}, "edited").snapshot().key
        )

    before = key()
    assert key() == before
    sources[edited] = sources[edited].replace("0.1", "0.2")
    assert key() != before
