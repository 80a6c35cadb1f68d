"""Detects state leaves for which the "full" or the truncated gradient is not the user's.

- A detached leaf depends on the weights and the next call reads it, but no derivative passes
  through it. `tv.stop` declares that this is intended. If the whole state is detached, the
  stop-gradients are opened.
- An unread leaf depends on the weights, but its value has no effect on the next call.
- A constant leaf depends on the weights, and every call returns it unchanged.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tbp_verify.backends.arrays import (
    convert_like,
    detach_array,
    extract_float_leaves,
    get_epsilon,
    get_float_leaves,
    to_numpy,
)
from tbp_verify.backends.autodiff import StepRecord, has_nonzero
from tbp_verify.backends.protocol import Arrays
from tbp_verify.backends.randomness import RandomState
from tbp_verify.backends.source_locations import Site
from tbp_verify.backends.stop_gradient import override_stop
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree
from tbp_verify.gradients.steps.recorded_pass import RecordedPass
from tbp_verify.gradients.steps.runner import StepRunner
from tbp_verify.gradients.steps.stops import find_truncation_sites

# For each leaf. A reset has no cotangent either, nor has a step after the last loss.
_MAX_PROBE_COUNT = 6


def validate_state_paths(recorded: RecordedPass) -> set[Site]:
    """Look for detached and unread leaves. A valid step is not called again.

    Returns:
        The stop-gradients to open, if the step detaches its whole state.

    Raises:
        InputError: If it detaches a part of its state, or in a way that cannot be opened.
    """
    runner, autodiff = recorded.runner, recorded.autodiff
    candidates, without_cotangent = _find_candidates(recorded)
    if not candidates:
        return set()
    with runner.forward_context():
        original = _run_to_boundaries(runner, candidates)
    with runner.forward_context():
        weights = {name: _perturb_array(weight, 1) for name, weight in autodiff.weights.items()}
        with autodiff.override_weights(weights):
            perturbed = _run_to_boundaries(runner, candidates)
            dependent = {
                index: names & _find_changed(original[index].state, perturbed[index].state)
                for index, names in sorted(candidates.items())
            }
            # At perturbed weights, because a zero matrix would hide that a leaf is read.
            unread = [
                name
                for name in sorted(without_cotangent & {*names for names in dependent.values()})
                if not any(perturbed[i].is_read(name) for i in candidates if name in candidates[i])
            ]
    with runner.forward_context():
        leaves = [(index, name) for index, names in dependent.items() for name in sorted(names)]
        if detached := [
            (index, name) for index, name in leaves if original[index].is_detached(name)
        ]:
            return _find_sites_to_open(recorded, original, detached)
    if unread:
        _report_unread(unread, runner.segment_length)
    return set()


def _find_sites_to_open(
    recorded: RecordedPass, boundaries: dict[int, _Boundary], detached: list[tuple[int, str]]
) -> set[Site]:
    def is_whole_state_detached(index: int) -> bool:
        producer, consumer = recorded.segments[index - 1 : index + 1]
        cotangents = recorded.loss_cotangents[index]
        return not any(
            _has_derivative(name, producer, consumer, cotangents) for name in producer.outputs
        )

    def is_connected() -> bool:
        return all(boundaries[index].has_derivative(name) for index, name in detached)

    is_whole = all(is_whole_state_detached(index) for index, _ in detached)
    if is_whole and (sites := find_truncation_sites(recorded.runner, is_connected)):
        return sites
    index, name = detached[0]
    reason = (
        "in a way that cannot be undone unambiguously"
        if is_whole
        else "but not the rest of the state"
    )
    raise InputError(
        f"step detaches the state {name!r} before step {index * recorded.runner.segment_length}, "
        f"{reason}, so even the full gradient would be truncated; let the rule truncate (chunk:K "
        "or cut:), or write tv.stop(...) if it is part of the model"
    )


def _report_unread(names: list[str], segment_length: int) -> None:
    message = f"step returns the state {', '.join(map(repr, names))} but never reads it"
    remedy = "pass it on to the layer, or leave it out of the state if it is only an output"
    if segment_length > 1:
        raise InputError(
            f"{message}, so with every={segment_length} the forward pass may restart at each call, "
            f"and the full gradient would not be the model's; {remedy}"
        )
    # With one step per call, the case is the model that the user's own loop runs.
    package_directory = str(Path(__file__).parents[2])
    warnings.warn(f"{message}; {remedy}", skip_file_prefixes=(package_directory,), stacklevel=2)


def _find_candidates(recorded: RecordedPass) -> tuple[dict[int, set[str]], set[str]]:
    """Return the leaves to probe by segment index, and those that never receive a cotangent."""
    indices_by_name, with_cotangent = defaultdict(list), set()
    for index, cotangents in islice(enumerate(recorded.full_cotangents), 1, None):
        producer = recorded.segments[index - 1]
        detached = producer.find_detached_outputs()
        # This includes NumPy arrays and floats, which carry no derivative in another framework.
        for name in get_float_leaves(producer.output_state):
            has_cotangent = name in cotangents and cotangents[name].any()
            if has_cotangent:
                with_cotangent.add(name)
            if name in detached or not has_cotangent:
                indices_by_name[name].append(index)
    candidates = defaultdict(set)
    for name, indices in indices_by_name.items():
        for position in np.linspace(0, len(indices) - 1, _MAX_PROBE_COUNT).astype(int):
            index = indices[position]
            producer, consumer = recorded.segments[index - 1 : index + 1]
            with recorded.backward_context():
                if _has_derivative(name, producer, consumer, recorded.loss_cotangents[index]):
                    with_cotangent.add(name)
                else:
                    candidates[index].add(name)
    return dict(candidates), indices_by_name.keys() - with_cotangent


def _has_derivative(
    name: str, producer: StepRecord, consumer: StepRecord, loss_cotangents: Arrays
) -> bool:
    """Return whether a cotangent passes from the consumer, through the leaf, into the producer."""
    if name not in producer.outputs:
        return False
    produced = producer.compute_vjp(_make_cotangents(producer, [name]))
    consumed = consumer.compute_vjp(_make_cotangents(consumer, consumer.outputs))
    incoming = (entry[name] for entry in (consumed.cotangents, loss_cotangents) if name in entry)
    outgoing = *produced.gradient.values(), *produced.cotangents.values()
    return has_nonzero(outgoing) and has_nonzero(incoming)


def _run_to_boundaries(runner: StepRunner, indices: Collection[int]) -> dict[int, _Boundary]:
    """Run the step up to each of these segments."""
    inputs = {}
    for index, record in enumerate(islice(runner.run_segments(), max(indices) + 1)):
        if index in indices or index + 1 in indices:
            inputs[index] = record.output_state, runner.get_random_state()
    return {index: _Boundary(runner, index, inputs) for index in indices}


def _make_noise(template: Any) -> Any:
    return np.random.default_rng(0).uniform(0.5, 1.5, np.shape(template))


def _make_cotangents(record: StepRecord, names: Collection[str]) -> Arrays:
    outputs = {name: detach_array(record.outputs[name]) for name in names}
    return {name: convert_like(output, _make_noise(output)) for name, output in outputs.items()}


def _perturb_array(array: Any, sign: int) -> Any:
    values, step_size = to_numpy(array), (get_epsilon(array) or 0) ** 0.5
    scale = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    return convert_like(array, values + sign * step_size * scale * _make_noise(array))


def _find_changed(first_tree: Any, second_tree: Any) -> set[str]:
    """Ignore a change by an integer: a spike or a discrete choice has no derivative to lose."""
    first, second = extract_float_leaves(first_tree), extract_float_leaves(second_tree)
    changes = {
        name: second[name] - first[name]
        for name in first.keys() & second.keys()
        if first[name].shape == second[name].shape
    }
    return {name for name, change in changes.items() if (abs(change - change.round()) > 0).any()}


class _Boundary:
    """Probes the state between segment `index` and the segment before it."""

    def __init__(
        self, runner: StepRunner, index: int, inputs: dict[int, tuple[Any, RandomState]]
    ) -> None:
        self._runner, self._index, self._inputs = runner, index, inputs
        self.state = inputs[index][0]
        self._leaves = get_float_leaves(self.state)

    def _rerun_segment(self, index: int, changes: Arrays) -> StepRecord:
        state, random_state = self._inputs[index]
        random_state.restore_generators()
        state = Tree(state, "h").replace_leaves(changes)
        return self._runner.run_segment(index, state, may_compile=False)

    def _compute_results(self, changes: Arrays, excluded: str | None = None) -> Any:
        record = self._rerun_segment(self._index, changes)
        state = get_float_leaves(record.output_state)
        return {name: leaf for name, leaf in state.items() if name != excluded}, record.loss

    def is_read(self, name: str) -> bool:
        """Return whether a large change has any effect, even through an argmax or a threshold."""
        leaf = self._leaves[name]
        values, expected = to_numpy(leaf), extract_float_leaves(self._compute_results({}))
        for changed in (np.roll(values, 1), values * _make_noise(values) / 8, values * 8):
            actual = extract_float_leaves(
                self._compute_results({name: convert_like(leaf, changed)})
            )
            if not all(np.array_equal(expected[n], actual.get(n, []), True) for n in expected):
                return True
        return False

    def is_detached(self, name: str) -> bool:
        """Return whether the leaf has an effect, but no derivative even if `tv.stop` is ignored."""
        if not self._has_smooth_effect(name):
            return False
        with override_stop(lambda value: value), self._runner.autodiff.backend.disable_jit():
            return not self.has_derivative(name)

    def has_derivative(self, name: str) -> bool:
        producer = self._rerun_segment(self._index - 1, {})
        consumer = self._rerun_segment(self._index, {})
        if name not in producer.outputs:
            raise InputError(
                f"step converts the state {name!r} to {type(self._leaves[name]).__name__} before "
                f"step {self._index * self._runner.segment_length}, so even the full gradient "
                "would be truncated; return the framework's own array, without .numpy(), .item() "
                "or .tolist()"
            )
        loss_vjp = consumer.compute_loss_vjp()
        return _has_derivative(name, producer, consumer, loss_vjp.cotangents if loss_vjp else {})

    def _has_smooth_effect(self, name: str) -> bool:
        """Perturb in both directions, because one direction may cross a discontinuity."""
        expected = self._compute_results({}, name)
        changes = ({name: _perturb_array(self._leaves[name], sign)} for sign in (1, -1))
        return all(
            _find_changed(expected, self._compute_results(change, name)) for change in changes
        )


def validate_no_constants(recorded: RecordedPass) -> None:
    """Raise for a constant leaf: a training loop may detach it at a chunk's end, or leave it."""
    first, *later = recorded.segments
    if not later:
        return
    # A state whose leaves change is a growing cache, where each entry is constant once written.
    has_fixed_leaves = all(record.outputs.keys() == first.outputs.keys() for record in later)
    for name in first.outputs if has_fixed_leaves else first.inputs:
        is_used = name in recorded.full_cotangents[1] and recorded.full_cotangents[1][name].any()
        if not (is_used and all(_is_identity(recorded, record, name) for record in later)):
            continue
        if has_nonzero(recorded.run_backward_pass([{}, _make_cotangents(first, [name])]).values()):
            raise InputError(
                f"step carries the state {name!r} unchanged, and it depends on the weights, as an "
                "encoder's output does. If your loop leaves it attached, take it out of the state: "
                "let step read it from outside, or compute it from params. If your loop detaches "
                "it with the rest of the state, pass cut_constants=True"
            )


def _is_identity(recorded: RecordedPass, record: StepRecord, name: str) -> bool:
    """Return whether the segment passes on the leaf's value, and passes back its cotangent."""
    if name not in record.inputs or name not in record.outputs:
        return False
    if not np.array_equal(to_numpy(record.inputs[name]), to_numpy(record.outputs[name])):
        return False
    cotangents = _make_cotangents(record, [name])
    with recorded.backward_context():
        returned = record.compute_vjp(cotangents).cotangents
    return name in returned and np.array_equal(to_numpy(returned[name]), to_numpy(cotangents[name]))
