"""Measure how many of LFW's same-identity pairs still match with `sface` when one head is tilted."""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from PIL import Image

from vmffl import FaceModel, InputError

TILTS = (0, 15, 30, 38, 45)


def same_identity_pairs(images: Path, pairs_file: Path) -> list[list[Path]]:
    rows = [line.split() for line in pairs_file.read_text().splitlines()]
    return [
        [images / row[0] / f"{row[0]}_{int(number):04d}.jpg" for number in row[1:]]
        for row in rows
        if len(row) == 3
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of LFW's images, with the lists beside it")
    parser.add_argument("--pairs", default="pairsDevTest.txt")
    parser.add_argument("--every", type=int, default=1, help="use only every n-th pair")
    arguments = parser.parse_args()
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # Many images have several faces.
    model = FaceModel.load("sface", "cpu")
    with TemporaryDirectory() as folder:
        model.export_with_detector(Path(folder, "faces.onnx"))
        graph = onnxruntime.InferenceSession(Path(folder, "faces.onnx"))

    def by_vmffl(image: Image.Image) -> np.ndarray:
        try:
            return model.embed(image).embeddings
        except InputError:
            return np.zeros((0, 128))

    def by_graph(image: Image.Image) -> np.ndarray:
        return graph.run(["embedding"], {"image": np.asarray(image), "max_faces": np.array(1)})[0]

    pairs = same_identity_pairs(arguments.images, arguments.images.parent / arguments.pairs)
    pairs = pairs[:: arguments.every]
    for name, embed in ("vmffl", by_vmffl), ("the graph", by_graph):
        matches = np.zeros((len(pairs), len(TILTS)), bool)
        for row, (first, second) in enumerate(pairs):
            reference = embed(Image.open(second))
            for column, tilt in enumerate(TILTS):
                tilted = Image.open(first).rotate(tilt if row % 2 else -tilt, Image.Resampling.BICUBIC)
                matches[row, column] = (embed(tilted) @ reference.T >= model.rule().threshold).any()
        upright = matches[matches[:, 0]]
        by_tilt = zip(TILTS, upright.mean(0), strict=True)
        shares = ", ".join(f"{tilt}°: {share:.1%}" for tilt, share in by_tilt)
        print(f"{name}, of the {len(upright)} pairs that match upright: {shares}")


if __name__ == "__main__":
    main()
