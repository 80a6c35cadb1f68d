"""Compute the metrics of several batches' mean gradient, with one batch in memory at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tbp_verify.comparison.divergence import compute_divergence
from tbp_verify.comparison.rounding import compute_rounding_threshold
from tbp_verify.core.arrays import Array, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients import AnyCase, linearize_case
from tbp_verify.measurement.inputs import AnalysisInput, gather_slices
from tbp_verify.measurement.results import Metrics
from tbp_verify.measurement.uncertainty import JackknifeAccumulator, estimate_norm_ratio

_RULES_PER_PASS = 4  # with several batches, each pass repeats their forward computation


class View(NamedTuple):
    """The entries of a gradient in one part or in all, before or after the optimizer's scaling."""

    part: str | None = None
    is_scaled: bool = False


class GradientDifference(NamedTuple):
    """One batch's truncated gradient minus its full gradient."""

    key: str
    vector: Array
    remainder_bound: Array | float = 0.0  # `AnalysisInput.compute_norms` of the missing lags


class LinearizedBatch:
    """One linearized case, whose gradients are flat vectors over the measured parameters."""

    def __init__(self, case: AnyCase, inputs: AnalysisInput, label: str) -> None:
        self.linearization, self.inputs, self.label = linearize_case(case), inputs, label
        self.full_gradient = self._compute_gradient("full")

    def select_included(self, vector: Array) -> Array:
        """Return the entries of a linearization's flat vector that the metrics include."""
        return gather_slices(vector, self.inputs.included_slices)

    def compute_difference(self, rule: str) -> GradientDifference:
        """Return the gradient under `rule` minus the full gradient."""
        is_exact = parse_rule(rule).max_exact_length >= self.linearization.steps
        gradient = self.full_gradient if is_exact else self._compute_gradient(rule)
        return GradientDifference(rule, gradient - self.full_gradient)

    def _compute_gradient(self, rule: str) -> Array:
        (blocks,) = self.linearization.compute_gradients([parse_rule(rule)])
        return self.select_included(self.linearization.flatten_included(blocks))


class BatchAggregator:
    """Averages gradient differences over the batches, and stores their metrics by key.

    The sum of a difference is released at the last batch, so a single batch retains only its full
    gradient.

    Attributes:
        full_gradient: The mean full gradient.
        metrics: The metrics over all parameters, by key.
        view_metrics: The metrics of `requested_rule`, by view.
        group_errors: The relative error in each of `AnalysisInput.groups`, by key and group.
        group_error_bounds: `group_errors` plus the remainder bounds.
    """

    def __init__(
        self,
        inputs: AnalysisInput,
        apply_scaling: Callable[[Array], Array] | None,
        requested_rule: str,
    ) -> None:
        self._inputs, self._apply_scaling = inputs, apply_scaling
        self._requested_rule, self._batch_count = requested_rule, len(inputs.cases)
        self._accumulators: dict[tuple[str, View], JackknifeAccumulator] = defaultdict(
            lambda: JackknifeAccumulator(inputs.network.parameters)
        )
        self._batch: LinearizedBatch | None = None
        self._unit_norm = 0.0  # vectors are divided by it, so no square overflows or underflows
        self._deviation_norm = self.rounding_floor = 0.0
        self.full_gradient: Array = np.zeros(inputs.network.parameters)
        self.state_names: list[str] = []
        self.metrics: dict[str, Metrics] = {}
        self.view_metrics: dict[View, Metrics] = {}
        self.group_errors: dict[str, dict[str, float]] = {}
        self.group_error_bounds: dict[str, dict[str, float]] = {}

    @property
    def noise(self) -> float | None:
        """The standard deviation of one batch's full gradient, divided by the norm of the mean."""
        if self._batch_count == 1:
            return None
        deviation = self._deviation_norm / math.sqrt(self._batch_count - 1)
        return deviation / compute_norm(self.full_gradient)

    @cached_property
    def _full_norms(self) -> Array:
        return self._inputs.compute_norms(self.full_gradient)

    @np.errstate(all="ignore")
    def run_pass(
        self, compute_differences: Callable[[LinearizedBatch], Iterable[GradientDifference]]
    ) -> None:
        """Call `compute_differences` on each batch, and store the metrics of each key's mean."""
        sums: dict[str, Array] = {}
        bounds: dict[str, Array | float] = defaultdict(float)
        is_first_pass = not self.metrics
        for number in range(1, self._batch_count + 1):
            batch = self._linearize_batch(number)
            if is_first_pass:
                self._add_full_gradient(batch, number)
            for key, vector, remainder_bound in compute_differences(batch):
                self._update_accumulators(key, vector)
                bounds[key] += remainder_bound / self._batch_count
                if number < self._batch_count:
                    # float32 holds a difference of low-precision gradients without loss.
                    dtype = np.float32 if self.rounding_floor else np.float64
                    sums[key] = (sums.get(key, 0) + vector / self._unit_norm).astype(dtype)
                else:
                    previous = self._unit_norm * np.asarray(sums.pop(key, 0), np.float64)
                    self._store_metrics(key, (vector + previous) / self._batch_count, bounds[key])
            del batch

    def evaluate_rules(self, rules: Sequence[str]) -> None:
        """Evaluate the first of `rules`, and the next few if that saves passes over the batches."""
        rule_count = 1 if self._batch_count == 1 else _RULES_PER_PASS
        self.run_pass(lambda batch: map(batch.compute_difference, rules[:rule_count]))

    def _linearize_batch(self, number: int) -> LinearizedBatch:
        if self._batch_count > 1 or self._batch is None:
            self._batch = None  # release the previous graph before building the next
            label = f"batch {number} of {self._batch_count}: " if self._batch_count > 1 else ""
            self._batch = LinearizedBatch(self._inputs.cases[number - 1], self._inputs, label)
        return self._batch

    def _add_full_gradient(self, batch: LinearizedBatch, number: int) -> None:
        self._unit_norm = self._unit_norm or compute_norm(batch.full_gradient) or 1.0
        self._update_accumulators("full", batch.full_gradient)
        # Welford's algorithm avoids cancellation when the batches nearly agree.
        delta = batch.full_gradient - self.full_gradient
        self.full_gradient += delta / number
        increment = compute_norm(delta) * math.sqrt(1 - 1 / number)
        self._deviation_norm = math.hypot(self._deviation_norm, increment)
        self.rounding_floor = max(self.rounding_floor, batch.linearization.rounding_floor)
        state_names = batch.linearization.links.states.values()
        self.state_names = list(dict.fromkeys([*self.state_names, *state_names]))
        mean_norm = compute_norm(self.full_gradient)
        if not mean_norm < math.inf or (number == self._batch_count and not mean_norm):
            cause = "overflows or is NaN" if mean_norm else "is zero"
            raise InputError(
                f"the full gradient {cause}, so the relative error is undefined; check the loss, "
                "the weights and the data"
            )

    def _iter_views(self, key: str, vector: Array) -> Iterator[tuple[View, Array]]:
        """Yield all views for the full gradient and the requested rule, and one for other keys."""
        if key not in ("full", self._requested_rule):
            yield View(), vector
            return
        variants = {False: vector}
        if self._apply_scaling:
            variants[True] = self._apply_scaling(vector)
        for is_scaled, variant in variants.items():
            yield View(None, is_scaled), variant
            for part, slices in self._inputs.parts.items():
                yield View(part.name, is_scaled), gather_slices(variant, slices)

    def _update_accumulators(self, key: str, vector: Array) -> None:
        if self._batch_count > 1:
            for view, entries in self._iter_views(key, vector):
                self._accumulators[key, view].add_vector(entries / self._unit_norm)

    def _compute_group_errors(self, norms: Array) -> dict[str, float]:
        """Return each group's relative error, unless its full gradient is at rounding level."""
        threshold = compute_rounding_threshold(self._full_norms[-1], self.rounding_floor)
        rows = zip(self._inputs.groups, norms, self._full_norms, strict=False)
        return {group: float(norm / full) for group, norm, full in rows if full > threshold}

    def _store_metrics(self, key: str, mean: Array, remainder_bound: Array | float) -> None:
        pairs = zip(
            self._iter_views(key, self.full_gradient), self._iter_views(key, mean), strict=True
        )
        view_metrics = {
            view: self._compute_metrics(key, view, difference, full)
            for (view, full), (_, difference) in pairs
        }
        if key == self._requested_rule:
            self.view_metrics = view_metrics
        norms = self._inputs.compute_norms(mean)
        self.group_errors[key] = self._compute_group_errors(norms)
        self.group_error_bounds[key] = bounds = self._compute_group_errors(norms + remainder_bound)
        worst_part = max(bounds, key=bounds.__getitem__)
        metrics = replace(
            view_metrics[View()],
            doubt=float(np.max(remainder_bound)) / compute_norm(self.full_gradient),
            worst_part=worst_part if bounds[worst_part] else None,
            worst_error=bounds[worst_part],
        )
        self.metrics[key] = metrics if metrics.is_converged else replace(metrics, bias=None)

    def _compute_metrics(self, key: str, view: View, difference: Array, full: Array) -> Metrics:
        metrics = Metrics(**vars(compute_divergence(full + difference, full)))
        if self._batch_count == 1 or metrics.error is None:
            return metrics
        bias, low, high = estimate_norm_ratio(
            self._accumulators.pop((key, view)),
            compute_norm(difference) / self._unit_norm,
            self._accumulators["full", view],
            compute_norm(full) / self._unit_norm,
        )
        return replace(metrics, bias=bias, low=low, high=high)
