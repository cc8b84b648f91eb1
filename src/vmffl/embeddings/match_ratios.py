"""The likelihood ratios of a gallery's matches."""

import logging
from dataclasses import replace

import numpy as np

from vmffl.embeddings.arrays import blocks
from vmffl.embeddings.enrolled import EnrolledFaces
from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.scoring import Rule
from vmffl.embeddings.templates import log10_lr_of_pairs, pool

logger = logging.getLogger(__name__)
_PROBES_AT_A_TIME = 1024


def log10_lr_of_matches(
    probes: Embeddings, labels: np.ndarray, enrolled: EnrolledFaces, rule: Rule
) -> np.ndarray | None:
    """Return each probe's ratio with the identities in its row of `labels`, or None if there is no ratio.

    Only those identities are pooled, so the time hardly depends on the size of the gallery.
    """
    if rule.ratio is None:
        return None
    results = np.empty(labels.shape)
    for block in blocks(len(probes), _PROBES_AT_A_TIME):
        of_block = _of_block(probes.take(np.arange(block.start, block.stop)), labels[block], enrolled, rule)
        if of_block is None:
            return None
        results[block] = of_block
    return results


def _of_block(
    probes: Embeddings, labels: np.ndarray, enrolled: EnrolledFaces, rule: Rule
) -> np.ndarray | None:
    assert rule.ratio is not None
    matched = np.unique(labels)
    rows = enrolled.rows_of(matched)
    faces = enrolled.take(rows)
    if rule.with_current_kappa is not None:
        faces = rule.with_current_kappa(faces)
    if not rule.ratio.uses_kappa:
        probes = replace(probes, kappa=None)
        faces = replace(faces, kappa=None)
    elif probes.kappa is None or faces.kappa is None:
        lacking = "probes" if probes.kappa is None else "gallery's faces"
        logger.warning(f"there are no likelihood ratios, because the {lacking} have no κ. Embed them again")
        return None

    # The probes are the first templates, and the matched identities follow.
    probe_templates = np.arange(len(probes))
    owners = np.concatenate([probe_templates, len(probes) + np.searchsorted(matched, enrolled.labels[rows])])
    templates = pool(Embeddings.join([probes, faces]), owners)
    left = np.repeat(probe_templates, labels.shape[1])
    right = len(probes) + np.searchsorted(matched, labels.ravel())
    return log10_lr_of_pairs(rule.ratio, templates, left, right).reshape(labels.shape)
