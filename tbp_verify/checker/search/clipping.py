"""Detection of a gradient that is clipped by value or by norm, and is otherwise correct."""

from typing import Literal, NamedTuple

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.values import infer_epsilon
from tbp_verify.checker.finite_differences.comparison import DirectionalComparison
from tbp_verify.checker.finite_differences.confirmation import add_gradient_noise
from tbp_verify.checker.finite_differences.fitting import STENCIL_9
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION
from tbp_verify.checker.finite_differences.vectors import add_scaled, compute_total_norm, dot_blocks
from tbp_verify.core.arrays import Blocks, flatten_blocks


class Clip(NamedTuple):
    """A limit on a gradient's entries or on its norm."""

    kind: Literal["value", "norm"]
    limit: float


def detect_clipping(check: GradientCheck, name: str) -> Clip | None:
    """Return the clip of a wrong block, if clipping explains all of its error.

    A limit stays constant when the weights change, and the true gradient exceeds it.
    """
    return (
        _detect_value_clip(check, name)
        or _detect_norm_clip(check, [name])
        or _detect_norm_clip(check, check.all_names)
    )


def _get_max_entry(check: GradientCheck, name: str) -> float:
    return float(np.abs(check.analytical_gradient[name]).max())


def _compare_unclipped(check: GradientCheck, direction: Blocks) -> DirectionalComparison:
    """Compare accurately along a direction that the clip should not affect."""
    return add_gradient_noise(check, direction, check.compare_along(direction, STENCIL_9))


def _is_underestimated(check: GradientCheck, direction: Blocks) -> bool:
    """Return whether the numerical derivative along `direction` exceeds the analytical one."""
    analytical, numerical, _ = check.compare_along(direction)
    return numerical.value > analytical + numerical.error_bound


def _is_limit_enforced(check: GradientCheck, name: str, limit: float) -> bool:
    """Return whether a block's entries stay within `limit` at other lengths and weights.

    A constant gradient does too. So a block whose entries all equal `limit` must reach that limit
    again: at another length, or in another block.
    """
    data = check.function.data
    lengths = {data.multiple_of, data.round_up_length(2 * check.steps), data.steps} - {check.steps}
    others = [check.try_derive(steps=steps) for steps in sorted(lengths)]
    maxima = [_get_max_entry(other, name) for other in others if other]
    distant = check.try_perturb(LARGE_PERTURBATION)
    if max(maxima, default=0) > limit or (distant and _get_max_entry(distant, name) > limit):
        return False
    maxima += [_get_max_entry(check, other) for other in check.all_names if other != name]
    return limit in maxima or bool((np.abs(check.analytical_gradient[name]) < limit).any())


def _detect_value_clip(check: GradientCheck, name: str) -> Clip | None:
    gradient, limit = check.analytical_gradient[name], _get_max_entry(check, name)
    if not limit or limit != _get_max_entry(check.perturbed_check, name):
        return None
    is_clipped = np.abs(gradient) == limit
    unclipped = _compare_unclipped(check, check.sample_direction([name], mask=~is_clipped))
    # The unclipped entries must match far more closely than the whole block does.
    max_tolerance = max(
        thresholds.MAX_UNEXPLAINED_FRACTION * check.block_results[name].difference,
        thresholds.JOINT_RESOLUTION * unclipped.magnitude,
    )
    if not (is_clipped.all() or (unclipped.is_match and unclipped.tolerance <= max_tolerance)):
        return None
    outward = {name: check.point.scales[name] * np.sign(gradient) * is_clipped}
    is_clip = _is_underestimated(check, outward) and _is_limit_enforced(check, name, limit)
    return Clip("value", limit) if is_clip else None


def _detect_norm_clip(check: GradientCheck, names: list[str]) -> Clip | None:
    gradient = {name: check.analytical_gradient[name] for name in names}
    nearby = {name: check.perturbed_check.analytical_gradient[name] for name in names}
    limit = compute_total_norm(gradient)
    change = compute_total_norm(add_scaled(gradient, nearby, -1))
    epsilon = max(check.function.epsilon, infer_epsilon(flatten_blocks(gradient, names)))
    tolerance = thresholds.RESOLUTION * change + thresholds.DTYPE_ROUNDING_ULPS * epsilon * limit
    norm_change = abs(compute_total_norm(nearby) - limit)
    if not norm_change <= tolerance < change / thresholds.ERROR_BOUND_SIGMAS:
        return None
    unit_vector = {name: block / limit for name, block in gradient.items()}
    direction = check.sample_direction(names)
    direction = add_scaled(direction, unit_vector, -dot_blocks(unit_vector, direction))
    orthogonal = _compare_unclipped(check, direction)
    max_tolerance = thresholds.MAX_UNEXPLAINED_FRACTION * orthogonal.magnitude
    is_parallel = orthogonal.is_match and orthogonal.tolerance < max_tolerance
    return Clip("norm", limit) if _is_underestimated(check, unit_vector) and is_parallel else None
