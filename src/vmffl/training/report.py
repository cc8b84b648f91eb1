"""A run's report.html, and the table of results that ends it."""

from vmffl.page import Page
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.run_folder import Record, RunFolder, as_yaml

_TRAINING_CURVES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "resultant_length": "Features' mean resultant length (1: collapsed)",
    "kappa": "κ",
}


def _curve(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    points = {record["step"]: record[key] for record in records if record.get(key) is not None}
    return list(points), list(points.values())


def validation_keys(records: list[Record]) -> list[str]:
    return list(
        dict.fromkeys(
            key for record in records for key, value in record.items() if "/" in key and value is not None
        )
    )


def results_table(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    """A header and rows: each validation figure at the end and, if it was measured, before training."""
    has_start = any(record["step"] == 0 for record in records)
    rows = []
    for key in validation_keys(records):
        steps, values = _curve(records, key)
        shown = [
            f"{value:.3f}" if key.endswith("loss") else f"{value:.2%}" for value in (values[0], values[-1])
        ]
        rows.append([key, *([shown[0] if steps[0] == 0 else ""] if has_start else []), shown[1]])
    return ["", *(["untrained"] if has_start else []), "trained"], rows


def write_report(folder: RunFolder, config: TrainConfig, data: TrainingData, warnings: list[str]) -> None:
    records = folder.records()
    page = Page(f"Training run: {folder.path.name}")
    page.add(
        "p",
        f"{len(data.train):,} images of {len(data.people):,} people from {config.data.origin}, who are "
        f"listed in people.txt. Held out: {len(data.held_out):,} images of theirs and "
        f"{len(data.unseen):,} of other people.",
    )
    for warning in warnings:
        page.note(warning)
    header, rows = results_table(records)
    if rows:
        page.table(header, rows)
    page.add("h2", "Curves")
    for key, title in _TRAINING_CURVES.items():
        steps, values = _curve(records, key)
        if len(set(values)) > 1 or key == "loss":
            with page.plot(title, "step", "") as axes:
                axes.plot(steps, values, label="training" if key == "loss" else None)
                if key == "loss" and len(data.held_out):
                    axes.plot(*_curve(records, "held_out/loss"), "o-", label="held-out images")
    keys = [key for key in validation_keys(records) if key != "held_out/loss"]
    for group in dict.fromkeys(key.partition("/")[0] for key in keys):
        with page.plot(group.replace("$", r"\$"), "step", "") as axes:
            for key in keys:
                if key.startswith(f"{group}/"):
                    axes.plot(*_curve(records, key), "o-", label=key.partition("/")[2])
    page.add("h2", "Config")
    page.add("pre", as_yaml(config))
    page.save(folder.report)
