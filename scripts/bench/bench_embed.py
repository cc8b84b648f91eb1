"""Time detection and embedding with YuNet and SFace in vmffl, in its exported graph and in OpenCV.

The script also times `vmffl verify` from a cold start.
"""

import logging
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import onnxruntime
import torch
from timing import compare, options, print_machine

from vmffl import FaceModel
from vmffl.devices import reuse_freed_memory
from vmffl.files.published import published_file
from vmffl.images.folders import list_images
from vmffl.model.interchange.onnx_graph import open_session, read_graph

CPU = torch.device("cpu")


class OpenCV:
    def __init__(self) -> None:
        self.detector = cv2.FaceDetectorYN.create(str(published_file("yunet")), "", (320, 320), 0.6)
        # The graph is folded as vmffl folds it. That is faster, and OpenCV 5 needs it for the int8bq file.
        with TemporaryDirectory() as folder:
            source = published_file("sface")
            folded = Path(folder, "sface.onnx")
            open_session(source, read_graph(source).SerializeToString(), CPU, folded_to=folded)
            self.recogniser = cv2.FaceRecognizerSF.create(str(folded), "")

    def embed(self, path: Path) -> np.ndarray:
        image = cv2.imread(str(path))
        self.detector.setInputSize(image.shape[1::-1])
        faces = self.detector.detect(image)[1]
        off_centre = np.linalg.norm(2 * faces[:, :2] + faces[:, 2:4] - image.shape[1::-1], axis=1)
        feature = self.recogniser.feature(self.recogniser.alignCrop(image, faces[off_centre.argmin()]))[0]
        return feature / np.linalg.norm(feature)


class Graph:
    """The file of `vmffl export --with-detector` in plain onnxruntime, with images decoded as for OpenCV."""

    def __init__(self, model: FaceModel) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = 3
        with TemporaryDirectory() as folder:
            path = Path(folder, "faces.onnx")
            model.export_with_detector(path)
            self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def embed(self, path: Path) -> np.ndarray:
        inputs = {"image": cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), "max_faces": np.array(1)}
        (embeddings,) = self.session.run(["embedding"], inputs)
        return embeddings[0]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of face images, such as LFW's")
    arguments = parser.parse_args()
    print_machine(CPU)
    reuse_freed_memory()
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # Many images have several faces.
    cv2.setNumThreads(torch.get_num_threads())
    names = list_images(arguments.photos)
    count = 4 if arguments.tiny else 192
    step = max(len(names) // count, 1)
    paths = [arguments.photos / name for name in names[::step]]
    model = FaceModel.load("sface", CPU)
    theirs = OpenCV()
    graph = Graph(model)
    for other in theirs, graph:
        agreement = (model.embed(paths[:20]).embeddings * [other.embed(path) for path in paths[:20]]).sum(1)
        assert np.median(agreement) > 0.99
    works = {
        "OpenCV": lambda: [theirs.embed(path) for path in paths],
        "vmffl, in batches": lambda: model.embed(paths),
        "vmffl, one image at a time": lambda: [model.embed(path) for path in paths],
        "the exported graph": lambda: [graph.embed(path) for path in paths],
    }
    times = compare(works, CPU)
    for name, time in times.items():
        print(f"{name}: {len(paths) / time:.1f} images/s, {times['OpenCV'] / time:.2f} × OpenCV's speed")

    def cold(*words: object) -> None:
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)

    verify = "-m", "vmffl", "verify", "--model", "sface", *paths[:2]
    times = compare(
        {"torch": lambda: cold("-c", "import torch"), "verify": lambda: cold(*verify)}, CPU, rounds=3
    )
    print(
        f"verify from a cold start: {times['verify']:.2f} s, "
        f"{times['verify'] / times['torch']:.2f} × the time to import torch"
    )


if __name__ == "__main__":
    main()
