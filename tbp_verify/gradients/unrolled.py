"""A case made of a user's own step, in their own framework."""

import copy
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from tbp_verify.backends.arrays import describe_value
from tbp_verify.backends.autodiff import Step
from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.steps.checksums import (
    ANY_KERNEL_EXPONENT,
    SAME_KERNEL_EXPONENT,
    PassChecksums,
    compute_checksums,
)
from tbp_verify.gradients.steps.hidden_state import select_probe_indices, validate_no_hidden_state
from tbp_verify.gradients.steps.recorded_pass import RecordedPass
from tbp_verify.gradients.steps.recording import Recording
from tbp_verify.gradients.steps.replay_errors import (
    make_mixed_weights_error,
    make_replay_error,
    make_stale_graph_error,
)
from tbp_verify.gradients.steps.runner import StepRunner
from tbp_verify.gradients.steps.segments import copy_arrays
from tbp_verify.gradients.steps.state_validation import validate_no_constants, validate_state_paths

# The latest case keeps its graph. Earlier ones keep theirs up to this estimated total.
_MAX_RETAINED_BYTES = 200e6
_cases_with_graphs: weakref.WeakKeyDictionary[Unrolled, None] = weakref.WeakKeyDictionary()


class Unrolled:
    """The result of `unroll`, which has each of its arguments as an attribute, and `steps`.

    It records one forward and backward pass. An analysis uses the recorded graph while that still
    gives the recorded gradient, and otherwise a replay that must match the recorded checksums.
    """

    def __init__(
        self,
        step: Step,
        params: Any,
        state: Any,
        data: Any,
        time_axis: int | Sequence[int],
        every: int | None,
        cut_constants: bool,
    ) -> None:
        if not callable(step):
            raise InputError(
                f"step must be a function, not {describe_value(step)}; pass "
                "step(params, state, *data) -> (state, loss)"
            )
        self.step, self.params, self.state, self.time_axis = step, params, state, time_axis
        self.every = None if every is None else validate_integer(every, "every")
        self.cut_constants = cut_constants
        self.runner = runner = StepRunner(step, params, state, data, time_axis, self.every)
        self.autodiff = runner.autodiff
        self.data, self.steps = runner.data.original, runner.data.steps
        _release_old_graphs()
        recorded = self._record_pass()
        while sites := validate_state_paths(recorded):
            runner.open_stops(runner.open_sites | sites)
            recorded = self._record_pass()
        if not cut_constants:
            validate_no_constants(recorded)

    def _record_pass(self) -> RecordedPass:
        runner = self.runner
        with runner.forward_context():
            recording = Recording(runner, select_probe_indices(runner.data.segment_count))
            validate_no_hidden_state(runner, recording)
        self._graph = graph = recording.graph
        self._outer_graph_weights = graph.find_used(self.autodiff.weights, graph.positions[0])
        return self._adopt_recording(recording)

    def _adopt_recording(self, recording: Recording) -> RecordedPass:
        """Make this recording the pass that every later analysis must reproduce."""
        self._draws, self._final_random_state = recording.draws, recording.final_random_state
        self._checksums: PassChecksums | None = None  # computed when the graph is released
        return self._retain_graph(RecordedPass(self.runner, recording))

    def _retain_graph(self, recorded: RecordedPass) -> RecordedPass:
        self._recorded: RecordedPass | None = recorded
        _cases_with_graphs[self] = None
        return recorded

    def _get_checksums(self) -> PassChecksums:
        if self._checksums is None:
            assert self._recorded is not None
            self._checksums = compute_checksums(self._recorded)
        return self._checksums

    def release_graph(self) -> None:
        """Free the recorded graph. A later analysis replays the step."""
        self._get_checksums()
        self._recorded = None
        _cases_with_graphs.pop(self, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checksums": self._get_checksums(), "_recorded": None}

    def get_recorded_pass(self) -> RecordedPass:
        """Return the recorded pass, or a verified replay if its graph is released or stale."""
        if self._recorded is not None and self._recorded.is_intact():
            return self._recorded
        self.release_graph()
        _release_old_graphs()
        return self._retain_graph(self.replay_pass())

    @np.errstate(all="ignore")
    def replay_pass(self, *, twice_differentiable: bool = False) -> RecordedPass:
        """Run the step again, and raise unless it reproduces the recorded pass."""
        expected = self._get_checksums()
        # A replay cannot restore the weights that a graph from before `unroll` has saved.
        may_be_stale = bool(self._outer_graph_weights) and not self.autodiff.has_recorded_weights()
        self.autodiff.clear_compiled()
        kernels = self.autodiff.enable_double_backward() if twice_differentiable else nullcontext()
        try:
            with self.runner.forward_context(), kernels:
                recording = Recording(self.runner)
            recorded = RecordedPass(self.runner, recording)
        except InputError as error:
            if self._outer_graph_weights and "modified by an inplace operation" in str(
                error.__cause__
            ):
                raise make_stale_graph_error(self._outer_graph_weights) from error
            raise
        recorded.validate_linearity()
        actual = compute_checksums(recorded)
        exponent = ANY_KERNEL_EXPONENT if twice_differentiable else SAME_KERNEL_EXPONENT
        if (index := expected.find_different_segment(actual, exponent)) is not None:
            raise make_replay_error(f"the state or the loss of call {index}")
        # A small update would pass any tolerance, so a graph that may be stale gets none.
        must_be_equal = may_be_stale and not twice_differentiable
        if must_be_equal and not expected.gradient.is_close(actual.gradient, math.inf):
            raise make_stale_graph_error(self._outer_graph_weights)
        if not expected.gradient.is_close(actual.gradient, ANY_KERNEL_EXPONENT):
            raise make_replay_error("the gradient")
        return recorded

    def replace(self, **changes: Any) -> Unrolled:
        """Return a case like this one, with some of `unroll`'s arguments changed.

        Args:
            **changes: Any arguments of `unroll`. The others keep the values that they had when
                `unroll` was called.

        Returns:
            A new case.

        Raises:
            InputError: If `step` is kept, and a value that it reads has changed since `unroll`;
                or if the new case uses a tensor that was computed from the replaced `params`.
        """
        keeps_outer_graph = self._outer_graph_weights and "params" not in changes
        if "step" not in changes or keeps_outer_graph:
            self.replay_pass()
        names = ("step", "time_axis", "every", "cut_constants")
        with nullcontext() if "params" in changes else self.runner.forward_context():
            arguments = {name: getattr(self, name) for name in names} | self._copy_arguments()
            case = unroll(**arguments | changes)
        if "params" in changes:
            self._validate_successor(case)
        return case

    def _validate_successor(self, case: Unrolled) -> None:
        """Raise if `case`, which has new params, still depends on this case's weights."""
        weights, new_ids = self.autodiff.weights, set(map(id, case.autodiff.weights.values()))
        replaced = {name: weight for name, weight in weights.items() if id(weight) not in new_ids}
        outdated = case._graph.find_used(weights, before=self._graph.positions[-1])
        if names := dict.fromkeys([*outdated, *case._graph.find_used(replaced)]):
            raise make_mixed_weights_error(names)

    def _copy_arguments(self) -> dict[str, Any]:
        """Return `params`, `state` and `data` with the values that they had in `unroll`."""
        state = self.runner.initial_state
        return {
            "params": self.autodiff.copy_params(),
            "state": state if callable(state) else copy_arrays(state),
            "data": self.runner.data.copy_data(),
        }

    def continue_random_state(self, earlier: Sequence[Unrolled]) -> Unrolled:
        """Return this case as the batch that follows `earlier`, with its own random draws.

        `unroll` leaves the random state unchanged, so consecutive cases all record the same draws.
        """
        digests = (case.runner.initial_random_state.fingerprint for case in earlier)
        if not self._draws or self.runner.initial_random_state.fingerprint not in digests:
            return self
        self.replay_pass()
        later = copy.copy(self)
        later.runner = copy.copy(self.runner)
        later.runner.initial_random_state = earlier[-1]._final_random_state
        _release_old_graphs()
        with later.runner.forward_context():
            recording = Recording(later.runner)
        later._adopt_recording(recording)
        return later

    def record_draw_order(self) -> str:
        """Verify that the step is unchanged, and return the log of its random operations."""
        with self.autodiff.log_random_operations() if self._draws else nullcontext([]) as lines:
            self.replay_pass()
        return "".join(lines)

    @contextmanager
    def restore_for_rule(self, rule_name: str, draw_order: str) -> Iterator[None]:
        """Show a user's rule the arguments and random draws of `unroll`, and undo its changes.

        Raises:
            InputError: If the rule draws from the step's generators in any other way than one run
                of the step does, since its draws are indistinguishable from the step's.
        """
        with ExitStack() as stack:
            stack.enter_context(self.autodiff.backward_context())
            for name, value in self._copy_arguments().items():
                stack.callback(setattr, self, name, getattr(self, name))
                setattr(self, name, value)
            for draws in self._draws:
                stack.enter_context(draws.rewind_generator())
            lines = (
                stack.enter_context(self.autodiff.log_random_operations()) if self._draws else []
            )
            yield
            if not all(draws.is_at_start_or_end() for draws in self._draws):
                raise InputError(
                    f"rule {rule_name!r} shares a random generator with the step, as in dropout, "
                    "and draws other numbers from it than one run of the step does; draw your own "
                    "from rng and run each step once, or unroll a step that draws nothing "
                    "(model.eval())"
                )
            if lines and draw_order not in "".join(lines):
                raise InputError(
                    f"rule {rule_name!r} draws the step's random numbers in another order, as when "
                    "it runs several steps in one call, so its dropout is not the case's; unroll "
                    "the same segments with every=, or a step that draws nothing (model.eval())"
                )

    def __repr__(self) -> str:
        return (
            f"<Unrolled: {self.steps:,} steps, {self.autodiff.weight_count:,} trained parameters>"
        )


def _release_old_graphs() -> None:
    total_bytes = 0
    for case in reversed(list(_cases_with_graphs)):
        total_bytes += case._recorded.estimated_bytes if case._recorded else 0
        if total_bytes > _MAX_RETAINED_BYTES:
            case.release_graph()


def unroll(
    step: Step,
    params: Any,
    state: Any,
    data: Any,
    *,
    time_axis: int | Sequence[int] = 0,
    every: int | None = None,
    cut_constants: bool = False,
) -> Unrolled:
    """Record one forward and backward pass of any recurrent model, as a case for the analyses.

    Args:
        step: A function `step(params, state, *data_t) -> (state, loss_t)`.
        params: An `nn.Module`, or a tree of PyTorch, JAX or NumPy arrays.
        state: The initial state: any tree, `None`, or a function of `params`.
        data: A tuple of arrays, dicts of arrays or lists, all of one length.
        time_axis: The time axis of `data`, or one axis for each of its items.
        every: If given, `step` receives this many steps per call, with the time axis.
        cut_constants: States that the training loop also detaches those leaves of the state that
            depend on the weights and that `step` returns unchanged.

    Returns:
        A case whose gradient is the one at the time of this call.

    Raises:
        InputError: If the step would give a wrong gradient: it keeps state outside `state`,
            detaches a part of its state, or changes the weights, for example.

    Example:
        ```python
        def step(cell, h, x):
            h = cell(x, h)
            return h, h.square().sum()

        case = tv.unroll(step, torch.nn.GRUCell(3, 8), None, (torch.randn(50, 4, 3),))
        print(tv.compare(case, "chunk:10"))
        ```
    """
    with np.errstate(all="ignore"):  # an overflow shows in the results
        return Unrolled(step, params, state, data, time_axis, every, cut_constants)
