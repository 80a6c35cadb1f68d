"""The error that a user allows for a backward pass that is approximate by design."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tbp_verify.checker import thresholds
from tbp_verify.core.arrays import Array, compute_norm
from tbp_verify.core.errors import InputError


@dataclass(frozen=True)
class Tolerance:
    """`rtol` is relative to a block's norm, and `atol` applies to each of its entries."""

    rtol: Any = None
    atol: Any = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a finite number that is 0 or more, not {value!r}")

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def __str__(self) -> str:
        return " and ".join(f"{name}={value:g}" for name, value in vars(self).items() if value)

    def compute_relative_tolerance(self, gradient: Array) -> float:
        """Combine `rtol` and `atol`, with a cap, since `atol` would accept any small gradient."""
        if not self or not (norm := compute_norm(gradient)):
            return 0.0
        tolerance = (self.rtol or 0) + (self.atol or 0) * math.sqrt(gradient.size) / norm
        return min(thresholds.MAX_USABLE_ERROR, float(tolerance))
