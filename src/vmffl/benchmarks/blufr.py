"""BLUFR (Liao et al., 2014): all-pairs verification and open-set identification, in ten trials on LFW."""

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import AllPairs, Benchmark, Search
from vmffl.benchmarks.lfw import FOLDERS, PEOPLE_LISTS
from vmffl.benchmarks.location import Location, matlab_variables


def read(location: Location) -> Benchmark:
    """Read BLUFR: ten trials of all-pairs verification and open-set identification on LFW's images.

    The trials are in `blufr_lfw_config.mat`. The main results are the mean over the trials minus one standard
    deviation.

    Args:
        location: `root` is the folder of LFW's images. `protocol` is the MATLAB file or its folder.

    Returns:
        A benchmark with one set of all pairs and one 1:N search for each trial.

    Raises:
        InputError: The MATLAB file is missing or damaged.
    """
    path = location.list_file("blufr_lfw_config.mat", "BLUFR/config/lfw/blufr_lfw_config.mat")
    with matlab_variables(path, "BLUFR's config file") as config:
        files = [str(cell[0]) for cell in config["imageList"].ravel()]
        subjects = config["labels"].ravel().astype(int)
        tests = _indices_by_trial(config["testIndex"])
        galleries = _indices_by_trial(config["galIndex"])
        probes = _indices_by_trial(config["probIndex"])
    identities = [file.rpartition("_")[0] for file in files]
    faces = [Face(f"{identity}/{file}") for identity, file in zip(identities, files, strict=True)]
    return Benchmark(
        "BLUFR",
        faces,
        location.image_root(faces[0].name, *FOLDERS),
        subjects=subjects,
        trials=[AllPairs(test) for test in tests],
        searches=[Search(*sides) for sides in zip(galleries, probes, strict=True)],
        operating_far=0.001,
        less_deviation=True,
        people=sorted({identities[index] for index in np.concatenate(tests)}),
        known_by=("vr", "dir"),
        paper={"vr": 0.9910},
        overlaps=PEOPLE_LISTS,
    )


def _indices_by_trial(cell_array: np.ndarray) -> list[np.ndarray]:
    """Convert MATLAB's indices, which count from 1."""
    return [cell.ravel().astype(int) - 1 for cell in cell_array.ravel()]
