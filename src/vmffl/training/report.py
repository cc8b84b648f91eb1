"""A run's report.html, and the table of results that is printed when the run ends."""

from vmffl.files.html import Page
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.run_folder import Record, RunFolder, as_yaml, values_by_step
from vmffl.training.validation import HELD_OUT_LOSS, is_fraction

# These are plotted only if they change during the run.
_TRAINING_CURVES = {
    "lr": "Learning rate",
    "resultant_length": "Mean resultant length of the features (1 = collapsed)",
    "kappa": "κ",
}


def validation_keys(records: list[Record]) -> list[str]:
    """Return the keys of the measured validation metrics, such as `lfw/accuracy`, in order of appearance."""
    keys = []
    for record in records:
        for key, value in record.items():
            if "/" in key and value is not None:
                keys.append(key)
    return list(dict.fromkeys(keys))


def results_table(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows: each validation metric at the end and, if measured, before training."""
    has_untrained = any(record["step"] == 0 for record in records)
    header = ["", "untrained", "trained"] if has_untrained else ["", "trained"]
    rows = []
    for key in validation_keys(records):
        steps, values = _curve(records, key)
        row = [key]
        if has_untrained:
            row.append(_format_metric(key, values[0]) if steps[0] == 0 else "")
        row.append(_format_metric(key, values[-1]))
        rows.append(row)
    return header, rows


def write_report(folder: RunFolder, config: TrainConfig, data: TrainingData, warnings: list[str]) -> None:
    """Write the run's report.html: its data, warnings, results, curves and config."""
    records = folder.records()
    page = Page(f"Training run: {folder.path.name}")
    page.add("p", _description(config, data))
    for warning in warnings:
        page.note(warning)
    header, rows = results_table(records)
    if rows:
        page.table(header, rows)
    page.add("h2", "Curves")
    _plot_loss(page, records, has_held_out=len(data.held_out) > 0)
    _plot_training_curves(page, records)
    _plot_validation_curves(page, records)
    page.add("h2", "Config")
    page.add("pre", as_yaml(config))
    page.save(folder.report)


def _description(config: TrainConfig, data: TrainingData) -> str:
    text = f"The training set has {data.summary} from {config.data.origin}."
    if data.uses_labels:
        text += (
            f" These identities are listed in people.txt. The run held out {len(data.held_out):,} images of "
            f"the same identities and {len(data.unseen):,} images of other identities."
        )
    else:
        text += f" The run held out {len(data.held_out):,} images."
    if config.teacher.model is not None:
        text += (
            f" The teacher is {config.teacher.model}. The agreement is the mean cosine similarity between "
            "the embeddings of the model and those of the teacher."
        )
    return text


def _curve(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    """Return the steps at which a key was logged, and its last value at each."""
    points = values_by_step(records, key)
    return list(points), list(points.values())


def _format_metric(key: str, value: float) -> str:
    return f"{value:.2%}" if is_fraction(key) else f"{value:.3f}"


def _plot_loss(page: Page, records: list[Record], has_held_out: bool) -> None:
    with page.plot("Loss", "step", "") as axes:
        axes.plot(*_curve(records, "loss"), label="training")
        if has_held_out:
            axes.plot(*_curve(records, HELD_OUT_LOSS.key), "o-", label="held-out images")


def _plot_training_curves(page: Page, records: list[Record]) -> None:
    for key, title in _TRAINING_CURVES.items():
        steps, values = _curve(records, key)
        has_changed = len(set(values)) > 1
        if has_changed:
            with page.plot(title, "step", "") as axes:
                axes.plot(steps, values)


def _plot_validation_curves(page: Page, records: list[Record]) -> None:
    """Add one plot for each benchmark, with a curve for each of its metrics."""
    metrics_by_benchmark: dict[str, list[str]] = {}
    for key in validation_keys(records):
        if key != HELD_OUT_LOSS.key:
            benchmark, _, metric = key.partition("/")
            metrics_by_benchmark.setdefault(benchmark, []).append(metric)
    for benchmark, metrics in metrics_by_benchmark.items():
        title = benchmark.replace("$", r"\$")  # Matplotlib reads text between dollar signs as mathematics.
        with page.plot(title, "step", "") as axes:
            for metric in metrics:
                axes.plot(*_curve(records, f"{benchmark}/{metric}"), "o-", label=metric)
