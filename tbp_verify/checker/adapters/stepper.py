"""Expresses a truncated gradient as an ordinary derivative.

One run records the states. Another run uses perturbed weights, but takes the recorded value at
each cut and at each `tv.stop`. The derivative of its loss is the truncated gradient.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import copy_detached, copy_tree, get_epsilon
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.adapters.function import Objective, Reference, UserFunction
from tbp_verify.checker.adapters.losses import LossWeights
from tbp_verify.checker.adapters.results import parse_loss, unpack_pair
from tbp_verify.checker.adapters.stops import StopTape, intercept_stops
from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rules import FULL, LinkRule, Links, Rule, Shifted, Span
from tbp_verify.core.trees import Tree

_INITIAL_STATE_INDEX = -1  # on a `StopTape`, for the stops in a function that makes the state


class Trajectory(NamedTuple):
    """The record of one run."""

    states: list[Tree]  # before each step, and after the last
    losses: Array
    tape: StopTape


class ReplayRun(NamedTuple):
    """A span of steps that starts from a recorded state.

    Attributes:
        span: The steps to run, and those whose losses are included.
        weight: The factor of those losses.
        cut_states: The states that are replaced by their recorded values.
        cut_steps: The steps before which they are replaced.
    """

    span: Span
    weight: float = 1.0
    cut_states: Collection[str] = ()
    cut_steps: Collection[int] = ()


class Stepper:
    """Runs the user's `step` from `state`, which may be a function of the parameters."""

    def __init__(
        self,
        function: UserFunction,
        step: Callable[..., Any],
        state: Any,
        get_point: Callable[[int], Blocks],
    ) -> None:
        self.function, self._step, self._state = function, step, state
        self.has_learned_initial_state = callable(state)
        self._cache: tuple[Blocks, int, Trajectory] | None = None
        self.has_stops = True  # until a run shows that it has none
        states, _, tape = self.record_trajectory(function.initial_blocks, function.data.steps)
        self.has_stops = any(tape.values.values())
        if not self.has_stops:
            self._step = function.weights.backend.compile_function(step)
        names = (name for tree in states for name, leaf in tree.leaves.items() if get_epsilon(leaf))
        self.links = Links.from_state_names(dict.fromkeys(names))
        self.loss_weights = LossWeights(function, self._compute_step_losses, get_point)

    @contextmanager
    def _call_context(
        self, blocks: Blocks, steps: int, stop_function: Callable[[Any], Any]
    ) -> Iterator[tuple[Any, list[Any]]]:
        function = self.function
        with (
            function.call_context("step", steps),
            intercept_stops(stop_function) if self.has_stops else nullcontext(),
        ):
            params = function.weights.build_params(blocks, function.use_float64)
            yield params, function.data.copy_prefix(steps, function.use_float64)

    def _make_initial_state(self, params: Any, tape: StopTape) -> Any:
        tape.seek_step(_INITIAL_STATE_INDEX)
        if self.has_learned_initial_state:
            return self._state(params)
        return copy_tree(self._state, self.function.use_float64)

    def _run_step(
        self, params: Any, state: Any, data: list[Any], t: int, tape: StopTape
    ) -> tuple[Any, float]:
        tape.seek_step(t)
        result = self._step(params, state, *self.function.data.get_step_arguments(data, t))
        state, loss = unpack_pair(result, "step must return (state, loss)")
        return state, parse_loss(loss, "step")

    def _compute_step_losses(self, blocks: Blocks, steps: int) -> Array:
        return self.record_trajectory(blocks, steps).losses

    def record_trajectory(self, blocks: Blocks, steps: int) -> Trajectory:
        """Run the first `steps` steps at `blocks`. The latest result is cached."""
        if self._cache and self._cache[0] is blocks and self._cache[1] == steps:
            return self._cache[2]
        states, losses, tape = [], np.empty(steps), StopTape()
        with self._call_context(blocks, steps, tape.record_value) as (params, data):
            state = self._make_initial_state(params, tape)
            for t in range(steps):
                states.append(Tree(copy_tree(state), "h"))
                state, losses[t] = self._run_step(params, state, data, t, tape)
            states.append(Tree(state, "h"))
        self._cache = blocks, steps, Trajectory(states, losses, tape)
        return self._cache[2]

    def replay_runs(self, blocks: Blocks, trajectory: Trajectory, runs: list[ReplayRun]) -> Array:
        """Return each loss's weighted difference from the recorded one, with a row per run."""
        states, recorded_losses, tape = trajectory
        differences = np.zeros((len(runs), len(recorded_losses)))
        with self._call_context(blocks, len(recorded_losses), tape.replay_value) as (params, data):
            for run, row in zip(runs, differences, strict=True):
                start, first, stop = run.span
                if start:
                    state = states[start].map_leaves(copy_detached)
                else:
                    state = self._make_initial_state(params, tape)
                for t in range(start, stop):
                    if t in run.cut_steps:
                        state = _substitute_leaves(state, states[t], run.cut_states)
                    state, loss = self._run_step(params, state, data, t, tape)
                    if t >= first:
                        row[t] = run.weight * (loss - recorded_losses[t])
        return differences

    def _plan_runs(self, rule: Rule, steps: int) -> list[ReplayRun]:
        if isinstance(rule, Shifted):
            return [
                run._replace(weight=weight)
                for weight, component in rule.iter_components(steps)
                for run in self._plan_runs(component, steps)
            ]
        if isinstance(rule, LinkRule):
            cuts = {t for t, factor in enumerate(rule.get_factors(steps)) if not factor}
            return [ReplayRun(Span(0, 0, steps), 1.0, rule.get_affected_links(self.links), cuts)]
        return [ReplayRun(span) for span in _merge_spans(rule.iter_spans(steps))]

    def _make_objective(
        self, plan_runs: Callable[[int], list[ReplayRun]], blocks: Blocks, steps: int
    ) -> Objective:
        weights = self.loss_weights.get_weights(steps)
        trajectory, runs = self.record_trajectory(blocks, steps), plan_runs(steps)
        base_value = float(weights @ trajectory.losses)

        def compute_loss(perturbed: Blocks) -> float:
            return float(
                base_value + weights @ self.replay_runs(perturbed, trajectory, runs).sum(0)
            )

        return Objective(compute_loss, base_value)

    def make_rule_reference(self, rule: Rule) -> Reference:
        """Return the reference for the rule's gradient, through `step` and its stops."""
        return partial(self._make_objective, partial(self._plan_runs, rule))

    @property
    def full_reference(self) -> Reference:
        """The reference for the gradient that only `tv.stop` truncates."""
        if self.has_stops:
            return self.make_rule_reference(FULL)
        return self.function.make_exact_objective

    def make_step_contribution_reference(self, position: str) -> Reference:
        """Return the reference for the "first" or the "last" step's term of the full gradient."""

        def plan_runs(steps: int) -> list[ReplayRun]:
            if position == "last":
                return [ReplayRun(Span(steps - 1, steps - 1, steps))]
            return [ReplayRun(Span(0, 0, steps)), ReplayRun(Span(1, 1, steps), weight=-1.0)]

        return partial(self._make_objective, plan_runs)

    def make_skipped_step_reference(self, rule: Rule, position: str) -> Reference:
        """Return the reference for a rule whose backward pass omits the "first" or "last" step."""

        def plan_runs(steps: int) -> list[ReplayRun]:
            low, high = (1, steps) if position == "first" else (0, steps - 1)
            return [
                run._replace(span=Span(*(min(max(t, low), high) for t in run.span)))
                for run in self._plan_runs(rule, steps)
            ]

        return partial(self._make_objective, plan_runs)

    def make_expected_reference(self, expectation: Expectation) -> Reference:
        """Return the reference under which each block follows its expected rule."""
        if not expectation.truncations:
            return self.full_reference
        if expectation.common_rule:
            return self.make_rule_reference(expectation.common_rule)

        def make_objective(blocks: Blocks, steps: int) -> Objective:
            groups = [
                (self.make_rule_reference(rule)(blocks, steps), names)
                for rule, names in expectation.blocks_by_rule.items()
            ]
            return _join_objectives(blocks, groups)

        return make_objective


def _substitute_leaves(state: Any, recorded: Tree, names: Collection[str]) -> Any:
    leaves = {
        name: copy_detached(recorded.leaves[name]) for name in names if name in recorded.leaves
    }
    return Tree(state, "h").replace_leaves(leaves)


def _join_objectives(blocks: Blocks, groups: list[tuple[Objective, list[str]]]) -> Objective:
    """Return one objective in which each group of blocks perturbs only its own objective."""
    base_value = groups[0][0].base_value or 0.0

    def compute_loss(perturbed: Blocks) -> float:
        return base_value + sum(
            objective.evaluate(blocks | {name: perturbed[name] for name in names}) - base_value
            for objective, names in groups
            if any(perturbed[name] is not blocks[name] for name in names)
        )

    return Objective(compute_loss, base_value)


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Merge the spans that start at the same step, so that they share one run."""
    merged: dict[int, Span] = {}
    for span in spans:
        merged[span.start] = merged.get(span.start, span)._replace(stop=span.stop)
    return list(merged.values())
