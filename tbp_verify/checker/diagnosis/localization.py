"""The search for the rows and columns of a block that contain its error."""

from contextlib import suppress
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis.failure import Failure
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences.block_evaluation import evaluate_block
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck

_MAX_RANGE_COUNT = 3
_GATE_ALIGNED_PART_COUNTS, _DEFAULT_PART_COUNT = (12, 4, 3), 8


class ErrorLocation(NamedTuple):
    """The ranges of a block's first and last axis outside which it is correct at length `steps`."""

    rows: tuple[range, ...]
    columns: tuple[range, ...]
    steps: int


def locate_error(failure: Failure, name: str) -> ErrorLocation | None:
    """Locate an error on the shortest prefix, before it spreads, or on all steps if it is tiny."""
    check, longest = failure.counterexamples[name], failure.longest_check
    if failure.get_error(name) < thresholds.EPSILON_GUARD_ERROR:
        with suppress(*EVALUATION_ERRORS):
            result = longest.block_results.get(name) or evaluate_block(longest, name)
            if result.is_wrong and result.error > failure.get_error(name):
                check = longest
    rows = _find_wrong_ranges(check, name, 0)
    columns = (
        _find_wrong_ranges(check, name, -1) if check.analytical_gradient[name].ndim > 1 else ()
    )
    return ErrorLocation(rows, columns, check.steps) if rows or columns else None


def _partition_axis(size: int) -> list[range]:
    """Split an axis into equal parts whose boundaries include those of 3 or 4 fused gates."""
    divisors = (count for count in _GATE_ALIGNED_PART_COUNTS if size % count == 0)
    count = next(divisors, min(size, _DEFAULT_PART_COUNT))
    return [range(*bounds) for bounds in pairwise(size * i // count for i in range(count + 1))]


def _find_wrong_ranges(check: GradientCheck, name: str, axis: int) -> tuple[range, ...]:
    """Return ranges of `axis` outside which the block is correct; none if they exclude nothing."""
    gradient = check.analytical_gradient[name]
    if not gradient.ndim or gradient.shape[axis] == 1:
        return ()
    indices = range(gradient.shape[axis])
    difference = min(1.0, check.block_results[name].error) * check.magnitudes[name]
    max_noise = difference / thresholds.ERROR_BOUND_SIGMAS

    def make_mask(ranges: list[range]) -> NDArray[np.bool_]:
        mask = np.zeros(gradient.shape, bool)
        for part in ranges:  # a range may be reversed
            np.moveaxis(mask, axis, 0)[min(part[0], part[-1]) :][: len(part)] = True
        return mask

    def is_correct(part: range) -> bool:
        # A coarse comparison suffices: all the excluded entries are compared again at the end.
        direction = check.sample_direction([name], mask=make_mask([part]))
        return check.compare_along(direction, target_error=max_noise).is_match

    def trim_start(part: range) -> range:
        """Return `part`, which may be reversed, from its first wrong index on."""
        low, high = 0, len(part)
        while high > low + 1:
            middle = (low + high) // 2 if low else 1
            low, high = (middle, high) if is_correct(part[:middle]) else (low, middle)
        return part[low:]

    # Gates are fused along the longest axis. On another axis, two wrong ends exclude too little.
    is_shorter_axis = len(indices) < max(gradient.shape)
    if is_shorter_axis and not (is_correct(indices[:1]) or is_correct(indices[-1:])):
        return ()
    ranges = []
    for is_group_correct, group in groupby(_partition_axis(len(indices)), is_correct):
        if not is_group_correct:
            parts = list(group)
            span = trim_start(range(parts[0].start, parts[-1].stop))
            is_single = len(span) == 1 or (span.start > parts[0].start and is_correct(span[1:]))
            ranges.append(span[:1] if is_single else trim_start(span[::-1])[::-1])
    is_excluded = ~make_mask(ranges)
    # Zero rows, such as those of unseen tokens, would match without having been tested.
    if not 0 < len(ranges) <= _MAX_RANGE_COUNT or not gradient[is_excluded].any():
        return ()
    direction = check.sample_direction([name], mask=is_excluded)
    target_error = thresholds.MAX_UNEXPLAINED_FRACTION * difference
    excluded = check.compare_along(direction, target_error=target_error)
    return tuple(ranges) if excluded.is_match and excluded.numerical.error_bound < max_noise else ()
