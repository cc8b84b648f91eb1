"""Repeating or continuing `vmffl embed`, and batches that do not fit in memory."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from blob_detector import blobs
from helpers import pattern, save, write, write_people

from vmffl import FaceModel, Gallery, InputError
from vmffl.embeddings import Embeddings
from vmffl.embeddings.finished_work import FinishedBlocks
from vmffl.errors import RunStopped
from vmffl.model import embedder
from vmffl.model.network import noise_pixels


class Network:
    """Watches every torch network. It can raise SIGTERM, and pretend that a batch is too large."""

    def __init__(self, monkeypatch):
        self.batches = []
        self.stop_after = None
        self.largest_batch = None
        run = embedder.run_in_torch

        def watched(encoder, pixels, *dtype):
            if self.largest_batch is not None and len(pixels) > self.largest_batch:
                raise torch.OutOfMemoryError("CUDA out of memory")
            if self.stop_after is not None and self.images >= self.stop_after:
                self.stop_after = None
                signal.raise_signal(signal.SIGTERM)
            self.batches.append(len(pixels))
            return run(encoder, pixels, *dtype)

        monkeypatch.setattr(embedder, "run_in_torch", watched)

    @property
    def images(self):
        return sum(self.batches)


@pytest.fixture
def network(monkeypatch):
    return Network(monkeypatch)


def embed(model, output="faces.npz"):
    return "embed", "--model", model, "--aligned", "images", "--output", output


@pytest.fixture
def interrupted(cli, trained, network):
    """An `embed` of 300 images, one of them unreadable, that was stopped in its third block."""
    write_people("images", people=30, each=10)
    write("images/p0/0.png", ["This is no image."])
    network.stop_after = 270
    assert "run the same command again" in cli(*embed(trained), code=1).err
    assert not Path("faces.npz").exists()
    network.batches.clear()


def assert_same_as_unbroken(cli, model, tolerance=0):
    cli(*embed(model, "whole.npz"))
    whole, continued = Embeddings.load("whole.npz"), Embeddings.load("faces.npz")
    assert (continued.names, continued.people, continued.cropping) == (
        whole.names,
        whole.people,
        whole.cropping,
    )
    np.testing.assert_allclose(continued.embeddings, whole.embeddings, rtol=0, atol=tolerance)
    assert Path("faces.skipped.csv").read_text() == Path("whole.skipped.csv").read_text()
    assert not list(Path().glob("*.unfinished"))


def test_an_interrupted_embed_goes_on_where_it_stopped(cli, trained, network, interrupted):
    assert "256 images had been embedded" in cli(*embed(trained)).err
    assert network.images == 300 - 256 + 2  # The signature and the key take one each.
    assert_same_as_unbroken(cli, trained)


def test_a_changed_image_is_embedded_again(cli, trained, interrupted):
    save("images/p1/1.png", pattern(99))
    assert "128 images had been embedded" in cli(*embed(trained)).err
    assert_same_as_unbroken(cli, trained)


@pytest.mark.parametrize("suffix", ["npz", "json"])
def test_a_damaged_block_is_embedded_again(cli, trained, interrupted, suffix):
    next(Path("faces.npz.unfinished").glob(f"*.{suffix}")).write_text("damaged")
    assert "128 images had been embedded" in cli(*embed(trained)).err
    assert_same_as_unbroken(cli, trained)


def test_another_model_starts_again(cli, trained, interrupted):
    other = FaceModel.load(trained, "cpu")
    next(other.encoder.parameters()).data.normal_()
    other.save("other.safetensors")
    assert "had been embedded" not in cli(*embed("other.safetensors")).err
    assert_same_as_unbroken(cli, "other.safetensors")


def test_embedding_again_computes_only_new_and_changed_images(cli, trained, network):
    write_people("images", people=30, each=10)
    write("images/p0/0.png", ["This is no image."])
    cli(*embed(trained))
    save("images/a_newcomer/0.png", pattern(98))
    save("images/p20/1.png", pattern(99))
    shutil.rmtree("images/p11")
    network.batches.clear()
    cli(*embed(trained))
    assert network.images == 2 + 2  # The signature and the key take one each.
    assert_same_as_unbroken(cli, trained, tolerance=1e-5)


def test_a_new_calibration_or_a_damaged_file_is_not_reused(cli, trained, with_ratio, network):
    write_people("images", people=2, each=2)
    cli(*embed(trained))
    network.batches.clear()
    cli(*embed(with_ratio))  # It has the same weights.
    assert network.images == 2
    wanted = FaceModel.load(with_ratio, "cpu").embed("images", aligned=True)
    stored = Embeddings.load("faces.npz")
    np.testing.assert_allclose(stored.kappa, wanted.kappa, rtol=1e-5)
    assert stored.calibration == wanted.calibration

    data = Path("faces.npz").read_bytes()
    Path("faces.npz").write_bytes(
        data.replace(stored.embeddings[1].tobytes(), stored.embeddings[0].tobytes())
    )
    cli(*embed(with_ratio))
    np.testing.assert_allclose(Embeddings.load("faces.npz").embeddings, wanted.embeddings, atol=1e-5)


def test_images_with_no_or_several_faces_are_not_searched_again(cli, trained, blob_yunet):
    save("images/a.png", blobs((240, 480), (120, 120, 56, 1), (360, 120, 56, 1)))
    save("images/c.png", np.zeros((240, 300, 3), np.uint8))
    save("images/d.png", blobs((240, 300), (150, 120, 56, 1)))
    command = "embed", "--model", trained, "images", "--detector", "yunet", "--face", "all", "--output"
    cli(*command, "faces.npz")
    save("images/b.png", blobs((240, 300), (100, 100, 56, 1)))
    assert "3 images had been embedded" in cli(*command, "faces.npz").err
    cli(*command, "whole.npz")
    again, whole = Embeddings.load("faces.npz"), Embeddings.load("whole.npz")
    assert again.names == whole.names == ["a.png", "a.png", "b.png", "d.png"]
    np.testing.assert_array_equal(again.boxes, whole.boxes)
    assert Path("faces.skipped.csv").read_text() == Path("whole.skipped.csv").read_text() != ""


@pytest.mark.parametrize("is_meanwhile", [False, True])
def test_an_edited_gallery_is_replaced_only_on_request(cli, trained, confident, monkeypatch, is_meanwhile):
    cli(
        "embed",
        write_people("others", 2, 1, first=5),
        "--aligned",
        "--model",
        confident,
        "--output",
        "faces.npz",
    )
    write_people("images", people=2, each=1)
    cli(*embed(trained))  # Only `embed` has written the file, so any model and folder may replace it.

    def edit(*_):
        gallery = Gallery.load("faces.npz")
        gallery.remove("p0")
        gallery.save("faces.npz")

    with monkeypatch.context() as patch:
        patch.setattr("vmffl.model.folders.forget_deleted", edit) if is_meanwhile else edit()
        assert "edited as a gallery" in cli(*embed(trained), code=2).err
    assert Gallery.load("faces.npz").people == ["p1"]
    cli(*embed(trained), "--overwrite")
    assert Gallery.load("faces.npz").people == ["p0", "p1"]


def test_two_jobs_cannot_write_one_file_and_foreign_files_are_kept(cli, trained):
    write_people("images", people=1, each=1)
    notes = write("faces.npz.unfinished/notes.json", ["mine"])
    with FinishedBlocks.beside(Path("faces.npz")):
        assert "another `vmffl embed`" in cli(*embed(trained), code=2).err
    cli(*embed(trained))
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("command", [["embed", "--output", "faces.npz"], ["eval", "folder", "--root"]])
def test_the_batch_size_can_be_chosen(cli, trained, network, command):
    cli(
        *command,
        write_people("images", people=7, each=6),
        "--model",
        trained,
        "--aligned",
        "--batch-size",
        20,
    )
    assert [size for size in network.batches if size > 1] == [20, 20, 2]


def test_a_batch_is_halved_until_it_fits(confident, network, caplog):
    model = FaceModel.load(confident, "cpu", batch_size=20)
    pixels = noise_pixels(20, model.card.model.crop)
    expected = model.embed(pixels, aligned=True)
    network.largest_batch = 6
    for _ in range(2):
        faces = model.embed(pixels, aligned=True)
        np.testing.assert_allclose(faces.embeddings, expected.embeddings, atol=1e-5)
        np.testing.assert_allclose(faces.kappa, expected.kappa, rtol=1e-4)
    assert caplog.text.count("ran out of memory") == 2  # At 20 and at 10, and not again.
    network.largest_batch = 0
    with pytest.raises(RunStopped, match="even one image"):
        model.embed(pixels, aligned=True)


@pytest.mark.cuda
def test_a_gpu_that_really_runs_out_of_memory(caplog):
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 512, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    )
    model = FaceModel.from_module(network.cuda())
    pixels = noise_pixels(256, model.card.model.crop)  # Their feature maps take 13 GB.
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        assert len(model.embed(pixels, aligned=True)) == 256
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text


@pytest.mark.parametrize("batch_size", [0, 2.5, "8"])
def test_a_bad_batch_size_is_refused(trained, batch_size):
    with pytest.raises(InputError, match="batch_size must be"):
        FaceModel.load(trained, "cpu", batch_size=batch_size)
