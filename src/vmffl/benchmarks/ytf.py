"""YouTube Faces (Wolf et al., 2011): pairs of videos. A video is a template of its frames.

A video is named `identity/number`, and a frame `identity/number/file`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Face
from vmffl.align.faces import Box
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.files.cells import flag, plain_number
from vmffl.files.lists import read_rows
from vmffl.images.folders import no_face_folders, walk_images
from vmffl.images.names import image_key

_FOLDERS = (
    "frame_images_DB",
    "aligned_images_DB",
    "YouTubeFaces/frame_images_DB",
    "YouTubeFaces/aligned_images_DB",
)
_BOX_FILES_KEPT = 16  # One file has the boxes of all an identity's videos, so the latest are kept in memory.


class _Row(NamedTuple):
    fold: int
    first: str
    second: str
    same: bool


def read(location: Location) -> Benchmark:
    """Read YouTube Faces (YTF): pairs of videos, in which each video is a template of its frames.

    The frames are in `frame_images_DB/`, whose face boxes are used, or in `aligned_images_DB/`.

    Args:
        location: `subset` is `original` (the default), which reads `splits.txt`, or `corrected`, which reads
            the corrected labels in `splits_corrected.txt`. `frames` limits each video to that many evenly
            spaced frames.

    Returns:
        A benchmark with the folds of the list.

    Raises:
        InputError: A list is missing or malformed, or a video has no frames.
    """
    corrected = location.subset == "corrected"
    path = location.list_file("splits_corrected.txt" if corrected else "splits.txt", "meta_data/splits.txt")
    videos: Numbering[str] = Numbering()
    folds = _read_folds(path, videos, corrected)
    root = location.image_root(next(iter(videos)), *_FOLDERS)
    embedded_frames = None if location.names is None else _frames_by_video(location.names)

    faces = []
    owners = []
    read_boxes = lru_cache(_BOX_FILES_KEPT)(_read_boxes)
    for video, number in videos.items():
        frames = sorted(_frames_of(video, root, embedded_frames), key=_numbers_in)
        if location.frames:
            frames = _evenly_spaced(frames, location.frames)
        boxes = read_boxes(root / f"{_identity(video)}.labeled_faces.txt") if root else {}
        for frame in frames:
            faces.append(Face(frame, box=boxes.get(image_key(frame))))
            owners.append(number)
    labels = "corrected" if corrected else "original"
    return Benchmark(
        "YTF (corrected labels)" if corrected else "YTF",
        faces,
        root,
        owners=np.array(owners),
        folds=folds,
        people=sorted({_identity(video) for video in videos}),
        paper={} if corrected else {"accuracy": 0.9646},
        notes=[f"Scored with the {labels} labels of {path.name}."],
    )


def _read_folds(path: Path, videos: Numbering[str], corrected: bool) -> list[Pairs]:
    if corrected:
        label_index = 1
        expected = "'fold, pair, video, video, same, corrected'"
    else:
        label_index = 0
        expected = "'fold, pair, video, video, same'"

    def parse(cells: list[str]) -> _Row:
        fold, _pair_number, first, second, *labels = cells
        is_same = flag(labels[label_index])
        if is_same is None:
            raise ValueError(labels)
        return _Row(int(plain_number(fold)), first, second, is_same)

    rows = list(read_rows(path, parse, expected))
    pairs = videos.pairs((row.first, row.second, row.same) for row in rows)
    return into_folds(pairs, [row.fold for row in rows], path)


def _identity(video: str) -> str:
    return video.partition("/")[0]


def _frames_by_video(names: Iterable[str]) -> dict[str, list[str]]:
    """Group an embeddings file's names, without any folders above the identity's."""
    frames = defaultdict(list)
    for name in names:
        parts = name.replace("\\", "/").split("/")[-3:]
        video = "/".join(parts[:2])
        frames[video].append("/".join(parts))
    return frames


def _frames_of(video: str, root: Path | None, embedded_frames: dict[str, list[str]] | None) -> list[str]:
    """Return a video's frames from the embeddings file if there is one, or else from disk."""
    if embedded_frames is not None:
        if video not in embedded_frames:
            raise InputError(f"the embeddings file has no frames of the video {video}")
        return embedded_frames[video]
    frames: list[str] = []
    if root is not None:
        for folder in root / video, *no_face_folders(root / video):
            if folder.is_dir():
                frames.extend(walk_images(folder, f"{video}/"))
    if not frames:
        raise InputError(f"{root}: found no frames of the video {video}")
    return frames


def _numbers_in(frame: str) -> list[int]:
    """Return a key that sorts frame 10 after frame 9."""
    return [int(digits) for digits in re.findall(r"\d+", frame)]


def _evenly_spaced(frames: list[str], most: int) -> list[str]:
    """Cut the frames into `most` equal parts, and take the middle frame of each."""
    if len(frames) <= most:
        return frames
    return [frames[(2 * part + 1) * len(frames) // (2 * most)] for part in range(most)]


def _read_boxes(path: Path) -> dict[str, Box]:
    if not path.exists():
        return {}
    return dict(read_rows(path, _parse_box, "'frame, 0, x, y, width, height'"))


def _parse_box(cells: list[str]) -> tuple[str, Box]:
    frame, _, *numbers = cells
    x, y, width, height = map(float, numbers[:4])  # Here x and y are the centre, not a corner.
    return image_key(frame), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
