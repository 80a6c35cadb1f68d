"""An optimizer's response to a gradient, measured by finite differences on copies of it.

A copy takes one step on the gradient and further steps on zero gradients, so that momentum is
counted in full. The response is the sum of its updates minus that of a copy with zero gradients.
The weights are reset after each step, so decoupled weight decay cancels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tbp_verify.backends.arrays import to_numpy
from tbp_verify.core.arrays import Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.formatting import escape_unprintable, format_list

# Relative to the measured gradient. The smaller ones are for entries with a tiny second moment.
_PROBE_SCALES = (1e-4, 1e-7, 1e-10)
_LINEARITY_TOLERANCE = 0.01
# The sum ends when a block of steps adds less than this fraction: 80 steps at a momentum of 0.9.
_BLOCK_STEPS, _MAX_BLOCKS, _CONVERGENCE_TOLERANCE = 20, 100, 0.005
# Momentum repeats a tensor's first updates. A larger deviation is due to later gradients.
_DIRECTION_TOLERANCE = 0.05
# An entry of this size saturates Adam at a second moment of 0, and is too small to be clipped.
_SATURATING_ENTRY = 1e-4


class OptimizerCopy(Protocol):
    """An independent float64 copy of an optimizer."""

    def compute_updates(self, gradient: Blocks) -> Blocks:
        """Take one step, return the change in each weight, and reset the weights."""

    def get_state(self, name: str) -> list[NDArray[Any]]:
        """Return copies of the state arrays that belong to the weight `name`."""


def validate_weights_unchanged(current: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Raise `InputError` unless the optimizer's `current` weights have the case's `values`."""
    if not current:
        raise InputError("optimizer holds none of the measured parameters; pass the model's own")
    if changed := [
        name
        for name, weight in current.items()
        if not np.array_equal(to_numpy(weight), to_numpy(values[name]))
    ]:
        names = escape_unprintable(format_list(changed, 4))
        raise InputError(
            f"optimizer's weights ({names}) differ from the case's, so its state belongs to "
            "another update; call measure before the next optimizer step, or call unroll or watch "
            "again"
        )


class OptimizerResponse:
    """The derivative of an optimizer's summed updates by the gradient, as a function on vectors."""

    def __init__(
        self, name: str, create_copy: Callable[[], OptimizerCopy], weights: Mapping[str, Any]
    ) -> None:
        self._name, self._create_copy = name, create_copy
        self._zeros = {name: np.zeros_like(to_numpy(weight)) for name, weight in weights.items()}
        self._end_offsets = list(accumulate(zeros.nbytes // 8 for zeros in self._zeros.values()))
        self._gradient_norm = 0.0
        self._included = ~self._find_uninitialized_entries()

    def __call__(self, gradient: Array) -> Array:
        gradient = gradient * self._included
        if not (gradient_norm := compute_norm(gradient)):
            return gradient
        # The first vector is a full gradient. A later difference gets a probe of the same norm.
        self._gradient_norm = self._gradient_norm or gradient_norm
        update = self._compute_unsaturated_update(gradient)
        for probe_scale in _PROBE_SCALES:
            scale = probe_scale * self._gradient_norm / gradient_norm
            response = self._sum_linear_response(scale * gradient)
            # A probe that an optimizer rounds away gives 0, where the gradient moves the weight.
            if response is not None and all(
                actual.any()
                or compute_norm(expected) <= _LINEARITY_TOLERANCE * compute_norm(update)
                for actual, expected in zip(
                    self._split_vector(response), self._split_vector(update), strict=True
                )
            ):
                return response / scale
        raise self._create_error("is not linear in a small gradient")

    def _split_vector(self, vector: Array) -> list[Array]:
        return np.split(vector, self._end_offsets[:-1])

    def _create_error(self, cause: str) -> InputError:
        return InputError(
            f"optimizer: {self._name} {cause}, so it has no scaled error; omit optimizer, or pass "
            "each weight's factor in a tree like params"
        )

    def _run_steps(self, copy: OptimizerCopy, gradient: Array | None, step_count: int) -> Array:
        """Return the summed updates of one step on `gradient` and the others on zeros."""
        blocks, total = self._zeros, np.zeros(self._end_offsets[-1])
        if gradient is not None:
            pairs = zip(blocks.items(), self._split_vector(gradient), strict=True)
            blocks = {n: part.view(zeros.dtype).reshape(zeros.shape) for (n, zeros), part in pairs}
        for _ in range(step_count):
            try:
                total += flatten_blocks(copy.compute_updates(blocks), blocks)
            except Exception as error:
                cause = f"cannot take a step from a gradient alone ({describe_exception(error)})"
                raise self._create_error(cause) from error
            blocks = self._zeros
        return total

    def _run_probes(
        self, copies: Sequence[OptimizerCopy], probe: Array | None, step_count: int
    ) -> tuple[Array, Array]:
        """Return the responses of three copies to `probe` and to twice `probe`."""
        baseline, single, double = (
            self._run_steps(copy, None if probe is None else factor * probe, step_count)
            for factor, copy in enumerate(copies)
        )
        return single - baseline, double - baseline

    def _create_copies(self) -> list[OptimizerCopy]:
        return [self._create_copy() for _ in range(3)]

    def _find_uninitialized_entries(self) -> NDArray[np.bool_]:
        """Find the entries that have had no gradient, which Adam would multiply by 1 / eps.

        Returns:
            A mask of the entries whose state has a zero and does not decay, except where the
            response is linear, as in SGD.
        """
        copies, masks = self._create_copies(), []
        before = {name: copies[0].get_state(name) for name in self._zeros}
        probe = np.full(self._end_offsets[-1], _SATURATING_ENTRY)
        single, double = self._run_probes(copies, probe, _BLOCK_STEPS)
        for name, zeros in self._zeros.items():
            after = copies[0].get_state(name)
            has_zero, is_constant = np.full(zeros.shape, bool(after and not before[name])), True
            for old, new in zip(before[name], after, strict=False):
                if old.shape == new.shape == zeros.shape:
                    has_zero, is_constant = has_zero | (old == 0), is_constant & (old == new)
            masks.append(np.repeat(has_zero & is_constant, zeros.itemsize // 8))
        is_linear = np.isclose(double, 2 * single, rtol=1e-4, atol=0)
        uninitialized: NDArray[np.bool_] = np.concatenate(masks) & ~is_linear
        if uninitialized.any() and not single[~uninitialized].any():
            raise self._create_error("has taken no step yet")
        return uninitialized

    def _compute_unsaturated_update(self, gradient: Array) -> Array:
        """Return one step's response at the gradient's own size, which must not be clipped."""
        single, double = self._run_probes(self._create_copies(), gradient, 1)
        is_saturated = np.isclose(double, single, rtol=1e-9, atol=0)
        if compute_norm(single[is_saturated]) > _LINEARITY_TOLERANCE * compute_norm(single):
            raise InputError(
                f"optimizer: {self._name} gives the same update for this gradient (norm "
                f"{compute_norm(gradient):.3g}) as for twice it, as clipping or a sign does, so it "
                "has no scaled error; pass it without the clipping stage, or omit optimizer"
            )
        return single

    def _sum_linear_response(self, probe: Array) -> Array | None:
        """Return the response over all later steps, or None if it is not linear at `probe`."""
        copies, total, nonlinear = self._create_copies(), np.zeros_like(probe), np.zeros_like(probe)
        for index in range(_MAX_BLOCKS):
            single, double = self._run_probes(copies, None if index else probe, _BLOCK_STEPS)
            increment = (2 * single - double / 2) * self._included  # without the quadratic term
            total += increment
            if not index:
                first_increment = increment
            nonlinear += (double / 2 - single) * self._included
            if not compute_norm(nonlinear) <= _LINEARITY_TOLERANCE * compute_norm(total):
                return None
            if self._compute_deviation(
                total, first_increment
            ) > _DIRECTION_TOLERANCE * compute_norm(total):
                break
            if compute_norm(increment) <= _CONVERGENCE_TOLERANCE * compute_norm(total):
                return total
        raise self._create_error(
            "has a response that depends on later gradients, as when weight decay precedes Adam"
        )

    def _compute_deviation(self, total: Array, first: Array) -> float:
        """Return the norm of the component of `total` orthogonal to `first`, tensor by tensor."""
        pairs = zip(self._split_vector(total), self._split_vector(first), strict=True)
        return math.hypot(*(compute_norm(a - b * (a @ b / (b @ b or 1))) for a, b in pairs))
