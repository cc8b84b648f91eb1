import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, read_json

from vmffl.benchmarks import Location, pack
from vmffl.errors import InputError
from vmffl.images.reading import encode_png

SAME = [True, False] * 10
IDENTITIES = [identity for pair, same in enumerate(SAME) for identity in (pair, pair if same else pair + 50)]
IMAGES = [encode_png(pattern(identity, n, (112, 112))) for n, identity in enumerate(IDENTITIES)]


def pickled_list(items):
    return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS


def python2(images, same):
    strings = b"".join(pickle.BINSTRING + struct.pack("<i", len(image)) + image for image in images)
    flags = b"".join(pickle.NEWTRUE if flag else pickle.NEWFALSE for flag in same)
    return pickle.PROTO + b"\x02" + pickled_list(strings) + pickled_list(flags) + pickle.TUPLE2 + pickle.STOP


def read(data):
    Path("set.bin").write_bytes(data)
    return pack.read(Location(protocol=Path("set.bin")))


ARRAYS = [np.frombuffer(image, np.uint8)[:, None].copy() for image in IMAGES]
FORMS = {"python 2": python2(IMAGES, SAME)} | {
    f"{kind} {protocol}": pickle.dumps(contents, protocol)
    for protocol in (2, 4, 5)
    for kind, contents in {
        "bytes": (IMAGES, SAME),
        "arrays": (ARRAYS, np.array(SAME)),
        "int64": (ARRAYS, np.array(SAME, ">i8")),
        "signs": (IMAGES, np.where(SAME, 1.0, -1.0)),
        "scalars": (ARRAYS, list(np.array(SAME))),
    }.items()
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pack(form):
    benchmark = read(FORMS[form])
    assert [face.source for face in benchmark.faces] == IMAGES
    assert [fold.same.tolist() for fold in benchmark.folds] == [[True, False]] * 10


def test_it_runs_with_a_grey_model(cli, trained):
    read(FORMS["python 2"])
    cli("eval", "bin", "--protocol", "set.bin", "--model", trained, "--json", "out.json")
    assert read_json("out.json")["crops"] == {"already aligned": 40}
    assert read_json("out.json")["auc"] > 0.8


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(([MakesAFolder()], [True])), "refers to posix.mkdir"),
        (FORMS["bytes 4"][:-500], "truncated"),
        (pickle.dumps((IMAGES[:3], SAME[:2])), "has 3 images for 2 pairs"),
        (pickle.dumps((IMAGES, sorted(SAME))), "fold 1 has no same-person pairs"),
    ],
    ids=["code", "truncated", "odd", "sorted"],
)
def test_bad_packs_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        read(data)
    assert not Path("ran").exists()
