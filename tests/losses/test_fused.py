"""How the fused pass divides its work: the size of its chunks, and whether it keeps their cosines."""

import pytest
import torch
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

from vmffl import VMFMixtureLoss
from vmffl.losses import ArcFace, fused


@pytest.mark.parametrize("kept", [0, 1 << 26])
def test_gradcheck_whether_cosines_are_kept_or_recomputed(kept, monkeypatch, device):
    monkeypatch.setattr(fused, "_CPU_KEPT_COSINES", kept)
    loss = VMFMixtureLoss(4, 7, learn_kappa=True, margin=ArcFace(), chunk_size=3).to(device, torch.float64)
    labels = torch.tensor([0, 6, 6, 3], device=device)
    features = torch.randn(4, 4, dtype=torch.float64, device=device, requires_grad=True)

    def call(features, weight, kappa):
        return functional_call(loss, {"weight": weight, "raw_kappa": kappa}, (features, labels))

    assert torch.autograd.gradcheck(call, (features, loss.weight, loss.raw_kappa))


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = 0
        self.largest = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.operators += 1
        if torch.is_tensor(result) and result.shape[-1:] != (512,):  # the weights and their gradient aside
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize(("gigabytes", "classes", "most"), [(80, 360_000, 150), (8, 1_000_000, 1500)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_chunks_suit_the_gpu(gigabytes, classes, most, smoothing, monkeypatch):
    monkeypatch.setattr(fused, "total_memory", lambda _: gigabytes * 10**9)
    with torch.device("meta"):
        loss = VMFMixtureLoss(512, classes, check_labels=False, label_smoothing=smoothing)
        features = torch.randn(1024, 512, requires_grad=True)
        labels = torch.zeros(1024, dtype=torch.long)
    with Watcher() as watcher:
        loss(features, labels).backward()
    assert watcher.operators <= (1.15 * most if smoothing else most)
    assert watcher.largest <= gigabytes * 1e9 / 32
