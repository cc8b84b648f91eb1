"""TinyFace (Cheng et al., 2018): closed-set identification of low-resolution faces among many distractors."""

from pathlib import Path

import numpy as np

from vmffl.align import Face, Status
from vmffl.benchmarks.description import Benchmark, Search
from vmffl.benchmarks.location import Location, matlab_variables
from vmffl.errors import InputError, setting
from vmffl.images.folders import list_images, no_face_images
from vmffl.images.names import path_parts

_LIST_FOLDERS = ("", "Testing_Set/", "Face_Identification_Evaluation/")
_DISTRACTORS = "Gallery_Distractor"
_DISTRACTOR_COUNT = 153_428


def read(location: Location) -> Benchmark:
    """Read TinyFace: closed-set 1:N identification of low-resolution faces, with 153,428 distractors.

    The lists are `gallery_match_img_ID_pairs.mat` and `probe_img_ID_pairs.mat`. The images are in `Probe/`,
    `Gallery_Match/` and `Gallery_Distractor/`, inside `Testing_Set/`. Gallery images are not pooled by
    identity. Each image is resized to the model's input size without face detection, unless `aligned` is set.

    Args:
        location: `root` is the folder of the images or of the whole download. For a separately aligned copy
            of the images, give the folder of the original lists as `protocol`. If `protocol` is a file, it
            takes the place of the list whose variables it has.

    Returns:
        A benchmark with one search, whose accuracy is reported at ranks 1, 5 and 20.

    Raises:
        InputError: A list is missing or damaged, or the distractors are missing.
    """
    gallery_list = _find_list(location, "gallery_match_img_ID_pairs.mat", "gallery")
    probe_list = _find_list(location, "probe_img_ID_pairs.mat", "probe")
    location.check_used([probe_list, gallery_list])
    mates, mate_identities = _read_list(gallery_list, "gallery", "Gallery_Match")
    probes, probe_identities = _read_list(probe_list, "probe", "Probe")
    root = location.image_root(probes[0], "Testing_Set")
    distractors = _distractors(location, root)
    nobody = max(mate_identities.max(), probe_identities.max()) + 1

    notes = [
        "TinyFace's results depend on how its images are cropped. The published results of AdaFace and "
        f"CVLface use a separately aligned copy. To evaluate such a copy, give {setting('aligned', True)}. "
        "Without that flag, each image is resized, and no face detector is used."
    ]
    if len(distractors) != _DISTRACTOR_COUNT:
        notes.append(
            f"This is not the standard result: there are {len(distractors):,} distractors, and TinyFace has "
            f"{_DISTRACTOR_COUNT:,}."
        )
    gallery_size = len(mates) + len(distractors)
    return Benchmark(
        "TinyFace",
        # The images are tight crops about 20 pixels high, in which a detector seldom finds a face.
        [Face(name, aligned_as=Status.RESIZED) for name in [*mates, *distractors, *probes]],
        root,
        subjects=np.concatenate([mate_identities, np.full(len(distractors), nobody), probe_identities]),
        searches=[Search(np.arange(gallery_size), gallery_size + np.arange(len(probes)))],
        ranks=(1, 5, 20),
        known_by=("rank1", "rank5", "rank20", "crops: resized", "crops: already aligned"),
        notes=notes,
    )


def _find_list(location: Location, file_name: str, side: str) -> Path:
    if location.protocol is not None and location.protocol.is_file():
        with matlab_variables(location.protocol, "TinyFace's list") as variables:
            if f"{side}_set" in variables:
                return location.protocol
    return location.need(*(list_folder + file_name for list_folder in _LIST_FOLDERS))


def _read_list(path: Path, side: str, folder: str) -> tuple[list[str], np.ndarray]:
    """Return one side's images and their identities. The number in an image's name is not its identity."""
    with matlab_variables(path, "TinyFace's list") as variables:
        names = [f"{folder}/{cell[0]}" for cell in variables[f"{side}_set"].ravel()]
        identities = variables[f"{side}_ids"].ravel().astype(int)
    if not names or len(names) != len(identities):
        raise InputError(
            f"{path}: has {len(names):,} images and {len(identities):,} identity labels. "
            "Expected at least one image, and one label per image."
        )
    return names, identities


def _distractors(location: Location, root: Path | None) -> list[str]:
    """Return the distractors, which have no list: they are whatever their folder holds."""
    if location.names is None:
        assert root is not None
        spellings = [folder for folder in root.iterdir() if folder.name.lower() == _DISTRACTORS.lower()]
        folder = min(spellings, default=root / _DISTRACTORS)
        return [f"{_DISTRACTORS}/{name}" for name in (*list_images(folder), *no_face_images(folder))]
    names = set()
    for parts in map(path_parts, location.names):
        folders = [part.lower() for part in parts[:-1]]
        if _DISTRACTORS.lower() in folders:
            names.add("/".join(parts[folders.index(_DISTRACTORS.lower()) :]))
    if not names:
        raise InputError(
            f"TinyFace needs distractors, but no embedding has a name like {_DISTRACTORS}/FILE.jpg. "
            f"The first name in the embeddings file is {location.names[0]}."
        )
    return sorted(names)
