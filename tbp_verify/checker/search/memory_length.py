"""The reach: the largest lag at which a step measurably affects the loss. A pass claims no more."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from tbp_verify.backends.arrays import are_values_equal
from tbp_verify.backends.sequences import index_along_axis
from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.function import UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.stepper import ReplayRun, Stepper
from tbp_verify.checker.adapters.values import infer_epsilon
from tbp_verify.checker.finite_differences.points import Point
from tbp_verify.core.arrays import FLOAT64_EPSILON
from tbp_verify.core.rules import Cut, Rule, Span, Tbp

_DATA_PERTURBATION = 0.03  # of the distance to another step's data: too small to flip a latch
_SEARCH_RADIUS = 16  # in steps, for a step with different data

# Maps a lag to the effect on the last step of a perturbation at that lag, and to the base loss.
type _Influence = Callable[[int], tuple[float, float]]


class MemoryEstimator:
    """Measures the reach at one point, ignoring the paths that `rule` cuts.

    `noise` is the relative noise of the loss.
    """

    def __init__(
        self,
        function: UserFunction,
        stepper: Stepper | None,
        rule: Rule,
        point: Point,
        noise: float,
    ) -> None:
        self._function, self._stepper, self._rule, self.point = function, stepper, rule, point
        self._data, self._noise = function.data, max(noise, FLOAT64_EPSILON)
        self._last_step = self._data.steps - 1

    def _perturb_weights(self, stepper: Stepper, lag: int) -> tuple[float, float]:
        """Measure the effect on the last loss of perturbing the weights in one step only."""
        steps, rule = self._data.steps, self._rule
        cut_states = rule.get_affected_links(stepper.links) if isinstance(rule, Cut | Tbp) else ()
        trajectory = stepper.record_trajectory(self.point.blocks, steps)
        spans = (Span(start, self._last_step, steps) for start in (steps - lag - 1, steps - lag))
        runs = [ReplayRun(span, cut_states=cut_states, cut_steps=range(steps)) for span in spans]
        perturbed = self.point.perturb_blocks(self._noise**0.25).blocks
        with_step, without_step = stepper.replay_runs(perturbed, trajectory, runs)[:, -1]
        return with_step - without_step, trajectory.losses[-1]

    def _get_step_data(self, item_index: int, step: int) -> Any:
        return index_along_axis(self._data.items[item_index], self._data.axes[item_index], step)

    def _find_differing_step(self, item_index: int, step: int) -> int:
        """Return the nearest step at which an item has different data, or else `step`."""
        value = self._get_step_data(item_index, step)
        nearby = range(max(0, step - _SEARCH_RADIUS), min(self._data.steps, step + _SEARCH_RADIUS))
        for other in sorted(nearby, key=lambda other: abs(other - step)):
            if not are_values_equal(self._get_step_data(item_index, other), value):
                return other
        return step

    def _compute_loss(self, data: SequenceData) -> float:
        return self._function.compute_loss(self.point.blocks, data.steps, data)

    @cached_property
    def _baselines(self) -> list[tuple[SequenceData, float]]:
        """The original data, and a copy with a different last step, each with its loss."""
        order = [*range(self._last_step), self._find_differing_step(0, self._last_step)]
        variants = self._data, self._data.reorder_steps(order)
        return [(data, self._compute_loss(data)) for data in variants]

    def _perturb_data(self, item_index: int, lag: int) -> tuple[float, float]:
        """Measure the interaction between a change to one item at `lag` and to the last step."""
        step, use_float64 = self._last_step - lag, self._function.use_float64
        target = self._get_step_data(item_index, self._find_differing_step(item_index, step))
        changes = []
        for data, loss in self._baselines:
            perturbed = data.perturb_step(item_index, step, target, _DATA_PERTURBATION, use_float64)
            changes.append(self._compute_loss(perturbed) - loss)
        return changes[0] - changes[1], self._baselines[0][1]

    def _iter_influences(self) -> Iterator[_Influence]:
        if self._stepper:
            yield partial(self._perturb_weights, self._stepper)
        for item_index, axis in enumerate(self._data.axes):
            if axis is not None:
                yield partial(self._perturb_data, item_index)

    def _measure_effect(self, influence: _Influence, lag: int) -> float:
        """Return the size of the effect at `lag`, or 0 if it is noise or cannot be measured."""
        try:
            change, loss = influence(lag)
        except UserCodeError, TypeError:  # an item may not be numeric, such as a PRNG key
            return 0.0
        noise = thresholds.MIN_SIGNAL_TO_NOISE * max(self._noise, infer_epsilon(loss)) * abs(loss)
        return abs(change) if noise < abs(change) < math.inf else 0.0

    @cached_property
    def _effective_influence(self) -> tuple[_Influence, float] | None:
        """The first influence that has an effect at lag 1, and the size of that effect."""
        for influence in self._iter_influences():
            if effect := self._measure_effect(influence, 1):
                return influence, effect
        return None

    def reaches_lag(self, lag: int, tolerance: float = 0.0) -> bool:
        """Return whether one path of length `lag`, among T paths, would exceed `tolerance`."""
        if self._effective_influence is None:
            return False
        influence, first_effect = self._effective_influence
        tolerance = max(tolerance, thresholds.ROUNDING_FLOOR)
        min_ratio = thresholds.MIN_SIGNAL_TO_NOISE * tolerance * self._data.steps
        return lag == 1 or self._measure_effect(influence, lag) > min_ratio * first_effect

    def estimate_reach(self, low: int, high: int, tolerance: float = 0.0) -> int:
        """Return the largest lag in [`low`, `high`] that is reached, to within 10%, or `low`."""
        if high > low and self.reaches_lag(high, tolerance):
            return high
        lag = _get_next_lag(low)
        while lag < high:
            if self.reaches_lag(lag, tolerance):
                low = lag
            else:
                high = lag
            lag = max(_get_next_lag(low), round(math.sqrt(low * high)))
        return low


def _get_next_lag(lag: int) -> int:
    """Return the smallest lag that is more than 10% larger."""
    return lag + 1 + lag // 10
