"""The library inside a server: shared modules, thread limits, forks, and no writable cache."""

import gc
import multiprocessing
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import REPOSITORY, pattern, photograph
from torch import nn

from vmffl import FaceModel
from vmffl.align.opencv import QUIET_OPENCV
from vmffl.devices.inference import evaluating, exact_inference
from vmffl.devices.threads import Restartable
from vmffl.files import reading
from vmffl.files.cache import RecordCache, cache_folder, keys_of

STORED = REPOSITORY / "tests/stored/2a69c62"


@pytest.mark.parametrize("shares", ["the module", "one layer"])
def test_a_shared_layer_is_in_evaluation_mode_until_its_last_user_leaves(shares):
    layer = nn.BatchNorm1d(2)
    module = nn.Sequential(layer)
    other = module if shares == "the module" else nn.Sequential(layer)
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(evaluating(module))
        second.enter_context(evaluating(other))
        first.close()
        assert not layer.training
    assert layer.training


@pytest.fixture
def one_thread():
    """Torch is limited to one thread, and OpenCV is not."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        torch.set_num_threads(1)
        cv2.setNumThreads(3)
        yield


@pytest.mark.parametrize("threads", [1, 2])
def test_onnxruntime_keeps_to_torchs_thread_count(stand_in, one_thread, monkeypatch, threads):
    counts = set()
    run = onnxruntime.InferenceSession.run

    def watched(session, *arguments):
        counts.add(session.get_session_options().intra_op_num_threads)
        return run(session, *arguments)

    torch.set_num_threads(threads)
    model = FaceModel.load("sface", "cpu")
    crops = np.random.default_rng(0).integers(256, size=(8, 112, 112, 3), dtype=np.uint8)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    singly = [model.embed(crop, aligned=True).embeddings[0] for crop in crops]
    np.testing.assert_allclose(model.embed(crops, aligned=True), singly, atol=1e-6)
    assert counts == {threads}


@pytest.mark.parametrize("function", ["resize", "warpAffine"])
def test_detecting_and_warping_keep_to_torchs_thread_count(function, orl, one_thread, monkeypatch):
    counts = set()
    original = getattr(cv2, function)

    def watched(*arguments, **options):
        counts.add(cv2.getNumThreads())
        return original(*arguments, **options)

    image = photograph(orl)
    monkeypatch.setattr(cv2, function, watched)
    FaceModel.load(STORED / "model.safetensors", "cpu").embed(image)
    assert counts == {1}


def test_overlapping_calls_of_a_pickled_sface_get_their_own_embeddings(stand_in):
    crops = np.random.default_rng(0).integers(256, size=(20, 4, 112, 112, 3), dtype=np.uint8)
    model = FaceModel.load("sface", "cpu")
    wanted = [model.embed(batch, aligned=True).embeddings for batch in crops]
    pickled = pickle.dumps(model)
    stand_in.unlink()
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(partial(pickle.loads(pickled).embed, aligned=True), crops))
    np.testing.assert_array_equal(found, wanted)


def test_opencvs_log_level_comes_back_after_overlapping_calls():
    level = cv2.utils.logging.getLogLevel()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(QUIET_OPENCV)
        second.enter_context(QUIET_OPENCV)
        first.close()
        assert cv2.utils.logging.getLogLevel() <= cv2.utils.logging.LOG_LEVEL_ERROR
    assert cv2.utils.logging.getLogLevel() == level


def test_files_that_were_kept_open_are_closed_without_a_warning(recwarn):
    path = Path("file").absolute()
    path.touch()
    descriptor = reading.kept_open(str(path)).fileno()
    reading._handle.cache_clear()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
    assert [warning for warning in recwarn if str(path) in str(warning.message)] == []


def test_an_engine_follows_a_later_thread_limit(one_thread):
    torch.set_num_threads(2)
    engine = Restartable(lambda threads: threads)
    assert engine.get() == 2
    torch.set_num_threads(1)
    assert engine.get() == 1


# The settings that a program may have assigned before it calls vmffl.
ASSIGNED = {
    "nothing": [],
    "general": [(torch.backends, "tf32")],
    "backend": [(torch.backends.cudnn, "tf32")],
    "operation": [(torch.backends.mkldnn.rnn, "bf16"), (torch.backends.cuda.matmul, "tf32")],
    "all alike": [
        (torch.backends, "tf32"),
        (torch.backends.cuda.matmul, "tf32"),
        (torch.backends.mkldnn.conv, "tf32"),
    ],
}


def precisions():
    cuda = [torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul]
    cpu = [torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn, torch.backends.mkldnn.matmul]
    return [setting.fp32_precision for setting in cuda + cpu]


def precisions_for_each_general_setting():
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends, "fp32_precision", torch.backends.fp32_precision)
        found = [precisions()]
        for general in "ieee", "tf32", "none":
            torch.backends.fp32_precision = general
            found.append(precisions())
    return found


@pytest.mark.parametrize("assigned", ASSIGNED)
def test_precision_settings_inherit_as_they_did_before_inference(assigned):
    with ExitStack() as stack:
        for setting, precision in ASSIGNED[assigned]:
            stack.callback(setattr, setting, "fp32_precision", "none")
            setting.fp32_precision = precision
        torch.backends.cudnn.allow_tf32 = True  # cuDNN's first state is the only one that cannot be restored.
        before = precisions_for_each_general_setting()
        with exact_inference(torch.device("cuda")), exact_inference():
            assert set(precisions()) <= {"ieee", "none"}
        assert precisions_for_each_general_setting() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_child_that_is_forked_after_embedding_does_not_hang(name, one_thread):
    torch.set_num_threads(2)
    models = [FaceModel.load(STORED / name, "cpu")]

    def work():
        torch.ones(2**20).sum()  # These two are large enough to start worker threads.
        cv2.GaussianBlur(np.zeros((900, 900), np.uint8), (5, 5), 0)
        return models[0].embed(pattern(0), aligned=True).embeddings

    def in_child():
        np.testing.assert_array_equal(work(), wanted)
        assert torch.get_num_threads() == 2
        assert cv2.getNumThreads() == 3
        # Each of these waits for its engine's worker threads to end.
        cv2.setNumThreads(1)
        models.clear()

    wanted = work()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    np.testing.assert_array_equal(work(), wanted)


@pytest.fixture
def no_home(monkeypatch):
    """The user is unknown to the system, as in many containers."""

    def home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", home)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)


@pytest.fixture(params=["no home", "blocked"])
def no_cache(request, no_home, monkeypatch):
    """Return the folder in which temporary files are made instead."""
    Path("file").touch()
    monkeypatch.setenv("VMFFL_CACHE", "" if request.param == "no home" else "file/cache")
    temporary = Path("temporary").absolute()
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return temporary


def test_a_named_cache_needs_no_home(no_home, monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    assert cache_folder("crops") == Path("cache/crops").absolute()


def test_sface_needs_no_cache(stand_in, no_cache, monkeypatch):
    found = FaceModel.load("sface", "cpu").signature()
    assert not list(no_cache.iterdir())
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    np.testing.assert_array_equal(found, FaceModel.load("sface", "cpu").signature())


def test_a_loaded_sface_outlives_the_cache(stand_in, monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    wanted = FaceModel.load("sface", "cpu").signature()
    model = FaceModel.load("sface", "cpu")
    shutil.rmtree("cache")
    with ThreadPoolExecutor(1) as thread:
        np.testing.assert_array_equal(thread.submit(model.signature).result(), wanted)


def test_without_a_cache_records_last_as_long_as_their_user(no_cache, caplog):
    cache = RecordCache(
        "crops", "test", keys_of("ab"), 1, lambda rows: [(0, bytes([row + 5])) for row in rows]
    )
    cache.fill("Testing")
    assert cache.take(np.arange(2)).tolist() == [[5], [6]]
    assert "set VMFFL_CACHE" in caplog.text
    del cache
    gc.collect()
    assert not list(no_cache.iterdir())
