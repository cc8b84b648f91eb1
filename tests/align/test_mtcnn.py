import pytest
import torch
from helpers import pattern

from vmffl.align.mtcnn import MTCNN, Stage


@pytest.mark.parametrize(("name", "side"), [("PNet", 31), ("RNet", 24), ("ONet", 48)])
def test_each_network_is_facenet_pytorchs_to_the_bit(name, side):
    """Landmarks are rounded, so the last bit can move a stored crop."""
    from facenet_pytorch.models import mtcnn

    pixels = torch.rand(9, side, side, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    with torch.no_grad():
        theirs = getattr(mtcnn, name)().to(memory_format=torch.channels_last).eval()(pixels)
        torch.testing.assert_close(Stage(name.lower(), torch.device("cpu"))(pixels), theirs, rtol=0, atol=0)


def test_the_detector_runs_without_cudnn_autotuning_and_restores_it(monkeypatch):
    convolve = torch.nn.functional.conv2d
    autotuning = set()

    def spy(*arguments):
        autotuning.add(torch.backends.cudnn.benchmark)
        return convolve(*arguments)

    monkeypatch.setattr(torch.nn.functional, "conv2d", spy)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    MTCNN(torch.device("cpu")).detect([pattern(0)], smallest=0)
    assert autotuning == {False}
    assert torch.backends.cudnn.benchmark


def test_the_detector_releases_freed_memory_now_and_then(monkeypatch):
    releases = []
    monkeypatch.setattr("vmffl.align.mtcnn.release_freed_memory", lambda: releases.append(None))
    monkeypatch.setattr("vmffl.align.mtcnn._PIXELS_BETWEEN_RELEASES", 30_000)
    detector = MTCNN(torch.device("cpu"))
    for _ in range(20):
        detector.detect([pattern(0)], smallest=0)
    assert 0 < len(releases) < 20
