"""Detection of the time axis: the axis along which the order of the data changes the loss."""

from contextlib import suppress

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.function import UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON
from tbp_verify.checker.finite_differences.points import Point

SHORT_PREFIX_LENGTH = 3  # long enough to have an order, and cheap


def _is_order_sensitive(
    function: UserFunction, point: Point, data: SequenceData, steps: int
) -> bool | None:
    """Return whether reversing the first `steps` steps changes the loss, or None if `fn` raises."""
    order = [*reversed(range(steps)), *range(steps, data.steps)]
    with suppress(UserCodeError):
        loss = function.compute_loss(point.blocks, steps, data)
        change = function.compute_loss(point.blocks, steps, data.reorder_steps(order)) - loss
        roundoff = thresholds.DTYPE_ROUNDING_ULPS * max(FLOAT32_EPSILON, function.epsilon)
        return not abs(change) <= roundoff * abs(loss)
    return None


def detect_time_axis(function: UserFunction, point: Point, given: Point) -> int | None:
    """Switch `function.data` to another time axis if the declared one acts as a batch.

    An axis acts as time if `fn` accepts a prefix of it, and the order along it changes the loss.

    Returns:
        The new time axis, or None if it is unchanged.
    """
    data = function.data
    steps = data.round_up_length(SHORT_PREFIX_LENGTH)
    if prefix_result := _is_order_sensitive(function, point, data, steps):
        return None
    # A network may be inactive at one point, where the order then has no effect.
    results = (_is_order_sensitive(function, each, data, data.steps) for each in (point, given))
    function.is_order_sensitive = any(result is not False for result in results)
    if function.is_order_sensitive and prefix_result is not None:
        return None
    for axis in range(max(getattr(item, "ndim", 1) for item in data.items)):
        if axis in data.axes or not (candidate := data.with_time_axis(axis)):
            continue
        steps = candidate.round_up_length(min(SHORT_PREFIX_LENGTH, candidate.steps - 1))
        if 1 < steps < candidate.steps and _is_order_sensitive(function, point, candidate, steps):
            function.data, function.is_order_sensitive = candidate, True
            return axis
    return None
