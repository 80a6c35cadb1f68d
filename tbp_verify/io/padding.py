"""Detect the padding before or after the sequences of a batch."""

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array

Mask = NDArray[np.bool_]


def detect_end_padding(data: Array) -> Mask:
    """Return the (T, B) mask of the steps in (T, B, D) `data` that look like end padding.

    Padding is one row, repeated up to the end of a sequence for much longer than anywhere else.
    """
    run_lengths = _mask_trailing_run((data == data[-1]).all(axis=-1)).sum(axis=0)
    most_repeated = data[-1, np.argmax(run_lengths % len(data))]
    # One trailing row of zeros is padding. Any other row can end a sequence by chance, even twice.
    for row, allowed_run in ((np.zeros(1), 0), (most_repeated, 1)):
        matches = (data == row).all(axis=-1)
        matches &= ~matches.all(axis=0)
        trailing = _mask_trailing_run(matches)
        threshold = 2 * _measure_longest_run(matches & ~trailing) + allowed_run
        if _measure_longest_run(trailing) > threshold and trailing.sum() > 2 * allowed_run:
            return trailing
    return np.zeros(data.shape[:2], bool)


def detect_front_padding(data: Array) -> Mask:
    """Return the (T, B) mask of front padding. A prefix that all sequences share is not padding."""
    padding = detect_end_padding(data[::-1])[::-1]
    return padding if np.ptp(padding.sum(axis=0)) else np.zeros_like(padding)


def _mask_trailing_run(matches: Mask) -> Mask:
    return np.logical_and.accumulate(matches[::-1])[::-1]


def _measure_longest_run(matches: Mask) -> int:
    count = matches.cumsum(axis=0)
    return int((count - np.maximum.accumulate(np.where(matches, 0, count))).max())
