"""Compare two photographs with a file from `vmffl export --with-detector`, as `vmffl verify` would.

It needs neither vmffl nor torch:

    pip install onnxruntime numpy pillow
    python verify_onnx.py faces.onnx a.jpg b.jpg
"""

import argparse
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

Face = dict[str, np.ndarray]


def chosen_face(session: onnxruntime.InferenceSession, path: str) -> Face:
    """Return the graph's outputs for the face that the model chooses in a photograph."""
    with Image.open(path) as photograph:
        # A phone often stores its pixels sideways, and says so in the EXIF data.
        image = np.asarray(ImageOps.exif_transpose(photograph).convert("RGB"))
    names = [output.name for output in session.get_outputs()]
    outputs = session.run(names, {"image": image, "max_faces": np.array(1, np.int64)})
    if len(outputs[0]) == 0:
        sys.exit(f"{path}: no face found")
    return {name: rows[0] for name, rows in zip(names, outputs, strict=True)}


def log10_likelihood_ratio(ratio: dict, cosine: float, faces: list[Face]) -> float:
    """Return how much more likely the cosine is for one person than for two, as a power of ten."""
    weights = [1]
    if ratio["kappa_range"] is not None:
        first, second = np.interp([face["kappa"] for face in faces], ratio["kappa_range"], [0, 1])
        weights = [(1 - first) * (1 - second), first * (1 - second) + (1 - first) * second, first * second]
    line = np.dot(weights, ratio["slopes"]) * cosine + np.dot(weights, ratio["intercepts"])
    return float(np.clip(line, *ratio["bounds"]))


def compare(card: dict, faces: list[Face]) -> dict:
    """Return the decision, the cosine and log10 of the likelihood ratio, or None for what the model lacks."""
    cosine = float(faces[0]["embedding"] @ faces[1]["embedding"])
    log10_lr = None
    if card["likelihood_ratio"] is not None:
        log10_lr = log10_likelihood_ratio(card["likelihood_ratio"], cosine, faces)

    decision = None
    if card["threshold"] is not None:
        if card["threshold"]["score"] != "cosine":
            sys.exit(f"the model's threshold is for the score '{card['threshold']['score']}', not the cosine")
        is_same = cosine >= card["threshold"]["value"]
        decision = "same" if is_same else "different"
        limit = card["unsure_below"]
        has_low_kappa = limit is not None and any(face.get("kappa", np.inf) < limit for face in faces)
        has_strong_evidence = log10_lr is not None and (log10_lr >= 1 if is_same else log10_lr <= -1)
        if has_low_kappa and not has_strong_evidence:
            decision = "unsure"
    return {"decision": decision, "score": cosine, "log10_lr": log10_lr}


def main() -> None:
    """Print the answer as JSON."""
    parser = argparse.ArgumentParser(description="Compare the faces in two photographs.")
    parser.add_argument("model", help="a file from `vmffl export --with-detector`")
    parser.add_argument("photographs", nargs=2)
    arguments = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Otherwise onnxruntime warns that `max_faces` has a default value.
    session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    if "vmffl_detector" not in metadata:
        sys.exit(f"{arguments.model} has no detector: make it with `vmffl export --with-detector`")
    card = json.loads(metadata["vmffl"])["contents"]
    print(json.dumps(compare(card, [chosen_face(session, path) for path in arguments.photographs])))


if __name__ == "__main__":
    main()
