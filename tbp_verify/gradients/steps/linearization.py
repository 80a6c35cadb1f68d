"""Every rule's gradient from one forward pass, so that all rules share the same dropout masks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, reduce

import numpy as np

from tbp_verify.backends.arrays import convert_like, is_complex, to_numpy
from tbp_verify.backends.protocol import Arrays
from tbp_verify.core.arrays import FLOAT64_EPSILON, Array, Blocks, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import CellRule, Chunk, Full, LinkRule, Links, Rule, Shifted, Tbptt
from tbp_verify.gradients.linearization import DroppedCotangents, Linearization, PrimitiveRule
from tbp_verify.gradients.steps.lags import LagSplitter
from tbp_verify.gradients.steps.recorded_pass import (
    BoundaryTransform,
    RecordedPass,
    add_arrays,
    scale_arrays,
)
from tbp_verify.gradients.unrolled import Unrolled

_ROUNDING_MARGIN = 4  # the ratio of the rounding floor to one measurement of the rounding error


class StepLinearization(Linearization):
    """The linearization of a case from `unroll`."""

    def __init__(self, case: Unrolled) -> None:
        self._case, weights = case, case.autodiff.weights
        self.revalidate_model()
        self.steps, self.segment_length = case.steps, case.every or 1
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self.included_blocks = list(weights)
        self.complex_blocks = frozenset(name for name in weights if is_complex(weights[name]))
        state_names = (*record.outputs for record in self._recorded.segments)
        self.links = Links.from_state_names(dict.fromkeys(state_names))

    def revalidate_model(self) -> None:
        self._recorded = self._case.get_recorded_pass()
        self._lags = LagSplitter(self._recorded)

    def validate_rule(self, rule: Rule) -> None:
        super().validate_rule(rule)
        match rule:
            case Chunk(length=length) | Shifted(length=length):
                lengths = [length]
            case Tbptt(stride=stride, reach=reach):
                lengths = [reach] if stride == 1 else [stride, reach]
            case _:
                return
        every = self.segment_length
        if any(length % every for length in lengths) and rule.max_exact_length < self.steps:
            raise InputError(
                f"rule {rule.name!r} would cut inside one call of step; with every={every}, its "
                f"lengths must be multiples of {every}"
            )

    @cached_property
    def rounding_floor(self) -> float:
        """Measured by backpropagating the cotangents times 3, which rounds differently."""
        recorded = self._recorded
        if recorded.epsilon == FLOAT64_EPSILON:
            return 0.0
        cotangents = [scale_arrays(entry, 3) for entry in recorded.loss_cotangents]
        tripled = self._flatten_gradient(recorded.run_backward_pass(cotangents))
        full = self._flatten_gradient(recorded.full_gradient)
        norm = compute_norm(full + self._flatten_gradient(recorded.recording.direct_gradient))
        noise = compute_norm(tripled / 3 - full) / norm if norm else 0.0
        return _ROUNDING_MARGIN * max(recorded.epsilon / 2, noise if np.isfinite(noise) else 0.0)

    def _flatten_gradient(self, gradient: Arrays) -> Array:
        return self.flatten_included(self._recorded.sum_to_numpy(gradient))

    def run_backward_passes(self, rules: Sequence[PrimitiveRule]) -> list[Blocks]:
        return [self._compute_rule_gradient(rule) for rule in rules]

    def _compute_rule_gradient(self, rule: PrimitiveRule) -> Blocks:
        recorded, cotangents = self._recorded, self._recorded.loss_cotangents
        is_exact_tbptt = isinstance(rule, Tbptt) and rule.max_exact_length >= self.steps
        if isinstance(rule, Full) or is_exact_tbptt:
            gradient = recorded.full_gradient
        elif not isinstance(rule, Tbptt):
            gradient = recorded.run_backward_pass(cotangents, self._make_boundary_transform(rule))
        elif rule.stride <= self.segment_length:
            return reduce(add_arrays, self._lags.split_by_lag(rule.reach // self.segment_length))
        else:
            gradient = {}
            for start, first, stop in self._convert_to_segments(rule).iter_spans(len(cotangents)):
                injected = [*[{}] * (first - start), *cotangents[first:stop]]
                span_gradient = recorded.run_backward_pass(injected, start=start)
                recorded.autodiff.accumulate_gradient(gradient, span_gradient)
        return recorded.sum_to_numpy(recorded.recording.direct_gradient, gradient)

    def _convert_to_segments(self, rule: Tbptt) -> Tbptt:
        stride = max(1, rule.stride // self.segment_length)
        return Tbptt(rule.name, stride, rule.reach // self.segment_length)

    def _get_link_factors(
        self, rule: LinkRule | CellRule
    ) -> tuple[frozenset[str], Sequence[float]]:
        """Return the links that the rule affects, and their factor at each segment boundary."""
        assert isinstance(rule, LinkRule), "validate_rule rejects a CellRule"
        factors = rule.get_factors(self.steps)[:: self.segment_length]
        return rule.get_affected_links(self.links), factors

    def _make_boundary_transform(self, rule: LinkRule | CellRule) -> BoundaryTransform:
        affected, factors = self._get_link_factors(rule)

        def scale_affected(index: int, cotangents: Arrays) -> Arrays:
            if (factor := factors[index]) == 1:
                return cotangents
            unaffected = {name: cotangents[name] for name in cotangents if name not in affected}
            return scale_arrays(cotangents, factor) | unaffected if factor else unaffected

        return scale_affected

    def run_backward_pass_by_lag(self, rule: PrimitiveRule, max_lag_count: int) -> Iterator[Array]:
        lag_count = math.ceil(max_lag_count / self.segment_length)
        if isinstance(rule, Tbptt):
            starts = self._convert_to_segments(rule).get_start_steps(len(self._recorded.segments))
            terms = self._lags.split_by_lag(lag_count, starts=starts)
        else:
            terms = self._lags.split_by_lag(lag_count, self._make_boundary_transform(rule))
        return map(self.flatten_included, terms)

    def compute_dropped_cotangents(self, rule: LinkRule | CellRule) -> DroppedCotangents:
        recorded, (affected, factors) = self._recorded, self._get_link_factors(rule)
        _, received = recorded.trace_backward_pass(self._make_boundary_transform(rule))
        dropped = [
            {name: entry[name] * (1 - factor) for name in affected & entry.keys() if factor != 1}
            for entry, factor in zip(received, factors, strict=True)
        ]
        difference = recorded.sum_to_numpy(recorded.run_backward_pass(dropped))
        links = [link for link in self.links.states if link in affected]

        def split_projection(source: RecordedPass, direction: Blocks) -> Blocks:
            products = self._compute_tangent_products(source, dropped, direction, links)
            expected = np.vdot(self.flatten_included(difference), self.flatten_included(direction))
            terms = np.concatenate([product.ravel() for product in products.values()])
            tolerance = source.epsilon**0.25 * np.abs(terms).sum()
            if np.isfinite(expected) and not abs(terms.sum() - expected) <= tolerance:
                raise _make_jvp_error("its own derivative is missing or NaN")
            return products

        def project_onto(direction: Blocks) -> Blocks:
            with suppress(InputError):  # a fused kernel may have no double backward
                return split_projection(recorded, direction)
            return split_projection(self._case.replay_pass(twice_differentiable=True), direction)

        return DroppedCotangents(difference, project_onto)

    def _compute_tangent_products(
        self, recorded: RecordedPass, dropped: list[Arrays], direction: Blocks, links: list[str]
    ) -> Blocks:
        """Multiply each dropped cotangent by its state's tangent, and sum all axes but the last."""
        autodiff = recorded.autodiff
        apply_convention = np.conj if autodiff.conjugates_gradient else np.asarray
        weight_tangents = {
            name: convert_like(weight, apply_convention(direction[name]))
            for name, weight in autodiff.recorded_weights.items()
        }
        rows: dict[str, dict[int, Array]] = {link: {} for link in links}
        tangents: Arrays = {}
        producers = [recorded.recording.initial_record, *recorded.segments[:-1]]
        for index, (producer, cotangents) in enumerate(zip(producers, dropped, strict=True)):
            try:
                with autodiff.backward_context():
                    tangents = producer.compute_jvp(weight_tangents, tangents)
            except (RuntimeError, NotImplementedError, ValueError, TypeError) as error:
                raise _make_jvp_error(str(error).partition("\n")[0][:120]) from error
            for name in cotangents.keys() & tangents.keys():
                cotangent = apply_convention(to_numpy(cotangents[name]))
                product = np.atleast_2d((cotangent.conj() * to_numpy(tangents[name])).real)
                leading_axes = tuple(range(product.ndim - 1))
                rows[name][index * self.segment_length] = product.sum(leading_axes)
        return {link: _tabulate_by_step(rows[link], self.steps) for link in links}


def _make_jvp_error(cause: str) -> InputError:
    return InputError(
        f"attribute must differentiate the backward pass of step, and cannot ({cause}); write "
        "that backward pass in the framework's own operations, or compare cut: rules instead"
    )


def _tabulate_by_step(rows: dict[int, Array], step_count: int) -> Array:
    """Return a (steps, units) table, with a single column if the state's width changes."""
    widths = {len(row) for row in rows.values()}
    table = np.zeros((step_count, widths.pop() if len(widths) == 1 else 1))
    for step, row in rows.items():
        table[step] = row if len(row) == table.shape[1] else row.sum()
    return table
