"""Checksums of a recorded pass, to verify that a replay reproduces it up to rounding."""

from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import extract_float_leaves, get_epsilon
from tbp_verify.core.arrays import FLOAT64_EPSILON, Array, compute_norm, flatten_blocks
from tbp_verify.core.trees import Tree
from tbp_verify.gradients.steps.recorded_pass import RecordedPass

_PROJECTION_COUNT = 2
# Relative tolerances, as powers of the machine epsilon. A forward pass is deterministic on nearly
# every device. A backward pass may use atomic additions, and another kernel rounds differently.
SAME_KERNEL_EXPONENT, ANY_KERNEL_EXPONENT = 0.75, 0.5


class Checksum:
    """The norm and some fixed random projections of each floating-point leaf of a tree."""

    def __init__(self, tree: Any) -> None:
        epsilons = map(get_epsilon, Tree(tree, "").leaves.values())
        self._epsilon = max(filter(None, epsilons), default=FLOAT64_EPSILON)
        self._sums = {
            (name, array.shape): _project_vector(flatten_blocks({name: array}, [name]))
            for name, array in extract_float_leaves(tree).items()
        }

    def is_close(self, other: Checksum, exponent: float) -> bool:
        """Compare with a relative tolerance of the machine epsilon to the power `exponent`."""
        tolerance = self._epsilon**exponent
        return self._sums.keys() == other._sums.keys() and not any(
            np.abs(sums - other._sums[key]).max() > tolerance * sums[0]
            for key, sums in self._sums.items()
        )


def _project_vector(vector: Array) -> Array:
    finite = np.nan_to_num(vector, posinf=0, neginf=0)
    directions = np.random.default_rng(0).standard_normal((_PROJECTION_COUNT, vector.size))
    return np.array([compute_norm(finite), *directions @ finite])


class PassChecksums(NamedTuple):
    """The checksums of a pass. A setting may affect the backward pass alone, hence `gradient`."""

    segments: list[Checksum]
    gradient: Checksum

    def find_different_segment(self, other: PassChecksums, exponent: float) -> int | None:
        """Return the index of the first segment whose state or loss differs, or None."""
        for index, (first, second) in enumerate(zip(self.segments, other.segments, strict=True)):
            if not first.is_close(second, exponent):
                return index
        return None


@np.errstate(all="ignore")
def compute_checksums(recorded: RecordedPass) -> PassChecksums:
    """Return the checksums of each segment's results and of the full gradient."""
    segments = [Checksum((record.output_state, record.loss)) for record in recorded.segments]
    gradients = recorded.recording.direct_gradient, recorded.full_gradient
    return PassChecksums(segments, Checksum(gradients))
