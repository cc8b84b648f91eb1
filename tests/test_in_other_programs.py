"""The library inside a program that has habits of its own."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, pattern, photograph, tiny_run, weights, write_people

from vmffl import FaceModel, VMFMixtureLoss, losses
from vmffl.devices.inference import exact_inference
from vmffl.optim import Muon
from vmffl.training import load_config, train


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
        assert getattr(owner, name) == value
    finally:
        setattr(owner, name, before)


@contextmanager
def float64():
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        yield
        assert torch.get_default_dtype() == torch.float64


HABITS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": float64,
    "no_grad": torch.no_grad,
    "bf16 products": lambda: setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "one TF32 interface": lambda: setting(torch.backends, "fp32_precision", "tf32"),
    "the other": lambda: setting(torch.backends.cudnn, "allow_tf32", False),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_programs_settings_change_no_result_and_stay(confident, orl, crops, habit, device):
    def work(name):
        model = FaceModel.load(confident, device)
        pictures = [photograph(orl, 31), photograph(orl, 32)]
        train(load_config("small-data", tiny_run(crops, f"output={name}", "optim.max_steps=2")[3:]))
        found = model.identify(pattern(1), crops, aligned=True)[0].matches[0].score
        return model.embed(pictures).embeddings, model.verify(*pictures).score, found, weights(name)

    plain = work("plain")
    with HABITS[habit]():
        inside = work("inside")
    torch.testing.assert_close(inside, plain, atol=1e-5, rtol=0)


def test_threads_get_the_same_answers_and_leave_tf32_as_it_was(trained, orl):
    def embed(_):
        with exact_inference(torch.device("cuda")):
            assert torch.backends.cudnn.conv.fp32_precision != "tf32"
            return model.embed(photograph(orl)).embeddings

    model = FaceModel.load(trained, "cpu")
    before = torch.backends.cudnn.allow_tf32
    random_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        found = np.concatenate(list(threads.map(embed, range(12))))
    assert np.ptp(found, axis=0).max() == 0
    assert torch.backends.cudnn.allow_tf32 == before
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_used_model_can_be_pickled(name, orl):
    model = FaceModel.load(REPOSITORY / "tests/stored/2a69c62" / name, "cpu")
    before = model.embed(photograph(orl))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(photograph(orl)), before)


@pytest.mark.parametrize("margin", [None, losses.AdaFace, losses.ArcFace])
@pytest.mark.parametrize("kind", [VMFMixtureLoss, losses.ShardedVMFMixtureLoss])
def test_an_empty_or_ignored_batch_leaves_the_loss_as_it_was(kind, margin):
    loss = kind(8, 5, margin=margin and margin(), reduction="sum")
    features = torch.randn(4, 8, requires_grad=True)
    before = {key: value.clone() for key, value in loss.state_dict().items()}
    for count in 0, 4:
        loss(features[:count], torch.full((count,), -100)).backward()
    torch.testing.assert_close(loss.state_dict(), before)
    assert not features.grad.any() and not loss.weight.grad.any()


def test_an_optimiser_takes_a_closure():
    layer = torch.nn.Linear(4, 4, bias=False)

    def closure():
        value = layer(torch.ones(2, 4)).square().sum()
        value.backward()
        return value

    assert Muon(layer.parameters(), lr=0.01).step(closure) > closure()


def test_output_that_cannot_spell_a_name(trained):
    write_people("set", people=2, each=1)
    Path("set/p0").rename("set/李")
    Path("set/p1").rename(os.fsdecode(b"set/Ren\xe9"))
    arguments = ["identify", "--model", trained, "--gallery", "set", "set", "--aligned"]
    done = subprocess.run(
        [sys.executable, "-m", "vmffl", *arguments],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert done.returncode == 0
    assert b"\\u674e" in done.stdout
    assert b"Ren\\udce9" in done.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [("xpu:99", "not available"), ("meta", "not available"), ("gpu", "expected auto, cpu")],
)
def test_a_device_that_torch_lacks_is_refused(cli, trained, name, message):
    assert message in cli("verify", "--model", trained, "a", "b", "--device", name, code=2).err
