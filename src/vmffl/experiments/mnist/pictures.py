"""Drawing the features on the sphere, and the auto-encoder's digits."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vmffl.experiments.mnist.digits import CLASSES, SIDE
from vmffl.files import replacing

_LABEL_RADIUS = 1.15  # A digit's label floats just above the unit sphere.
_SINGLE_COLUMNS = 3  # The original, its reconstruction and the class mean. Samples follow them.


def draw_spheres(path: Path, spheres: Mapping[str, np.ndarray], labels: np.ndarray) -> None:
    """Draw one sphere for each title, with its unit features (N, 3) coloured by digit."""
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    azimuth, polar = np.meshgrid(np.linspace(0, 2 * np.pi, 25), np.linspace(0, np.pi, 13))
    globe = np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)
    for index, (title, points) in enumerate(spheres.items(), 1):
        axes = figure.add_subplot(1, len(spheres), index, projection="3d", title=title)
        axes.plot_wireframe(*globe, color="0.85", linewidth=0.5)
        for digit in range(CLASSES):
            digit_points = points[labels == digit]
            axes.scatter(*digit_points.T, s=6, color=f"C{digit}", linewidths=0)
            mean = digit_points.mean(0)
            label_position = _LABEL_RADIUS * mean / np.linalg.norm(mean)
            axes.text(*label_position, digit, size=14, weight="bold", zorder=99)
        axes.set_box_aspect((1, 1, 1), zoom=1.5)
        axes.set_axis_off()
    _save(figure, path)


def draw_digits(path: Path, grid: np.ndarray) -> None:
    """Draw `grid` (digits, columns, 28, 28): an original, its reconstruction, the mean, then samples."""
    figure = Figure(figsize=(7, 6.7), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.block([list(row) for row in grid]), cmap="gray_r", vmin=0, vmax=1)
    middle_of_samples = (_SINGLE_COLUMNS + grid.shape[1]) / 2
    centres = SIDE * np.array([0.5, 1.5, 2.5, middle_of_samples])
    axes.set_xticks(centres, ["test\ndigit", "de-\ncoded", "mean\nμ", "samples of the class's vMF"])
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelleft=False)
    for column in range(1, _SINGLE_COLUMNS + 1):
        axes.axvline(SIDE * column - 0.5, color="0.7", linewidth=0.8)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100, metadata={"Software": None})
