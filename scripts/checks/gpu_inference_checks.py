"""The stages of gpu_check.py that use a model or embeddings. Each compares the device with the CPU."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from bench_search import THRESHOLD, bare_search, made_up
from made_up_crops import write_crops
from timing import compare, report, seconds

import vmffl
from vmffl import FaceModel, Gallery
from vmffl.align import Aligner, CropSettings, Face
from vmffl.calibration.calibrate import calibrate_on_folder
from vmffl.embeddings import Embeddings
from vmffl.evaluation import BenchmarkSettings
from vmffl.model.interchange.detector_export import drawn_face
from vmffl.training import load_config, train


class InferenceChecks:
    """Each check raises an exception if it fails."""

    def __init__(self, scratch: Path, device: torch.device, tiny: bool) -> None:
        self._scratch = scratch
        self._device = device
        self._tiny = tiny

    def _model_and_crops(self) -> tuple[Path, Path]:
        """Return a small model, briefly trained on the CPU, and enough crops for several blocks."""
        crops = self._scratch / "many-crops"
        output = self._scratch / "small"
        if not crops.exists():
            write_crops(crops, identities=30, each=10 if self._tiny else 150)
        settings = [
            f"data={{root: {crops}, aligned: true, held_out_people: 0}}",
            "model.backbone={width: 4, downsample: 4}",
            "optim={max_steps: 5, batch_size: 16}",
        ]
        config = load_config("small-data", [*settings, "run.device=cpu", f"output={output}"])
        return train(config, resume=True).model, crops

    def detection(self) -> None:
        """With autotuning on, as in training, an image of a new size must cost no more than a known one."""
        torch.backends.cudnn.benchmark = True
        faces = [Face(str(width), drawn_face(width)) for width in range(200, 260 if self._tiny else 2000, 23)]

        def landmarks(aligner: Aligner, some: list[Face]) -> np.ndarray:
            return np.array([crop.landmarks for crop in aligner.crops(some)], float)

        aligner = Aligner(CropSettings(), self._device)
        landmarks(aligner, [Face("warm-up", drawn_face(199))])
        new, known = (seconds(partial(landmarks, aligner, faces), self._device) for _ in range(2))
        report(
            "MTCNN",
            f"{len(faces)} new sizes in {new:.2f} s, and again in {known:.2f} s",
            new=new,
            known=known,
        )
        expected = landmarks(Aligner(CropSettings(), "cpu"), faces)
        np.testing.assert_allclose(landmarks(aligner, faces), expected, atol=1, equal_nan=False)

    def embed_on_two_processes(self) -> None:
        """Two processes share the GPU if there is only one."""
        model, crops = self._model_and_crops()
        output = self._scratch / "faces.npz"
        launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m vmffl"
        arguments = ["embed", crops, "--aligned", "--model", model, "--output", output]
        subprocess.run(
            [sys.executable, *launcher.split(), *arguments, "--device", self._device.type], check=True
        )
        expected = FaceModel.load(model, "cpu").embed(crops, aligned=True)
        np.testing.assert_allclose(Embeddings.load(output), expected, atol=1e-4)

    def search(self) -> None:
        """A search must take about as long as the bare product with templates that are on the device."""
        faces = made_up(1000 if self._tiny else 500_000, 512, each=1)
        probes = faces.take(np.arange(0, 640, 10))
        gallery = Gallery(faces, self._device, copy=False)
        assert [result.person for result in gallery.search(probes, threshold=0.9)] == probes.owners()
        works = {
            "vmffl": partial(gallery.search, probes, threshold=0.9),
            "bare": partial(bare_search, probes, torch.from_numpy(faces.embeddings).to(self._device)),
        }
        times = compare(works, self._device, rounds=2)
        report("64 probes", f"{times['vmffl'] / times['bare']:.2f} × the bare product", **times)

    def audit(self) -> None:
        """The audit must find a planted duplicate, and nothing else."""
        faces = made_up(1000 if self._tiny else 500_000, 128, each=10)
        faces.embeddings[-1] = faces.embeddings[-2]
        findings = []
        taken = seconds(
            lambda: findings.extend(vmffl.audit(faces, THRESHOLD, device=self._device)), self._device
        )
        report("audit", f"{len(faces):,} faces in {taken:.1f} s", seconds=taken)
        assert [finding.name for finding in findings if finding.kind == "duplicate"] == [faces.names[-1]]

    def calibration(self) -> None:
        """κ and the likelihood ratio are fitted on randomly degraded faces, which differ between devices."""
        model, crops = self._model_and_crops()
        folder = BenchmarkSettings(benchmark="folder", root=crops, aligned=True)
        found, expected = (
            calibrate_on_folder(FaceModel.load(model, device), folder, assume_unseen=True).cllr
            for device in (self._device, "cpu")
        )
        report("Cllr", f"{found:.3f}, and {expected:.3f} on the CPU", device=found, cpu=expected)
        assert abs(found - expected) < 0.05
