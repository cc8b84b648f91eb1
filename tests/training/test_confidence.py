import math

import numpy as np
import torch
from helpers import weights
from scipy.ndimage import gaussian_filter

from vmffl import FaceModel
from vmffl.align import Aligner, CropSettings, Face
from vmffl.training import load_config
from vmffl.training.dataset import load_data
from vmffl.training.models import calibrate


def test_the_backbone_is_untouched_and_kappa_falls_with_blur(trained, confident, orl):
    before = weights(trained.parent, "model")
    after = weights(confident.parent, "model")
    torch.testing.assert_close({key: after[key] for key in before}, before, atol=0, rtol=0)
    faces = [Face(path.name, path) for path in sorted((orl / "test").rglob("*.pgm"))]
    sharp = np.stack([crop.pixels for crop in Aligner(CropSettings()).crops(faces)])
    model = FaceModel.load(confident)
    sharp_kappa = model.embed(sharp, aligned=True).kappa
    blurred_kappa = model.embed(gaussian_filter(sharp, (0, 6, 6, 0)), aligned=True).kappa
    assert (blurred_kappa < sharp_kappa).mean() > 0.8
    assert (sharp_kappa < model.card.unsure_below).mean() < 0.2


def test_calibration_undoes_a_wrong_scale(confident):
    config = load_config(confident.parent / "config.yaml")
    data = load_data(config.data, config.model.crop, "cpu")
    kappas = []
    for error in 0, math.log(50):
        model = FaceModel.load(confident, "cpu")
        head = model.encoder.head
        head.offset.zero_()
        head.ceiling.fill_(20)
        head.layers[-1].bias.data += error
        calibrate(model, data)
        kappas.append(
            [model.card.unsure_below, *model.embed(data.crops.take(np.arange(5)), aligned=True).kappa]
        )
    np.testing.assert_allclose(*kappas, rtol=1e-3)


def test_without_held_out_people_kappa_is_not_scaled(cli, trained):
    options = f"init={trained}", "data.root=demo:train", "data.held_out_people=0", "optim.max_steps=2"
    assert "κ is not scaled" in cli("train", "--config", "confidence", *options).err
    model = FaceModel.load("runs/confidence")
    assert model.encoder.head.offset == 0
    assert model.card.unsure_below > 0


def test_calibrating_on_people_whom_the_network_saw_is_warned_of(cli, trained):
    options = f"init={trained}", "data.root=demo:train", "optim.max_steps=2"
    result = cli("train", "--config", "confidence", *options)
    assert "calibrated on identities that the network was trained on" in result.err
