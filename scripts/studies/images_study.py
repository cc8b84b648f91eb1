"""Train the recipe `images` on one folder, and compare it with the raw pixels on another folder's classes."""

import argparse
from pathlib import Path

import numpy as np

from vmffl import FaceModel
from vmffl.align import Aligner, Face
from vmffl.devices import reuse_freed_memory
from vmffl.metrics import retrieval
from vmffl.training import load_config, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a folder with one subfolder per class")
    parser.add_argument("test", type=Path, help="a folder of other classes")
    parser.add_argument("--output", default="runs/images-study")
    arguments = parser.parse_args()
    reuse_freed_memory()
    config = load_config("images", [f"data.root={arguments.train}", f"output={arguments.output}"])
    model = FaceModel.load(train(config, resume=True).model)

    paths = sorted(arguments.test.glob("*/*"))
    crops = Aligner(config.model.crop).crops(Face(path.name, path) for path in paths)
    pixels = np.stack([crop.pixels.ravel() for crop in crops]).astype(np.float32)
    embeddings = {
        "Raw pixels, less the mean image": pixels - pixels.mean(0),
        "The recipe `images`": model.embed(paths).embeddings,
    }
    print("| Embedding | Recall@1 | MAP@R |\n|---|---|---|")
    for name, vectors in embeddings.items():
        result = retrieval(vectors, [path.parent.name for path in paths])
        print(f"| {name} | {result.recall_at[1]:.1%} | {result.map_at_r:.1%} |")


if __name__ == "__main__":
    main()
