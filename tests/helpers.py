"""Made-up data, and naive computations to compare the library with."""

import json
import math
import os
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

REPOSITORY = Path(__file__).parents[1]
PLUGIN = REPOSITORY / "tests/my_parts.py"
# With these, a tiny student learns its teacher well within a second.
WELL_TAUGHT = ["augment.erase=0", "augment.lighting=0", "optim.epochs=60"]
TINY = [
    "model.backbone.width=4",
    "model.backbone.blocks=[0,1,0]",
    "model.backbone.dim=16",
    "model.backbone.downsample=4",
]


def pattern(person, variant=0, size=(112, 96)):
    """An RGB picture that is no face: a smooth pattern for each person, with some noise."""
    coarse = np.random.default_rng(person).random((7, 6)) + 0.25 * np.random.default_rng(
        [person, variant]
    ).random((7, 6))
    grey = (200 * cv2.resize(coarse, size[::-1])).astype(np.uint8)
    return np.dstack([grey] * 3)


def save(path, pixels):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write(path, lines):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_people(root, people, each, first=0):
    for person in range(first, first + people):
        for variant in range(each):
            save(Path(root) / f"p{person}" / f"{variant}.png", pattern(person, variant))
    return Path(root)


def write_dated_images(root, with_faceless=False):
    """Images whose sizes in bytes and dates are the same on every machine, as a crop manifest notes both."""
    images = {f"p{person}/{number}.bmp": pattern(person, number) for person in (0, 1) for number in (0, 1)}
    if with_faceless:
        images["p1/faceless.bmp"] = pattern(1, 2, size=(160, 160))
    for name, pixels in images.items():
        os.utime(save(Path(root, name), pixels), (1e9, 1e9))


def write_dated_squares(root):
    """Dated images, each with one bright square for the stand-in detector."""
    from blob_detector import blobs

    for number, name in enumerate(["p0/0.bmp", "p0/1.bmp", "p1/0.bmp"]):
        pixels = blobs((240, 320), (130 + 20 * number, 120, 48, 1), seed=number)
        os.utime(save(Path(root, name), pixels), (1e9, 1e9))


def photograph(orl, person=31, number=1, size=(250, 250), scale=1.5, centre=None):
    """An ORL face on a plain background, as RGB."""
    face = np.array(Image.open(orl / "test" / f"s{person}" / f"{number}.pgm").convert("RGB"))
    x, y = centre or (size[1] / 2, size[0] / 2)
    matrix = np.array([[scale, 0, x - 46 * scale], [0, scale, y - 56 * scale]], float)
    return cv2.warpAffine(face, matrix, size[::-1], borderValue=(50, 50, 50))


def read_json(path):
    return json.loads(Path(path).read_text())


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def naive_loss(features, weight, kappa, labels, margin=lambda cosine: cosine, log_prior=0, **options):
    cosines = torch.nn.functional.normalize(features) @ torch.nn.functional.normalize(weight).T
    own = labels[:, None] == torch.arange(len(weight), device=labels.device)
    return torch.nn.functional.cross_entropy(
        kappa * torch.where(own, margin(cosines), cosines) + log_prior, labels, **options
    )


def naive_threshold(impostor, far):
    return sorted(impostor, reverse=True)[math.floor(far * len(impostor) + 0.5 + 1e-9) - 1]


def naive_tar(genuine, impostor, far):
    threshold = naive_threshold(impostor, far)
    return np.mean([score >= threshold for score in genuine])


def naive_accuracy(scores, same, folds):
    """Tries every threshold between two scores of the other folds, and takes the median of the best."""
    scores = np.array(scores)
    same = np.array(same, bool)
    folds = np.array(folds)
    accuracies = []
    for fold in np.unique(folds):
        values = np.unique(scores[folds != fold])
        candidates = np.array([values[0] - 1e-8, *(values[1:] + values[:-1]) / 2, values[-1] + 1e-8])
        correct = np.array([((scores >= t) == same)[folds != fold].sum() for t in candidates])
        best = candidates[correct == correct.max()]
        accuracies.append(((scores >= best[len(best) // 2]) == same)[folds == fold].mean())
    return np.mean(accuracies), np.std(accuracies, ddof=1) / len(accuracies) ** 0.5


def naive_cllr(log10_lr, same):
    genuine = [math.log2(1 + 10**-value) for value, flag in zip(log10_lr, same, strict=True) if flag]
    impostor = [math.log2(1 + 10**value) for value, flag in zip(log10_lr, same, strict=True) if not flag]
    return (np.mean(genuine) + np.mean(impostor)) / 2


def naive_discard_curve(is_rejected, quality):
    """The share discarded and the FNMR of the rest, with each distinct quality as the lowest that is kept."""
    kept = [quality >= lowest for lowest in sorted(set(quality))]
    return [1 - flags.mean() for flags in kept], [is_rejected[flags].mean() for flags in kept]


def naive_search(table, probe_people, gallery_people, far):
    """Rank-1 accuracy, and rank-1 DIR at this FAR."""
    known = [i for i, person in enumerate(probe_people) if person in gallery_people]
    threshold = naive_threshold([max(table[i]) for i in range(len(table)) if i not in known], far)
    right = [i for i in known if gallery_people[int(np.argmax(table[i]))] == probe_people[i]]
    return len(right) / len(known), sum(max(table[i]) >= threshold for i in right) / len(known)


def tiny_run(root, *overrides):
    """`vmffl train`'s arguments for a few quick steps on aligned crops."""
    basics = [
        f"data.root={root}",
        "data.aligned=true",
        "data.held_out_people=0",
        "run.device=cpu",
        "run.precision=fp32",
    ]
    return [
        "train",
        "--config",
        "small-data",
        *basics,
        *TINY,
        "optim.batch_size=13",
        "optim.epochs=3",
        *overrides,
    ]


def tiny_student(root, teacher, *overrides):
    """Overrides of the `distill` recipe for a few quick steps on aligned crops. The dimension stays unset."""
    return [
        f"teacher.model={teacher}",
        f"data.root={root}",
        "data.aligned=true",
        "data.held_out=0.15",
        "model.backbone.width=4",
        "model.backbone.blocks=[0,0]",
        "model.backbone.downsample=8",
        "run.device=cpu",
        "run.precision=fp32",
        "optim.batch_size=20",
        "optim.epochs=2",
        *overrides,
    ]


def weights(folder, name="checkpoint"):
    return {key: tensor.clone() for key, tensor in load_file(f"{folder}/{name}.safetensors").items()}


def records(folder):
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 120
    while not any(record["step"] >= step for record in records(folder)):
        assert process.poll() is None, "the run ended early"
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.01)


def stepper(network, loss, device, **sections):
    """A training step for a built-in network and a loss, with these sections of a config."""
    from vmffl.backbones.base import Traits
    from vmffl.model.encoder import Encoder
    from vmffl.training import TrainConfig
    from vmffl.training.objective import Objective
    from vmffl.training.step import Stepper

    config = TrainConfig(output="run", **sections)
    encoder = Encoder(config.model, built=(network, Traits(network.dim, network.map_shape)))
    return Stepper(Objective(encoder, loss), config, torch.device(device))


def micro_batch(device, count=6):
    from vmffl.data.augment import random_draws
    from vmffl.training.step import MicroBatch

    pixels = torch.from_numpy(np.stack([pattern(person)[..., :1] for person in range(count)]))
    tensors = pixels, torch.arange(count), torch.from_numpy(random_draws(0, 0, count))
    return MicroBatch(*(tensor.to(device) for tensor in tensors), [count])


def made_up_faces(counts, dim, noise=0.5, seed=0):
    """Unit embeddings with a κ, `counts[n]` of them around person n's direction."""
    from vmffl.embeddings import Embeddings

    random = np.random.default_rng(seed)
    people = np.repeat(np.arange(len(counts)), counts)
    vectors = unit(
        random.normal(size=(len(counts), dim))[people] + noise * random.normal(size=(len(people), dim))
    )
    names = [f"p{person}/{number}.jpg" for person, count in enumerate(counts) for number in range(count)]
    return Embeddings(
        names, vectors.astype(np.float32), random.uniform(5, 50, len(people)).astype(np.float32)
    )


def pretend_cuda(monkeypatch, count=1, current=0):
    """Make torch report CUDA GPUs. Nothing can be computed on them."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
