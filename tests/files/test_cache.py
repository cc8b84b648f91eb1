import gc
import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from helpers import pattern, read_json, save, tiny_run, write, write_people

from vmffl import FaceModel, InputError
from vmffl.align import aligner
from vmffl.backbones import Res27
from vmffl.evaluation import evaluate_model
from vmffl.files.cache import RecordCache, keys_of
from vmffl.model.embedder import Embedder


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")


class Numbers:
    """Record n is 1,000 bytes of n."""

    def __init__(self, numbers, before_each=lambda: None):
        self.numbers = list(numbers)
        self.made = []
        self.before_each = before_each
        self.cache = RecordCache("crops", "test", keys_of(map(str, self.numbers)), 1000, self.produce)
        self.cache.fill("")

    def produce(self, positions):
        self.before_each()
        self.made += [self.numbers[position] for position in positions]
        return [(1, bytes([self.numbers[position] % 256]) * 1000) for position in positions]

    def check(self):
        found = self.cache.take(np.arange(len(self.numbers)))
        np.testing.assert_array_equal(found, np.array(self.numbers, int)[:, None].repeat(1000, 1) % 256)
        return sorted(set(self.made))


def test_only_what_is_new_is_made():
    assert Numbers([3, 1, 3, 2]).check() == [1, 2, 3]
    assert Numbers([9, 2, 1]).check() == [9]


@pytest.mark.parametrize("suffix", ["records", "keys"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: bytes(len(b)), lambda b: b[:-5], lambda b: b[:16] + b"\x07" + b[17:], None],
    ids=["zeros", "cut", "a byte", "gone"],
)
def test_damage_is_noticed_and_mended_for_good(suffix, damage):
    Numbers(range(1, 20))
    path = next(Path("cache/crops").glob(f"*.{suffix}"))
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    again = Numbers(range(1, 20))
    assert set(again.cache.tags) == {1}
    assert again.check()
    assert Numbers(range(1, 20)).check() == []


def test_jobs_share_the_filling():
    together = Barrier(2, timeout=20)  # passed only while both are making a block
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: Numbers(range(256), together.wait), range(2))
    assert sorted([first.check(), second.check()]) == [list(range(128)), list(range(128, 256))]


def test_the_limit_evicts_the_least_recently_used_and_never_what_is_in_use(monkeypatch):
    for start in 0, 100, 200:
        Numbers(range(start, start + 10))
    running = Numbers(range(10))
    mine = write("cache/crops/notes.txt", ["not the cache's"])
    gc.collect()
    # Date the segments in the order in which they were written, so that the one in use is the oldest.
    for path in Path("cache/crops").glob("*-*"):
        written = int(path.name.split("-")[1], 16) / 1e9
        os.utime(path, (0, written - 100))
    os.utime(mine, (0, 0))
    monkeypatch.setenv("VMFFL_CACHE_LIMIT", "35kB")
    Numbers(range(300, 310))
    monkeypatch.delenv("VMFFL_CACHE_LIMIT")
    assert running.check() == []
    assert mine.exists()
    assert Numbers(range(100, 110)).check() == list(range(100, 110))
    assert Numbers(range(200, 210)).check() == []
    assert Numbers(range(300, 310)).check() == []
    monkeypatch.setenv("VMFFL_CACHE_LIMIT", "lots")
    with pytest.raises(InputError, match="VMFFL_CACHE_LIMIT=lots: expected a size"):
        Numbers([1])


def test_one_more_photograph_costs_one_crop_and_one_embedding(cli, trained, monkeypatch):
    root = write_people("set", people=3, each=3)
    arguments = ["eval", "folder", "--root", root, "--aligned", "--model", trained, "--json", "out.json"]
    cli(*arguments)
    save("set/p0/new.png", pattern(0, 9))
    read = []
    embedded = []
    reading = aligner._read
    embedding = Embedder.embed

    def recording_read(face):
        read.append(face.source.name)
        return reading(face)

    def recording_embed(model, pixels):
        embedded.append(len(pixels))
        return embedding(model, pixels)

    monkeypatch.setattr(aligner, "_read", recording_read)
    monkeypatch.setattr(Embedder, "embed", recording_embed)
    cli(*arguments)
    cli(*tiny_run("set", f"data.exclude={write('out.txt', ['p1'])}", "optim.max_steps=1"))
    assert read == ["new.png"]
    assert embedded == [1]
    assert read_json("out.json")["faces"] == 10


def test_a_read_error_is_not_kept_and_a_run_resumes_without_that_picture(cli, crops, monkeypatch):
    def failing(path):
        if path.match("p1/2.png"):
            raise aligner.UnusableImage("Input/output error")
        return reading(path)

    reading = aligner.read_image
    with monkeypatch.context() as patch:
        patch.setattr(aligner, "read_image", failing)
        assert "p1/2.png" in cli(*tiny_run(crops, "optim.max_steps=1")).err
    assert "Training on 41 images of 7 identities: steps 1 to" in cli(*tiny_run(crops), "--resume").err
    assert "Training on 42 images" in cli(*tiny_run(crops), "--overwrite").err


def test_a_read_error_during_a_repair_names_the_file_and_is_not_kept(monkeypatch):
    def failing(path):
        if path.match("p1/2.png"):
            raise aligner.UnusableImage("Input/output error")
        return reading(path)

    def threshold():
        return evaluate_model("m.safetensors", "folder", root="set", aligned=True).figures["threshold"]

    reading = aligner.read_image
    options = {"dim": 8, "width": 2, "downsample": 4}
    preprocessing = {"template": "112x96", "color": "grey"}
    FaceModel.from_module(Res27(**options), preprocessing, {"name": "res27", **options}).save("m.safetensors")
    write_people("set", people=2, each=3)
    wanted = threshold()
    for path in Path("cache").glob("*/*.records"):
        path.write_bytes(bytes(path.stat().st_size))
    with monkeypatch.context() as patch:
        patch.setattr(aligner, "read_image", failing)
        with pytest.raises(InputError, match=r"p1.2\.png: Input/output error"):
            threshold()
    assert threshold() == pytest.approx(wanted)


def test_crops_reach_a_spawned_process_without_their_pixels(crops):
    from vmffl.align import CropSettings
    from vmffl.data.crops import CachedCrops
    from vmffl.data.sources import open_source

    cached = CachedCrops(open_source(crops, aligned=True), CropSettings())
    sent = pickle.dumps(cached)
    assert len(sent) < 112 * 96
    np.testing.assert_array_equal(pickle.loads(sent).take(np.array([7])), pattern(1, 1)[None, ..., :1])


def test_filling_never_looks_at_a_finished_segment_again(monkeypatch):
    monkeypatch.setattr("vmffl.files.cache._SEGMENT_BYTES", 1000)  # Each block then fills a segment.
    looks = []

    def counted(function):
        return lambda path, *others, **options: looks.append(str(path)) or function(path, *others, **options)

    for name in "stat", "scandir", "listdir":
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    Numbers(range(128 * 30))
    assert max(Counter(path for path in looks if "crops" in path).values()) < 10


def test_a_job_finds_what_another_has_made_meanwhile_even_if_that_one_has_ended():
    others = []

    def fill_alongside():
        if len(others) < 2:
            start = 128 * (len(others) * 2 + 1)
            others.append(Numbers(range(start, start + 128)))
        if len(others) == 2:  # This lease ends before its segment is announced, and the first one after.
            others[:] = [None, None]
            gc.collect()

    assert Numbers(range(512), fill_alongside).check() == [*range(128), *range(256, 384)]
