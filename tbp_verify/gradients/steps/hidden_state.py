"""Detects a step that keeps state outside `state`, by calling it again on a few segments."""

from collections.abc import Iterable, Mapping, Sequence

from tbp_verify.backends.autodiff import StepRecord
from tbp_verify.backends.randomness import RandomState, find_live_generators
from tbp_verify.backends.user_errors import make_hidden_state_error
from tbp_verify.gradients.steps.checksums import ANY_KERNEL_EXPONENT, Checksum
from tbp_verify.gradients.steps.recording import Recording
from tbp_verify.gradients.steps.runner import StepRunner


def select_probe_indices(segment_count: int) -> set[int]:
    """Include adjacent segments, because an agent may reset its hidden state at any one step."""
    return {0, 1, segment_count // 2, segment_count // 2 + 1, segment_count - 1}


def validate_no_hidden_state(runner: StepRunner, recording: Recording) -> None:
    """Raise if a segment is not repeatable. Call this in the recording's `forward_context()`."""
    records = dict(enumerate(recording.segments))
    index = _find_unrepeatable_segment(runner, records, recording.random_states)
    if index is not None and not _is_explained_by_generators(runner, recording):
        evidence = f"step {index * runner.segment_length} differs when rerun on the same arguments"
        raise make_hidden_state_error(evidence, runner.autodiff.find_changed_attributes())


def _find_unrepeatable_segment(
    runner: StepRunner, records: Mapping[int, StepRecord], random_states: Mapping[int, RandomState]
) -> int | None:
    for index in sorted(random_states):
        random_states[index].restore_generators()
        original = records[index]
        repeated = runner.run_segment(index, original.input_state, may_compile=False)
        expected = Checksum((original.outputs, original.loss))
        if not expected.is_close(Checksum((repeated.outputs, repeated.loss)), ANY_KERNEL_EXPONENT):
            return index
    return None


def _is_explained_by_generators(runner: StepRunner, recording: Recording) -> bool:
    """Return whether the step is repeatable once the user's own generators are restored too."""
    snapshot, indices = RandomState(find_live_generators()), sorted(recording.random_states)
    _rerun_segments(runner, recording.segments, indices)
    runner.generators = [*runner.generators, *(draws.generator for draws in snapshot.find_draws())]
    # In reverse order, so that hidden state differs between the two calls on each segment.
    records, random_states = _rerun_segments(runner, recording.segments, reversed(indices))
    return _find_unrepeatable_segment(runner, records, random_states) is None


def _rerun_segments(
    runner: StepRunner, originals: Sequence[StepRecord], indices: Iterable[int]
) -> tuple[dict[int, StepRecord], dict[int, RandomState]]:
    records, random_states = {}, {}
    for index in indices:
        random_states[index] = runner.get_random_state()
        records[index] = runner.run_segment(index, originals[index].input_state)
    return records, random_states
