"""Measure the accuracy and detection rate of `sface`, exported by `vmffl export --with-detector`."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import onnxruntime

from vmffl import FaceModel
from vmffl.align import read_image
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate_model
from vmffl.images.folders import list_images

FindFaces = Callable[[np.ndarray], dict[str, np.ndarray]]

_SAMPLE_SIZE = 200
# A face's size is the height of its box, as a fraction of the height of an upright 3:4 image.
_FACE_SHARES = (1 / 160, 1 / 80, 1 / 40, 1 / 20, 1 / 10, 1 / 4, 1 / 2, 3 / 4, 1, 1.2)
_IMAGE_HEIGHTS = (320, 1000, 4000)


def exported(model: FaceModel) -> FindFaces:
    """Return a function from an RGB image to the graph's outputs for its chosen face."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    with TemporaryDirectory() as folder:
        path = Path(folder, "faces.onnx")
        model.export_with_detector(path)
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def find_faces(image: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, {"image": image, "max_faces": np.array(1)}), strict=True))

    return find_faces


def print_agreement(title: str, cosines: Sequence[float]) -> None:
    """Print how close the graph's embeddings are to vmffl's."""
    lowest_percent, median = np.quantile(cosines, [0.01, 0.5])
    print(
        f"{title}: median cosine {median:.5f}, 1st percentile {lowest_percent:.4f}, {len(cosines):,} images"
    )


def study_lfw(graph: FindFaces, model: FaceModel, lfw: Path, names: Sequence[str]) -> None:
    """Compare the graph with vmffl on every image, and measure both on View 2."""
    by_vmffl = model.embed([lfw / name for name in names])
    # An image without a face gets zeros, which match nothing.
    by_graph = np.array([graph(read_image(lfw / name))["embedding"].sum(axis=0) for name in names])
    print(f"no face in {np.count_nonzero(~by_graph.any(axis=1))} images")
    print_agreement("LFW", (by_graph * by_vmffl.embeddings).sum(axis=1))
    for title, vectors in ("the graph", by_graph), ("vmffl", by_vmffl.embeddings):
        result = evaluate_model(Embeddings(names, vectors), "lfw", root=lfw)
        print(f"View 2 with {title}: {result.figures['accuracy']:.2%}", flush=True)


def study_large_images(graph: FindFaces, model: FaceModel, images: Sequence[np.ndarray]) -> None:
    """Compare the graph with vmffl on the images, enlarged and cut to 4000×3000."""
    cosines = []
    for image in images:
        large = cv2.resize(image, (4000, 4000), interpolation=cv2.INTER_CUBIC)[500:3500]
        cosines.append(graph(large)["embedding"].sum(axis=0) @ model.embed(large).embeddings[0])
    print_agreement("12 megapixels", cosines)


def study_face_sizes(graph: FindFaces, images: Sequence[np.ndarray]) -> None:
    """Print the fraction of faces that are found, by the size of the image and of the face in its centre."""
    boxes = [graph(image)["box"][0] for image in images]
    print("image height", *(f"{share:.3f}" for share in _FACE_SHARES))
    for height in _IMAGE_HEIGHTS:
        rates = []
        for share in _FACE_SHARES:
            found = [
                is_found(graph, image, box, height, share) for image, box in zip(images, boxes, strict=True)
            ]
            rates.append(np.mean(found))
        print(f"{height:12}", *(f"{rate:5.0%}" for rate in rates), flush=True)


def is_found(graph: FindFaces, image: np.ndarray, box: np.ndarray, height: int, share: float) -> bool:
    """Scale the face in `box` into the centre of a grey image, and return whether its box is found there."""
    size = np.array([height * 3 // 4, height])
    scale = share * height / (box[3] - box[1])
    if scale < 1:  # Warping alone would alias.
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        box = scale * box
        scale = 1
    shift = size / 2 - scale * (box[:2] + box[2:]) / 2
    matrix = np.column_stack([scale * np.eye(2), shift])
    placed = cv2.warpAffine(image, matrix, size.tolist(), borderValue=(128, 128, 128))
    wanted = scale * box + np.tile(shift, 2)
    return any(np.abs(found - wanted).max() < share * height / 3 for found in graph(placed)["box"])


def main() -> None:
    """Run the three studies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to pairs.txt")
    lfw = parser.parse_args().lfw
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # Many images have several faces.
    model = FaceModel.load("sface", "cpu")
    graph = exported(model)
    names = list_images(lfw)
    sample = [read_image(lfw / name) for name in np.random.default_rng(0).choice(names, _SAMPLE_SIZE, False)]
    study_face_sizes(graph, sample)
    study_large_images(graph, model, sample)
    study_lfw(graph, model, lfw, names)


if __name__ == "__main__":
    main()
