import numpy as np
import torch
from helpers import weights
from scipy.ndimage import gaussian_filter

from vmffl import FaceModel
from vmffl.align import Aligner, CropSettings, Face


def test_the_backbone_is_untouched_and_kappa_falls_with_blur(trained, confident, orl):
    before, after = weights(trained.parent, "model"), weights(confident.parent, "model")
    torch.testing.assert_close({key: after[key] for key in before}, before, atol=0, rtol=0)
    faces = [Face(path.name, path) for path in sorted((orl / "test").rglob("*.pgm"))]
    sharp = np.stack([crop.pixels for crop in Aligner(CropSettings()).crops(faces)])
    model = FaceModel.load(confident)
    kappa = [model.embed_crops(pixels).kappa for pixels in (sharp, gaussian_filter(sharp, (0, 6, 6, 0)))]
    assert (kappa[1] < kappa[0]).mean() > 0.8
    assert (kappa[0] < model.card.unsure_below).mean() < 0.2
