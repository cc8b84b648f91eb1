"""YouTube Faces (Wolf et al., 2011): pairs of videos, each a template of its frames."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.align.description import Box
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.images.folders import NO_FACE_FOLDER, loose, walk_images
from vmffl.lists import fields, flag, read_rows

_FOLDERS = [
    f"{top}{name}" for top in ("", "YouTubeFaces/") for name in ("frame_images_DB", "aligned_images_DB")
]


def read(location: Location) -> Benchmark:
    corrected = location.subset == "corrected"
    path = location.list_file("splits_corrected.txt" if corrected else "splits.txt", "meta_data/splits.txt")

    def parse(line: str) -> tuple[int, tuple[str, str, bool]]:
        fold, _, first, second, *flags = fields(line)
        return int(fold), (first, second, flag(flags[corrected]))

    rows = list(read_rows(path, parse, f"'fold, pair, video, video, same{', corrected' * corrected}'"))
    videos: Numbering[str] = Numbering()
    folds = into_folds(videos.pairs(pair for _, pair in rows), [fold for fold, _ in rows], path)
    root = location.image_root(next(iter(videos)), *_FOLDERS)
    embedded = None if location.names is None else _by_video(location.names)

    faces, owners = [], []
    boxes_of = lru_cache(16)(_read_boxes)
    for video, number in videos.items():
        frames = _on_disk(root, video) if embedded is None else embedded[video]
        if not frames:
            where = "the embeddings file" if embedded is not None else root
            raise InputError(f"{where}: no frames of the video {video}")
        frames.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
        if location.frames and location.frames < len(frames):
            frames = [
                frames[(2 * i + 1) * len(frames) // (2 * location.frames)] for i in range(location.frames)
            ]
        boxes = boxes_of(root / f"{video.partition('/')[0]}.labeled_faces.txt") if root else {}
        faces += [Face(name, box=boxes.get(loose(name))) for name in frames]
        owners += [number] * len(frames)
    return Benchmark(
        "YTF (corrected labels)" if corrected else "YTF",
        faces,
        root,
        owners=np.array(owners),
        folds=folds,
        people=sorted({video.partition("/")[0] for video in videos}),
        paper={} if corrected else {"accuracy": 0.9646},
        notes=[f"Scored with the {'corrected' if corrected else 'original'} labels of {path.name}."],
    )


def _on_disk(root: Path | None, video: str) -> list[str]:
    folders = [root / video, root / NO_FACE_FOLDER / video] if root else []
    return [name for folder in folders if folder.is_dir() for name in walk_images(folder, f"{video}/")]


def _by_video(names: Iterable[str]) -> defaultdict[str, list[str]]:
    frames = defaultdict(list)
    for name in names:
        parts = name.replace("\\", "/").split("/")[-3:]
        frames["/".join(parts[:2])].append("/".join(parts))
    return frames


def _read_boxes(path: Path) -> dict[str, Box]:
    def parse(line: str) -> tuple[str, Box]:
        name, _, *numbers = fields(line)
        x, y, width, height = map(float, numbers[:4])  # the centre, not a corner
        return loose(name), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    return dict(read_rows(path, parse, "'frame, 0, x, y, width, height'")) if path.exists() else {}
