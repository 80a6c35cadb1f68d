"""Infers the precision in which the user's code computed a value."""

import numpy as np

from tbp_verify.core.arrays import FLOAT64_EPSILON, Array

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def infer_epsilon(values: Array | float) -> float:
    """Infer the machine epsilon from the digits: a float32 loss often arrives as a Python float."""
    return FLOAT32_EPSILON if (np.float32(values) == np.asarray(values)).all() else FLOAT64_EPSILON
