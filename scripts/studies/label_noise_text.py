"""Compare ways to train through wrong labels on text: CLINC150's requests, as in `examples/intents.py`.

A small network learns 100 of the intents from frozen MiniLM embeddings. The other 50 supply the requests
from outside the set. Each method chooses its settings on the validation requests, at 40% swapped labels.
"""

import argparse
import json
import statistics
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from label_noise import (
    ANGLES,
    FINDINGS_HEADER,
    SUB_CENTERS,
    Noise,
    SoftmaxWeighting,
    corrupt,
    findings_row,
    sub_center_outliers,
)
from torch import Tensor, nn

from vmffl import VMFMixtureLoss
from vmffl.losses import CosFace

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES = 100
DIM = 128
STEPS = 1500  # These are 18 epochs.
BATCH_SIZE = 120
SEEDS = 0, 1, 2
TUNED_ON = Noise("swapped", 0.4)
NOISES = [
    *(Noise("swapped", share) for share in (0, 0.2, 0.3, 0.4)),
    Noise("outside", 0.4),
    Noise("similar", 0.2),
]
SETTINGS = list(product([3e-4, 1e-3, 3e-3], [0.25, 0.45]))  # The learning rate and the margin.
LOSSES = {
    "cosface": lambda margin: VMFMixtureLoss(DIM, CLASSES, 16, margin=margin),
    "label noise": lambda margin: VMFMixtureLoss(DIM, CLASSES, 16, margin=margin, label_noise=True),
    "sub-centers": lambda margin: VMFMixtureLoss(DIM, CLASSES, 16, margin=margin, sub_centers=SUB_CENTERS),
    "softmax weighting": lambda margin: SoftmaxWeighting(DIM, CLASSES, 16, margin),
    "removed": lambda margin: VMFMixtureLoss(DIM, CLASSES, 16, margin=margin),
}


class Requests(NamedTuple):
    embeddings: Tensor
    labels: Tensor

    def where(self, is_kept: np.ndarray | Tensor) -> "Requests":
        return Requests(self.embeddings[is_kept], self.labels[is_kept])


class Model(NamedTuple):
    network: nn.Module
    loss: VMFMixtureLoss

    def accuracy(self, test: Requests) -> float:
        return 100 * (self.loss.predict(self.network(test.embeddings)) == test.labels).float().mean().item()


def fit(method: str, train: Requests, setting: tuple[float, float], seed: int = 0) -> Model:
    lr, m = setting
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(train.embeddings.shape[1], 512), nn.ReLU(), nn.Linear(512, DIM))
    loss = LOSSES[method](CosFace(m))
    optimizer = torch.optim.AdamW([*network.parameters(), *loss.parameters()], lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for rows in torch.randint(len(train.labels), (STEPS, BATCH_SIZE)):
        optimizer.zero_grad()
        loss(network(train.embeddings[rows]), train.labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return Model(network.requires_grad_(False), loss.requires_grad_(False))


def without_outliers(first: Model, train: Requests, angle: int) -> Requests:
    features = first.network(train.embeddings)
    return train.where(~sub_center_outliers(features, train.labels, first.loss.weight, angle))


def corrupted(all_intents: Requests, noise: Noise) -> tuple[Requests, np.ndarray]:
    """Return the training set with this noise, and a flag for each wrong label."""
    clean = all_intents.where(all_intents.labels < CLASSES)
    outside = all_intents.embeddings[all_intents.labels >= CLASSES]
    rows, labels, is_wrong = corrupt(clean.labels.numpy(), noise, len(outside), clean.embeddings.numpy())
    return Requests(torch.cat([clean.embeddings, outside])[rows], torch.from_numpy(labels)), is_wrong


def tune(all_intents: Requests, validation: Requests) -> tuple[dict[str, tuple[float, float]], int]:
    """Return each method's best setting, and the best angle for the second stage of sub-centers."""
    train, is_wrong = corrupted(all_intents, TUNED_ON)
    best = {}
    for method in LOSSES:
        seen = train.where(~is_wrong) if method == "removed" else train
        accuracies = {setting: fit(method, seen, setting).accuracy(validation) for setting in SETTINGS}
        best[method] = max(accuracies, key=accuracies.get)
        print(method, {setting: round(value, 1) for setting, value in accuracies.items()}, flush=True)
    first = fit("sub-centers", train, best["sub-centers"])
    by_angle = {
        angle: fit("removed", without_outliers(first, train, angle), best["removed"]).accuracy(validation)
        for angle in ANGLES
    }
    print("sub-centers twice", {angle: round(value, 1) for angle, value in by_angle.items()})
    return best, max(by_angle, key=by_angle.get)


def compare(all_intents: Requests, validation: Requests, test: Requests) -> None:
    settings, angle = tune(all_intents, validation)
    columns = [*LOSSES, "sub-centers twice", "cosface as label noise"]
    print(f"\n| Labels | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    findings = [FINDINGS_HEADER]
    for noise in NOISES:
        train, is_wrong = corrupted(all_intents, noise)
        models = {}
        for method, setting in settings.items():
            seen = train.where(~is_wrong) if method == "removed" else train
            models[method] = [fit(method, seen, setting, seed) for seed in SEEDS]
        models["sub-centers twice"] = [
            fit("removed", without_outliers(first, train, angle), settings["removed"], seed)
            for first, seed in zip(models["sub-centers"], SEEDS, strict=True)
        ]
        # The tuned settings differ in more than the weighting, and this column isolates it.
        models["cosface as label noise"] = [
            fit("cosface", train, settings["label noise"], seed) for seed in SEEDS
        ]
        accuracies = [[model.accuracy(test) for model in seeds] for seeds in models.values()]
        cells = [f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}" for values in accuracies]
        print(f"| {noise} | {' | '.join(cells)} |", flush=True)

        rates = [float(loss.noise_rate) for _, loss in models["label noise"]]
        flags = [
            loss.wrong_label_probability(network(train.embeddings), train.labels).numpy() >= 0.98
            for network, loss in models["label noise"]
        ]
        findings.append(findings_row(noise, is_wrong, rates, flags))
    print("", *findings, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CLINC150's data_full.json")
    splits = json.loads(parser.parse_args().data.read_bytes())

    from sentence_transformers import SentenceTransformer  # It takes seconds, which --help should not.

    model = SentenceTransformer(MODEL)
    intents = np.random.default_rng(0).permutation(sorted({intent for _, intent in splits["train"]})).tolist()

    def embedded(split: str) -> Requests:
        texts = [text for text, _ in splits[split]]
        embeddings = torch.from_numpy(model.encode(texts, batch_size=128, normalize_embeddings=True))
        return Requests(embeddings, torch.tensor([intents.index(intent) for _, intent in splits[split]]))

    validation, test = (split.where(split.labels < CLASSES) for split in map(embedded, ["val", "test"]))
    compare(embedded("train"), validation, test)


if __name__ == "__main__":
    main()
