"""Choosing the identities and the images that a run validates on instead of training on."""

from collections.abc import Sequence

import numpy as np

from vmffl.images.people import draw_for, person_key

# A small fraction of a small set may select no identity, so sets of _SMALLEST_SET or more hold out this many.
_FEWEST_HELD_OUT = 3
_SMALLEST_SET = 4 * _FEWEST_HELD_OUT


def held_out_identities(
    people: list[str], is_eligible: np.ndarray, share: float, seen: Sequence[str] | None
) -> np.ndarray:
    """Return a flag for each identity: whether it is held out.

    `is_eligible` flags the identities that have enough images. If `seen` names the identities that a frozen
    model was trained on, the others are held out, provided that each side has at least two. Otherwise about
    `share` of the identities are selected by a hash of their names.
    """
    if seen is not None:
        seen_keys = {person_key(name) for name in seen}
        is_new = np.array([person_key(name) not in seen_keys for name in people])
        new_count = np.count_nonzero(is_new & is_eligible)
        seen_count = np.count_nonzero(~is_new & is_eligible)
        if new_count >= 2 and seen_count >= 2:
            return is_new
    if share == 0:
        return np.zeros(len(people), bool)
    draws = np.array([draw_for(name) for name in people])
    if np.count_nonzero(is_eligible) >= _SMALLEST_SET:
        least_share = np.sort(draws[is_eligible])[_FEWEST_HELD_OUT]
        share = max(share, least_share)
    return draws < share


def held_out_images(labels: np.ndarray, share: float) -> np.ndarray:
    """Return a flag for each image, set for a fixed random `share`. Every identity keeps at least one."""
    is_held_out = np.zeros(len(labels), bool)
    if share == 0:
        return is_held_out
    shuffled = np.random.default_rng(0).permutation(len(labels))
    _, first_of_each_identity = np.unique(labels[shuffled], return_index=True)
    spare = np.delete(shuffled, first_of_each_identity)
    count = round(share * len(labels))
    is_held_out[spare[:count]] = True
    return is_held_out
