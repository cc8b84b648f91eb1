"""What vmffl asks of CUDA, on a machine that only says that it has GPUs."""

import warnings

import onnxruntime
import pytest
import torch
from helpers import REPOSITORY, pretend_cuda

from vmffl import FaceModel, InputError
from vmffl.devices.hardware import choose_device
from vmffl.devices.inference import exact_inference
from vmffl.devices.launchers import meeting
from vmffl.model import embedder
from vmffl.training import TrainConfig
from vmffl.training.models import load_teacher

ONNX_FILE = REPOSITORY / "tests/stored/2a69c62/model.onnx"


@pytest.mark.parametrize(("name", "index"), [("auto", 1), ("CUDA", 1), ("cuda:0", 0)])
def test_a_gpu_gets_its_index_when_it_is_chosen(monkeypatch, name, index):
    pretend_cuda(monkeypatch, count=2, current=1)
    assert choose_device(name) == torch.device("cuda", index)


def test_auto_chooses_no_other_accelerator(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    assert [str(choose_device(name)) for name in ("auto", "mps")] == ["cpu", "mps:0"]


@pytest.fixture
def providers(monkeypatch):
    """onnxruntime-gpu without its libraries, which falls back to the CPU. Lists each session's first wish."""
    wishes = []
    session = onnxruntime.InferenceSession

    def on_cpu(graph, options, providers):
        wishes.append(providers[0])
        return session(graph, options, ["CPUExecutionProvider"])

    pretend_cuda(monkeypatch, count=2)
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_cpu)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return wishes


@pytest.mark.parametrize("has_gpu_build", [False, True])
def test_an_onnx_file_that_cannot_use_cuda_is_refused_unless_it_was_auto(
    monkeypatch, caplog, providers, has_gpu_build
):
    if not has_gpu_build:
        monkeypatch.setattr(onnxruntime, "get_available_providers", list)
    cause = "could not load its CUDA libraries" if has_gpu_build else "Replace it with onnxruntime-gpu"
    with pytest.raises(InputError, match=cause):
        FaceModel.load(ONNX_FILE, "cuda")
    assert FaceModel.load(ONNX_FILE).device.type == "cpu"
    assert cause in caplog.text


def test_an_onnx_teacher_asks_for_the_gpu_of_its_run(providers):
    teacher = load_teacher(TrainConfig(output="run", teacher={"model": ONNX_FILE}), torch.device("cuda:1"))
    assert providers[0] == ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})
    assert teacher.device.type == "cpu"


def test_a_models_key_and_signature_come_from_no_autotuned_kernel(monkeypatch, trained):
    was_autotuned = []
    run = embedder.run_in_torch

    def watched(*arguments):
        was_autotuned.append(torch.backends.cudnn.benchmark)
        return run(*arguments)

    monkeypatch.setattr(embedder, "run_in_torch", watched)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = FaceModel.load(trained, "cpu").snapshot()
    assert model.key
    assert model.signature.any()
    assert was_autotuned == [False, False]
    assert torch.backends.cudnn.benchmark


def tf32_settings():
    backends = torch.backends
    older = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
    newer = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    return older, [setting.fp32_precision for setting in newer]


@pytest.mark.parametrize("habit", [None, "high", "medium", "allow_tf32"])
def test_the_older_tf32_settings_can_be_read_during_inference(request, habit):
    def reset():
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"

    request.addfinalizer(reset)
    if habit == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    elif habit is not None:
        torch.set_float32_matmul_precision(habit)
    before = tf32_settings()
    with warnings.catch_warnings(action="ignore"), exact_inference(torch.device("cuda")):  # There is no GPU.
        older, newer = tf32_settings()
    assert older == (False, False, "highest")
    assert set(newer) <= {"ieee", "none"}
    assert tf32_settings() == before


@pytest.mark.parametrize(("threads", "expected"), [("1", [8]), ("3", [])])
def test_the_processes_of_torchrun_share_out_the_cores(monkeypatch, threads, expected):
    variables = {"RANK": 2, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8, "TORCHELASTIC_RUN_ID": "a"}
    for name, value in (variables | {"OMP_NUM_THREADS": threads}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    chosen = []
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    with meeting("train", trusts_torchrun=True):
        assert chosen == expected
