"""Finding the training images whose labels are probably wrong, after a run with `loss.label_noise`."""

import torch
from tqdm import tqdm

from vmffl.data.loading import seed_all
from vmffl.devices.processes import share
from vmffl.embeddings import Finding
from vmffl.model.preprocessing import to_input
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.step import Stepper

# Hard examples are more common than the mixture expects, so a lower limit gives many false findings.
_LOWEST_PROBABILITY = 0.98


@torch.no_grad()
def find_wrong_labels(stepper: Stepper, data: TrainingData, config: TrainConfig) -> list[Finding] | None:
    """Return the findings, the most certain first, or None if the loss does not estimate label noise.

    Every process must call this, and each embeds its share of the images.
    """
    objective, team, device = stepper.objective, stepper.team, stepper.device
    losses = objective.noise_estimators
    if not losses:
        return None
    seed_all(config.seed)  # A dataset's transforms then get the same random numbers after a resume.
    objective.eval()
    images = data.train
    probabilities = torch.zeros(len(images), device=device)
    predictions = torch.zeros(len(images), dtype=torch.long, device=device)
    batch_size = max(config.optim.batch_size // config.optim.accumulate, team.size)
    batch_count = max(len(images) // batch_size, 1)
    for index in tqdm(range(batch_count), "Checking the labels", disable=None if team.is_first else True):
        rows = share(len(images), index * team.size + team.rank, batch_count * team.size)
        pixels = torch.from_numpy(data.crops.take(images.indices[rows])).to(device)
        labels = torch.from_numpy(images.labels[rows]).to(device)
        features = objective.output(to_input(pixels)).feature
        for loss, part in zip(losses, features.chunk(len(losses), dim=1), strict=True):
            probabilities[rows] += loss.wrong_label_probability(part, labels) / len(losses)
        predictions[rows] = objective.loss.predict(features)  # type: ignore[operator]

    scores = team.sum(probabilities).cpu().numpy()
    nearest = team.sum(predictions).cpu().numpy()
    suspects = ((scores >= _LOWEST_PROBABILITY) & (nearest != images.labels)).nonzero()[0]
    findings = []
    for row in sorted(suspects, key=lambda row: -scores[row]):
        name = data.faces.name(images.indices[row])
        findings.append(Finding("wrong_label", name, data.people[nearest[row]], float(scores[row])))
    return findings
