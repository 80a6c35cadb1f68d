"""The difference between two correct gradients that rounding error can explain."""

from tbp_verify.core.arrays import FLOAT64_EPSILON

# The block of a saturated gate, or one that cancels to zero, consists of the rounding errors of
# larger terms.
_MIN_RELATIVE_THRESHOLD = 16 * FLOAT64_EPSILON
# Without this limit, an incorrect block of ordinary size would pass as rounding in half precision.
_MAX_RELATIVE_THRESHOLD = 1e-6


def compute_rounding_threshold(gradient_norm: float, rounding_floor: float) -> float:
    """Return the norm below which a block is within the rounding error of the whole gradient."""
    relative_threshold = max(_MIN_RELATIVE_THRESHOLD, min(rounding_floor, _MAX_RELATIVE_THRESHOLD))
    return gradient_norm * relative_threshold
