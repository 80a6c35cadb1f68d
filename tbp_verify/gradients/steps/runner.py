"""Calls a user's step with the weights, data and random state that `unroll` copied."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tbp_verify.backends.arrays import is_array
from tbp_verify.backends.autodiff import Step, StepRecord, create_autodiff
from tbp_verify.backends.functional import get_differentiable_leaves
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.randomness import RandomState, preserve_random_state
from tbp_verify.backends.sequences import TimeAxis
from tbp_verify.backends.source_locations import Site
from tbp_verify.backends.user_errors import wrap_user_errors
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree
from tbp_verify.gradients.steps.segments import SegmentedData, copy_arrays

# The second call is the first to receive a state that the step returned.
_UNCOMPILED_CALL_COUNT = 2


class StepRunner:
    """Runs one segment at a time. A segment is one call of `step`, on `every` steps of data."""

    def __init__(
        self, step: Step, params: Any, state: Any, data: Any, time_axis: TimeAxis, every: int | None
    ) -> None:
        self.step, self.segment_length = step, every or 1
        self.data = SegmentedData(data, time_axis, every)
        self.initial_state = state if callable(state) else copy_arrays(state)
        if not callable(state):
            _validate_state_containers(state)
        other_arrays = Tree((state, self.data.original), "").leaves.values()
        self.autodiff = create_autodiff(Parameters(params), other_arrays)
        self.generators = self.autodiff.get_generators()  # in addition to the global ones
        self.initial_random_state = self.get_random_state()
        self._is_compilable = False
        self._original_step = step
        self.open_sites: frozenset[Site] = frozenset()

    def open_stops(self, sites: Collection[Site]) -> None:
        """Run the step from now on without the stop-gradients at `sites`."""
        self.open_sites = frozenset(sites)
        step, is_open = self._original_step, self.open_sites.__contains__
        self.step = self.autodiff.backend.open_stops(step, is_open) if sites else step

    def open_all_stops(self, visited: set[Site]) -> None:
        """Run the step from now on without any stop-gradient, and add each one to `visited`."""

        def visit_site(site: Site) -> bool:
            visited.add(site)
            return True

        self.step = self.autodiff.backend.open_stops(self._original_step, visit_site)

    def get_random_state(self) -> RandomState:
        """Return a snapshot of every generator that the step is known to use."""
        return RandomState(self.generators)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Apply the copied model and random state, and restore the caller's on exit."""
        with preserve_random_state(self.generators), self.autodiff.forward_context():
            self.initial_random_state.restore_generators()
            yield

    def run_segments(self) -> Iterator[StepRecord]:
        """Yield the record of the initial state, and then that of each segment."""

        def get_initial_state(params: Any, _: None) -> tuple[Any, None]:
            state = self.initial_state
            return state(params) if callable(state) else state, None

        # The initial state is recorded like a segment because it may depend on the weights.
        with wrap_user_errors("state"):
            record = self.autodiff.record_step(get_initial_state, None, ())
        yield record
        self._is_compilable = False
        for index in range(self.data.segment_count):
            if index == _UNCOMPILED_CALL_COUNT:
                # Compiling would freeze the step's draws from a global generator.
                self._is_compilable = not self.initial_random_state.has_advanced()
            record = self.run_segment(index, record.output_state)
            if index < _UNCOMPILED_CALL_COUNT:
                _validate_state_containers(record.output_state)
            yield record

    def run_segment(self, index: int, state: Any, *, may_compile: bool = True) -> StepRecord:
        """Record one call of the step on segment `index`."""
        with wrap_user_errors(f"at step {index * self.segment_length}, step"):
            data = self.data.get_segment(index)
            may_compile &= self._is_compilable
            return self.autodiff.record_step(self.step, state, data, may_compile=may_compile)


def _validate_state_containers(state: Any) -> None:
    """Reject an instance of a plain class, whose arrays are not leaves of the state's tree."""
    for leaf in Tree(state, "").leaves.values():
        if not is_array(leaf) and get_differentiable_leaves(getattr(leaf, "__dict__", {})):
            raise InputError(
                f"the state holds a {type(leaf).__name__}, whose arrays no rule can cut; "
                "make it a dataclass, or carry its arrays in a dict or tuple and set them in step"
            )
