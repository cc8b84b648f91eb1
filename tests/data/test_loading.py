import cv2
import numpy as np
import pytest
import torch
from helpers import pattern
from scipy.ndimage import gaussian_filter

from vmffl.data.augment import AugmentSettings, augment, degrade, random_draws
from vmffl.data.loading import BatchSampler

EVERYTHING = AugmentSettings(shift=0.1, rotate=10, zoom=0.1, lighting=0.3, erase=0.5, degrade=0.5)


def images(count):
    return torch.from_numpy(np.stack([pattern(n)[None, ..., 0] for n in range(count)])) / 127.5 - 1


def test_an_epoch_is_a_shuffle_that_any_step_can_rejoin():
    sampler = BatchSampler(np.zeros(23, int), 5, seed=1)
    batches = [sampler.batch(step) for step in range(8)]
    assert len(set(np.concatenate(batches[:4]))) == 20
    assert (batches[0] != batches[4]).any()
    np.testing.assert_array_equal(BatchSampler(np.zeros(23, int), 5, seed=1).batch(6), batches[6])


def test_full_balance_draws_people_equally():
    labels = np.repeat([0, 1, 2], [80, 9, 1])
    assert np.bincount(labels[BatchSampler(labels, 90, seed=0, balance=1).batch(0)]).tolist() == [30, 30, 30]


def test_a_persons_faces_can_come_in_runs():
    labels = np.tile(np.arange(10), 8)
    epoch = BatchSampler(labels, 80, seed=0, per_person=4).batch(0)
    runs = labels[epoch].reshape(20, 4)
    assert sorted(epoch) == list(range(80))
    assert (runs == runs[:, :1]).all()
    assert (np.diff(runs[:, 0]) != 0).sum() > 12  # An identity's two runs are apart.


def test_a_face_is_augmented_alike_in_any_batch(device):
    batch = images(12)
    draws = torch.from_numpy(random_draws(0, 3, 12))
    whole = augment(batch, draws, EVERYTHING)
    torch.testing.assert_close(
        augment(batch[5:].to(device), draws[5:].to(device), EVERYTHING).cpu(), whole[5:], atol=1e-4, rtol=0
    )
    assert whole.abs().max() < 1.001
    assert ((whole - batch).abs().mean((1, 2, 3)) > 0.01).all()


@pytest.mark.parametrize("settings", [AugmentSettings(), AugmentSettings(shift=1e-9)])
def test_mirroring_flips_about_half(settings):
    batch = images(40)
    result = augment(batch, torch.from_numpy(random_draws(0, 0, 40)), settings)
    kept, flipped = (((result - view).abs().amax((1, 2, 3)) < 1e-4) for view in (batch, batch.flip(-1)))
    assert (kept ^ flipped).all()
    assert 10 < flipped.sum() < 30


def test_rotation_equals_opencv():
    batch = images(1)
    draws = torch.ones(1, random_draws(0, 0, 1).shape[1])
    wanted = cv2.warpAffine(batch[0, 0].numpy(), cv2.getRotationMatrix2D((47.5, 55.5), 20, 1), (96, 112))
    found = augment(batch, draws, AugmentSettings(rotate=20))[0, 0].numpy()
    np.testing.assert_allclose(found[25:-25, 25:-25], wanted[25:-25, 25:-25], atol=0.01)


def test_each_degradation_equals_its_reference():
    noise = torch.rand(1, 1, 112, 96).expand(3, -1, -1, -1)
    kinds = torch.arange(3)
    position = torch.zeros(3, 3)
    torch.testing.assert_close(degrade(noise, kinds, torch.zeros(3), position), noise)
    # A standard deviation of 3 pixels, coarse pixels of side 4, and a rectangle of half of each side.
    severity = torch.tensor([0.5, 3 / 11, 4 / 9])
    blurred, coarse, covered = degrade(noise, kinds, severity, position)[:, 0].numpy()
    plain = noise[0, 0].numpy()
    np.testing.assert_allclose(blurred[15:-15, 15:-15], gaussian_filter(plain, 3)[15:-15, 15:-15], atol=1e-3)
    np.testing.assert_allclose(
        coarse, cv2.resize(cv2.resize(plain, (24, 28), interpolation=cv2.INTER_AREA), (96, 112)), atol=1e-4
    )
    assert (covered == -1).mean() == 0.25
