"""Enrolling faces as `vmffl gallery add` does: each only once, and none that contradicts the gallery."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmffl.embeddings.arrays import nearest, unit_rows
from vmffl.embeddings.decisions import Rule, Verification, is_supported, verify
from vmffl.embeddings.embeddings import Embeddings, with_current_kappa
from vmffl.errors import InputError, setting
from vmffl.gallery.gallery import Gallery
from vmffl.gallery.identities import as_identity
from vmffl.gallery.threshold import DEFAULT_FPIR

logger = logging.getLogger(__name__)

_SAME_IMAGE = 0.99999  # The cosine of one image with itself, apart from rounding.
_CONFLICTS_NAMED = 10


def enrol_checked(gallery: Gallery, faces: Embeddings, person: str | None, rule: Rule, force: bool) -> int:
    """Enrol the faces that their identities do not have yet, and return their number.

    Unless `force` is set, a conflict raises an `InputError`. The gallery must then not be saved.
    """
    identities = np.array(faces.owners() if person is None else [as_identity(person)] * len(faces))
    gallery.check_can_join(faces)
    joined = set(identities.tolist()).intersection(gallery.people)
    earlier = _by_identity(gallery.faces(joined)) if joined else {}

    is_new = np.ones(len(faces), bool)
    for identity, own in earlier.items():
        rows = np.flatnonzero(identities == identity)
        closest = nearest(unit_rows(faces.embeddings[rows]), unit_rows(own.embeddings))
        is_new[rows] = closest.scores[:, 0] < _SAME_IMAGE
    if not is_new.any():
        return 0
    faces = faces.take(is_new)
    gallery.add(faces, person)
    if force:
        return len(faces)

    if rule.threshold is None and rule.ratio is None:
        logger.warning(
            "the faces cannot be fully checked for conflicts, because the model has neither a cosine "
            "threshold nor a likelihood ratio. Run `vmffl calibrate` on it"
        )
    conflicts = _conflicts(gallery, replace(faces, people=identities[is_new].tolist()), earlier, rule)
    if conflicts:
        if len(conflicts) > _CONFLICTS_NAMED:
            conflicts[_CONFLICTS_NAMED:] = [f"and {len(conflicts) - _CONFLICTS_NAMED:,} more"]
        raise InputError(
            f"nothing was added: {'; '.join(conflicts)}. Check the images and the identities or, if they are "
            f"right, add {setting('force', True)}"
        )
    return len(faces)


def _conflicts(gallery: Gallery, faces: Embeddings, earlier: dict[str, Embeddings], rule: Rule) -> list[str]:
    """Describe what is wrong with faces that have just joined the `earlier` ones of their identities."""
    # The chance of a false conflict is the usual FPIR for all the faces together.
    threshold = gallery.threshold_for(DEFAULT_FPIR / len(faces), rule) or rule.threshold or _SAME_IMAGE
    results = gallery.search(faces, top=2, threshold=threshold, rule=rule)
    has_low_kappa = rule.is_unsure(faces.kappa, len(faces))
    conflicts = []
    for identity, rows in _rows_by_identity(faces.whose()).items():
        for row in rows:
            face = faces.take([row])
            # A new identity has only its other new faces to be compared with.
            own = earlier.get(identity) or faces.take([other for other in rows if other != row])
            comparison = _compare(face, own, rule) if len(own) else None
            to_beat = comparison.score if comparison is not None and identity in earlier else -1.0

            rival = next((match for match in results[row].matches if match.person != identity), None)
            if (
                rival is not None
                and rival.score >= max(threshold, to_beat)
                and (not has_low_kappa[row] or is_supported(rival.log10_lr, True, len(gallery)))
            ):
                conflicts.append(
                    f"{face.names[0]} would be '{identity}', but it matches '{rival.person}' "
                    f"(cosine {rival.score:.2f})"
                )
            elif comparison is not None and _is_clearly_different(comparison):
                conflicts.append(
                    f"{face.names[0]} does not match the other faces of '{identity}' "
                    f"(cosine {comparison.score:.2f})"
                )
    return conflicts


def _is_clearly_different(comparison: Verification) -> bool:
    """A score just below the threshold may still be evidence for one person."""
    if comparison.decision is None:
        return comparison.log10_lr is not None and is_supported(comparison.log10_lr, is_accepted=False)
    return comparison.decision == "different" and (comparison.log10_lr is None or comparison.log10_lr < 0)


def _compare(face: Embeddings, others: Embeddings, rule: Rule) -> Verification:
    if rule.calibration is not None:
        others = with_current_kappa(others, rule.calibration)
    has_kappa = others.kappa is not None and others.kappa.all()
    if not has_kappa:
        return verify(face, replace(others, kappa=None), replace(rule, ratio=None, pooling="mean"))
    return verify(face, others, rule)


def _by_identity(faces: Embeddings) -> dict[str, Embeddings]:
    return {identity: faces.take(rows) for identity, rows in _rows_by_identity(faces.whose()).items()}


def _rows_by_identity(identities: Sequence[str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, identity in enumerate(identities):
        rows[identity].append(row)
    return rows
