"""TinyFace (Cheng et al., 2018): closed-set identification of low-resolution faces among many distractors."""

from pathlib import Path

import numpy as np

from vmffl.align import Face, Status
from vmffl.benchmarks.comparisons import Search
from vmffl.benchmarks.description import Benchmark
from vmffl.benchmarks.location import Location
from vmffl.benchmarks.matlab import matlab_variables
from vmffl.errors import InputError
from vmffl.images.folders import list_images
from vmffl.images.names import path_parts

_LIST_FOLDERS = ("", "Testing_Set/", "Face_Identification_Evaluation/")
_DISTRACTORS = "Gallery_Distractor"
_DISTRACTOR_COUNT = 153_428
_CROPS_MATTER = (
    "TinyFace's results depend on how its images are cropped. AdaFace's and CVLface's use a separately "
    "aligned copy, which --aligned takes. Otherwise a model gets each image resized, with no detector."
)


def read(location: Location) -> Benchmark:
    """Read the probes and the gallery. Every gallery image is a candidate by itself, with no pooling."""
    mates, mate_identities = _read_list(
        location, "gallery_match_img_ID_pairs.mat", "gallery", "Gallery_Match"
    )
    probes, probe_identities = _read_list(location, "probe_img_ID_pairs.mat", "probe", "Probe")
    root = location.image_root(probes[0], "Testing_Set")
    distractors = _distractors(location, root)
    nobody = max(mate_identities.max(), probe_identities.max()) + 1

    notes = [_CROPS_MATTER]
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


def _read_list(location: Location, file_name: str, side: str, folder: str) -> tuple[list[str], np.ndarray]:
    """Return one side's images and their identities. The number in an image's name is not its identity."""
    path = location.need(*(list_folder + file_name for list_folder in _LIST_FOLDERS))
    with matlab_variables(path, "TinyFace's list") as variables:
        names = [f"{folder}/{cell[0]}" for cell in variables[f"{side}_set"].ravel()]
        identities = variables[f"{side}_ids"].ravel().astype(int)
    if not names or len(names) != len(identities):
        raise InputError(f"{path}: has {len(names):,} images and {len(identities):,} identities")
    return names, identities


def _distractors(location: Location, root: Path | None) -> list[str]:
    """Return the distractors, which have no list: they are whatever their folder holds."""
    if location.names is None:
        assert root is not None
        return [f"{_DISTRACTORS}/{name}" for name in list_images(root / _DISTRACTORS)]
    names = set()
    for parts in map(path_parts, location.names):
        if len(parts) > 1 and parts[-2].lower() == _DISTRACTORS.lower():
            names.add("/".join(parts[-2:]))
    if not names:
        raise InputError(
            f"TinyFace needs distractors, but no embedding is named like {_DISTRACTORS}/FILE.jpg; "
            f"the names look like {location.names[0]}"
        )
    return sorted(names)
