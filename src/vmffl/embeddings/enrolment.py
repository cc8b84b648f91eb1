"""Warnings for faces that would be enrolled as one identity although they may be several people."""

import logging
from collections.abc import Container, Sequence
from pathlib import PurePosixPath

from vmffl.embeddings.file import Embeddings

logger = logging.getLogger(__name__)


def warn_of_group_images(faces: Embeddings, identities: Sequence[str]) -> None:
    """Log a warning if different faces of one image have the same identity."""
    if faces.boxes is None:
        return
    first_boxes: dict[tuple[str, str], list[float]] = {}
    for name, identity, box in zip(faces.names, identities, faces.boxes.tolist(), strict=True):
        if first_boxes.setdefault((name, identity), box) != box:
            logger.warning(
                f"several faces of one image are enrolled as one identity, such as those of {name} as "
                f"'{identity}'. Embed the gallery without `--face all`, or give each face its own identity"
            )
            return


def warn_of_one_folder(faces: Embeddings, identities: Sequence[str], is_whole_gallery: bool) -> None:
    """Log a warning if several images have one identity that may only be the name of their folder.

    A list of one folder's files can show one person, or one person in each file.
    """
    if len(set(identities)) > 1 or len(set(faces.names)) == 1:
        return
    identity = identities[0]
    if is_whole_gallery or all(PurePosixPath(name).parent.name == identity for name in faces.names):
        logger.warning(
            f"all {len(faces):,} faces are enrolled as one identity, '{identity}'. If each image shows "
            "a different person, embed their folder instead of a list of its files. If they all show the "
            "same person, give that person's name to `Gallery.add`"
        )


def warn_of_reused_names(faces: Embeddings, identities: Sequence[str], enrolled: Container[str]) -> None:
    """Log a warning if a face without an identity joins an enrolled one only because of its image's name.

    Images in memory are numbered from 0 in every call, and cameras reuse their file names too.
    """
    for name, own_identity, identity in zip(faces.names, faces.whose(), identities, strict=True):
        if identity in enrolled and identity != own_identity:
            logger.warning(
                f"{name} is added to the identity '{identity}', only because their names are the same. "
                "Give the name of its identity to `Gallery.add`"
            )
            return
