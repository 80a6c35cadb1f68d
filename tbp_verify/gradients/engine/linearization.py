"""The engine's implementation of `Linearization`. All rules share one forward pass."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rules import FULL, TBP, CellRule, Layerwise, LinkRule, Rule, Shifted, Tbptt
from tbp_verify.gradients.engine.backward_pass import BackwardPass
from tbp_verify.gradients.engine.sized_model import get_sized_model
from tbp_verify.gradients.engine.tangents import compute_state_tangents, count_tangent_floats
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.gradients.linearization import DroppedCotangents, Linearization, PrimitiveRule
from tbp_verify.models.case import Case

_COMPARISON_VECTOR_COUNT = 6  # parameter-sized vectors that a comparison of two gradients holds

# The backward passes of one rule, each with the blocks whose gradient it computes (None for all).
# Only `layerwise` has several: one per layer.
type _Passes = dict[BackwardPass, list[str] | None]


class EngineLinearization(Linearization):
    """The linearization of a `Case` by the compiled engine."""

    def __init__(self, case: Case) -> None:
        self.case, self.steps, self.links = case, case.steps, case.model.links
        self.included_blocks = case.model.included_blocks
        self.fixed_blocks = frozenset(case.model.fixed)
        self._sized_model = get_sized_model(case)
        self.shapes = dict(self._sized_model.shapes)
        self._cached_tape: Tape | None = None

    @property
    def _tape(self) -> Tape:
        """The forward pass. It runs on first use, after that use's resource check."""
        if self._cached_tape is None:
            self._cached_tape = Tape(self.case)
        return self._cached_tape

    def _check_resource_limits(
        self, task: str, *, float_count: float, vector_count: int, pass_count: float
    ) -> None:
        """Check a task that holds the tape, `float_count` floats and parameter-sized vectors."""
        sized_model = self._sized_model
        float_count += vector_count * sized_model.parameter_count
        float_count += 0 if self._cached_tape else sized_model.tape_float_count
        sized_model.check_resource_limits(task, float_count=float_count, pass_count=pass_count)

    def _create_passes(self, rule: Rule, **options: Any) -> _Passes:
        if not isinstance(rule, Layerwise):
            return {BackwardPass(self._sized_model, rule, **options): None}
        return {
            BackwardPass(self._sized_model, TBP, links, **options): blocks
            for blocks, links in self.case.model.get_layer_cuts()
        }

    def _merge_gradients(self, passes: _Passes, vectors: Iterable[Array]) -> Array:
        """Return the cell's gradient, taking each block from the vector of its pass."""
        merged, slices = None, self._sized_model.block_slices
        for blocks, vector in zip(passes.values(), vectors, strict=True):
            if blocks is None:
                return vector
            merged = np.empty_like(vector) if merged is None else merged
            for name in blocks:
                merged[slices[name]] = vector[slices[name]]
        assert merged is not None
        return merged

    def run_backward_passes(self, rules: Sequence[PrimitiveRule]) -> list[Blocks]:
        if not rules:
            return []
        signals = tuple(self.case.signals)
        passes_by_rule = [self._create_passes(rule, signals=signals) for rule in rules]
        all_passes = [*passes for passes in passes_by_rule]
        self._check_resource_limits(
            "the gradient",
            float_count=max([backward.count_floats() for backward in all_passes]),
            vector_count=len(rules) + _COMPARISON_VECTOR_COUNT,
            pass_count=sum([1 + backward.cotangent_batch_size for backward in all_passes]),
        )
        return [self._compute_gradient(passes) for passes in passes_by_rule]

    def _compute_gradient(self, passes: _Passes) -> Blocks:
        tape = self._tape
        vectors = (backward.propagate_cotangents(tape).vector for backward in passes)
        gradient = np.concatenate([self._merge_gradients(passes, vectors), tape.readout_gradient])
        return self._sized_model.split_into_blocks(gradient)

    def _average_over_shifts(self, rule: Shifted) -> Blocks:
        self._check_resource_limits(
            "the gradient",
            float_count=0,
            vector_count=4,
            pass_count=2 * min(rule.length, self.steps),
        )
        return super()._average_over_shifts(rule)

    def run_backward_pass_by_lag(self, rule: PrimitiveRule, max_lag_count: int) -> Iterator[Array]:
        steps, lag_count = self.steps, min(max_lag_count, self.steps)
        link_rule = FULL if isinstance(rule, Tbptt) else rule  # `max_lags` applies a `Tbptt`
        passes = self._create_passes(link_rule, include_losses=False)
        # Two consecutive lags are in memory at once, and `tv.split_by_lag` runs two rules.
        self._check_resource_limits(
            "the split by lag",
            float_count=4 * sum(backward.count_floats(steps) for backward in passes),
            vector_count=4 + _COMPARISON_VECTOR_COUNT,
            pass_count=1 + 2 * lag_count * sum(each.cotangent_batch_size for each in passes),
        )
        max_lags = np.arange(steps) - rule.get_start_steps(steps)
        iterators = [backward.split_by_lag(self._tape, max_lags) for backward in passes]
        vectors_by_lag = islice(zip(*iterators, strict=True), lag_count)
        merged = (self._merge_gradients(passes, vectors) for vectors in vectors_by_lag)
        return map(self.flatten_included, map(self._sized_model.split_into_blocks, merged))

    def compute_dropped_cotangents(self, rule: LinkRule | CellRule) -> DroppedCotangents:
        case, sized_model, link_states = self.case, self._sized_model, self.links.states
        states = tuple(dict.fromkeys(link_states.values()))
        passes = self._create_passes(rule, signals=tuple(case.signals), record="dropped")
        full_pass = BackwardPass(sized_model, FULL, include_losses=False, signals=states)
        float_count = 2 * full_pass.count_floats() + count_tangent_floats(sized_model)
        self._check_resource_limits(
            "the attribution",
            float_count=float_count + sum(backward.count_floats() for backward in passes),
            vector_count=_COMPARISON_VECTOR_COUNT,
            pass_count=sum(7 + backward.cotangent_batch_size for backward in passes),
        )
        dropped = [_record_dropped_cotangents(backward, self._tape) for backward in passes]

        def backpropagate_dropped(cotangents: Blocks) -> Array:
            signals = {state: np.zeros((case.steps, *case.state[state].shape)) for state in states}
            for link, cotangent in cotangents.items():
                signals[link_states[link]][:-1] += cotangent[1:]
            return full_pass.propagate_cotangents(self._tape, signals).vector

        def project_onto(direction: Blocks) -> Blocks:
            products: Blocks = {}
            for blocks, cotangents in zip(passes.values(), dropped, strict=True):
                names = direction.keys() if blocks is None else direction.keys() & blocks
                tangents = compute_state_tangents(self._tape, {n: direction[n] for n in names})
                for link, cotangent in cotangents.items():
                    product = np.einsum("tbu,tbu->tu", cotangent, tangents[link_states[link]])
                    products[link] = products.get(link, 0) + product
            return {link: products[link] for link in link_states if link in products}

        difference = self._merge_gradients(passes, map(backpropagate_dropped, dropped)).copy()
        return DroppedCotangents(sized_model.split_into_blocks(difference), project_onto)


def _record_dropped_cotangents(backward: BackwardPass, tape: Tape) -> Blocks:
    """Return the (T, B, units) cotangents that the rule drops at each link that it affects."""
    workspace, slots = backward.propagate_cotangents(tape), backward.plan.dropped_cotangents
    cotangents = {link: workspace.get_history(slot) for link, slot in slots.items()}
    if backward.plan.config.link_mode == "scale":
        dropped_fractions = 1 - backward.factors
        for cotangent in cotangents.values():
            cotangent[dropped_fractions == 0] = 0  # since 0 * inf is NaN
            cotangent *= dropped_fractions[:, None, None]
    return cotangents
