"""What is fitted belongs to the weights that it was fitted for, and looking at a model changes nothing."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from blob_detector import blobs
from helpers import REPOSITORY, pattern

from vmffl import FaceModel, InputError
from vmffl.evaluation import evaluate_model

STORED = REPOSITORY / "tests/stored/067134b"
PAIR = pattern(0), pattern(0, 1)


@pytest.fixture(params=["calibrated", "sface"])
def model(request):
    """A model with a threshold, a κ and a likelihood ratio, in torch or in onnxruntime."""
    if request.param == "sface":
        request.getfixturevalue("stand_in")
        return FaceModel.load("sface", "cpu")
    return FaceModel.load(STORED / "calibrated.safetensors", "cpu")


@pytest.fixture
def with_head():
    """A model with a confidence head, a limit for a low κ and a threshold for the cosine."""
    return FaceModel.load(STORED / "model.safetensors", "cpu")


def largest(module):
    return max(module.parameters(), key=torch.numel)


def take_a_step(module):
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(module.parameters(), lr=1e-3).step()


CHANGES = {
    "an optimiser's step": take_a_step,
    "one number": lambda encoder: largest(encoder).data[(1,) * largest(encoder).ndim].add_(1e-3),
    "signs": lambda encoder: largest(encoder).data.neg_(),
    "an order": lambda encoder: largest(encoder).data.copy_(largest(encoder).data.flip(1)),
    "through NumPy": lambda encoder: largest(encoder).detach().numpy().fill(0.1),
    "a new tensor": lambda encoder: setattr(largest(encoder), "data", 2 * largest(encoder).data),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_weights_drops_everything_that_was_fitted(model, change, caplog):
    encoder = model.encoder
    before = model.verify(*PAIR, aligned=True)
    assert None not in (before.threshold, before.kappa, before.unsure_below, before.log10_lr)
    CHANGES[change](encoder)
    after = model.verify(*PAIR, aligned=True)
    assert {after.threshold, after.kappa, after.unsure_below, after.log10_lr, after.decision} == {None}
    assert model.card.group_threshold() is None
    model.save("changed.safetensors")
    assert FaceModel.load("changed.safetensors", "cpu").card == model.card
    assert caplog.text.count("the weights have changed") == 1


def test_changed_weights_give_the_embeddings_and_the_signature(model):
    before = model.embed(PAIR, aligned=True)
    CHANGES["an order"](model.encoder)
    after = model.embed(PAIR, aligned=True)
    model.save("changed.safetensors")
    saved = FaceModel.load("changed.safetensors", "cpu").embed(PAIR, aligned=True)
    np.testing.assert_allclose(after.embeddings, saved.embeddings, atol=1e-5)
    np.testing.assert_allclose(after.signature, saved.signature, atol=1e-5)
    assert not model.has_made(before)


def test_what_was_fitted_holds_again_when_the_weights_are_put_back(model):
    before = model.verify(*PAIR, aligned=True)
    weights = copy.deepcopy(model.encoder.state_dict())
    take_a_step(model.encoder)
    assert model.card.threshold is None
    model.encoder.load_state_dict(weights)
    assert model.verify(*PAIR, aligned=True) == before


def test_another_memory_format_is_no_change(model):
    card = model.card
    model.encoder.to(memory_format=torch.contiguous_format)
    assert model.card == card


def test_an_earlier_card_cannot_bring_back_what_was_dropped(model):
    earlier = model.card
    take_a_step(model.encoder)
    model.card = earlier.with_detector("yunet")
    assert model.card.model.crop.detector == "yunet"
    assert model.card.threshold is None
    model.card = model.card.model_copy(update={"threshold": earlier.threshold})
    assert model.card.threshold == earlier.threshold
    take_a_step(model.encoder)
    assert model.card.threshold is None


def test_a_changed_head_is_used_and_drops_only_what_depends_on_kappa(with_head):
    before = with_head.verify(*PAIR, aligned=True)
    with_head.encoder.head.offset += np.log(2)
    after = with_head.verify(*PAIR, aligned=True)
    assert after.kappa == pytest.approx(2 * np.array(before.kappa), rel=1e-4)
    assert before.unsure_below is not None
    assert after.unsure_below is None
    assert after.threshold == before.threshold is not None


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_head_outlives_its_backbone_only_if_they_are_trained_together(with_head, trains_head):
    encoder = with_head.encoder.train()
    encoder(torch.randn(4, 1, 112, 96))  # This moves the statistics of the head's batch norms in both cases.
    take_a_step(encoder if trains_head else encoder.backbone)
    with_head.save("changed.safetensors")
    for model in with_head, FaceModel.load("changed.safetensors", "cpu"):
        result = model.verify(*PAIR, aligned=True)
        assert (result.kappa is not None) == trains_head
        assert result.threshold is None


def test_looking_at_the_encoder_changes_neither_the_runner_nor_the_cache(stand_in, crops, monkeypatch):
    model = FaceModel.load("sface", "cpu")
    before = model.verify(*PAIR, aligned=True)
    evaluate_model(model, "folder", root=crops, aligned=True)
    model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("the network ran in torch"))
    assert model.verify(*PAIR, aligned=True) == before

    images = []
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: images.append(1) or run(*given))
    evaluate_model(model, "folder", root=crops, aligned=True)
    assert len(images) == 1  # The fixed image of the cache's key.


def test_the_detector_follows_the_card(blob_yunet):
    model = FaceModel.load(STORED / "calibrated.safetensors", "cpu")
    square = blobs((240, 320), (150, 120, 48, 1))
    with pytest.raises(InputError, match="no face"):
        model.embed(square)
    model.card = model.card.with_detector("yunet")
    assert model.embed(square).cropping.detector == "yunet"


def test_a_card_for_another_input_is_refused(with_head):
    card = with_head.card
    with pytest.raises(InputError, match="but the network takes"):
        with_head.card = card.model_copy(update={"model": card.model.with_crop(color="rgb")})
