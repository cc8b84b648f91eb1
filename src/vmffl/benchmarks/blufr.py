"""BLUFR (Liao et al., 2014): all pairs and open-set search in ten trials on LFW."""

import zlib

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from vmffl.align import Face
from vmffl.benchmarks.description import AllPairs, Benchmark, Search
from vmffl.benchmarks.lfw import FOLDERS
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError


def read(location: Location) -> Benchmark:
    path = location.list_file("blufr_lfw_config.mat", "BLUFR/config/lfw/blufr_lfw_config.mat")
    try:
        config = loadmat(path)
        files = [str(cell[0]) for cell in config["imageList"].ravel()]
        subjects = config["labels"].ravel().astype(int)
        tests, galleries, probes = (
            [cell.ravel().astype(int) - 1 for cell in config[key].ravel()]
            for key in ("testIndex", "galIndex", "probIndex")
        )
    except (ValueError, LookupError, TypeError, OSError, MatReadError, zlib.error) as error:
        raise InputError(f"{path}: truncated, or not BLUFR's config file ({error!r})") from None
    people = [file.rpartition("_")[0] for file in files]
    faces = [Face(f"{person}/{file}") for person, file in zip(people, files, strict=True)]
    return Benchmark(
        "BLUFR",
        faces,
        location.image_root(faces[0].name, *FOLDERS),
        subjects=subjects,
        trials=[AllPairs(test) for test in tests],
        searches=[Search(*sides) for sides in zip(galleries, probes, strict=True)],
        operating_far=0.001,
        less_deviation=True,
        people=sorted({people[index] for index in np.concatenate(tests)}),
        known_by=("vr", "dir"),
        paper={"vr": 0.9910},
    )
