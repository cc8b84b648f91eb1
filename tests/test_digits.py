import gzip
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from vmffl.digits import read_mnist


@pytest.fixture
def table():
    """scikit-learn's 8×8 digits at MNIST's size: 784 pixels, then the label."""
    digits = load_digits()
    pixels = [cv2.resize(15 * image, (28, 28)).ravel() for image in digits.images[:700]]
    return np.column_stack([pixels, digits.target[:700]]).astype(np.uint8)


def test_mnists_own_files_and_a_csv_give_the_same_digits(cli, table):
    np.savetxt("digits.csv.gz", table, "%d", ",")
    Path("raw").mkdir()
    for part, rows in ("train", np.delete(table, np.s_[::5], 0)), ("t10k", table[::5]):
        Path(f"raw/{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + rows[:, :-1].tobytes())
        )
        Path(f"raw/{part}-labels.idx1-ubyte").write_bytes(bytes(8) + rows[:, -1].tobytes())
    for first, second in zip(read_mnist(Path("digits.csv.gz")), read_mnist(Path()), strict=True):
        assert first.images.equal(second.images)
        assert first.labels.equal(second.labels)
    Path("raw/t10k-labels.idx1-ubyte").write_bytes(bytes(20))
    assert "raw: expected 784 pixels" in cli("mnist", "--data", "raw", code=2).err


def test_one_command_learns_the_digits_and_draws_both_images(cli, table):
    np.savetxt("digits.csv", table, "%d", ",")
    out = cli("mnist", "--data", "digits.csv", "--steps", 100, "--output", "out").out
    accuracies = [float(percent) for percent in re.findall(r"([\d.]+)%", out)]
    assert len(accuracies) == 2
    assert min(accuracies) > 70
    assert all(np.asarray(Image.open(f"out/{name}.png")).std() > 10 for name in ("sphere", "autoencoder"))
