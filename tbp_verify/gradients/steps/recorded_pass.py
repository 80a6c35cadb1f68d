"""Backward passes through a recording, in the framework's own arrays.

In a list of cotangents, entry n belongs to the input state of segment n.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import numpy as np

from tbp_verify.backends.arrays import get_epsilon, to_numpy
from tbp_verify.backends.protocol import Arrays
from tbp_verify.backends.user_errors import wrap_user_errors
from tbp_verify.core.arrays import FLOAT64_EPSILON, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.steps.recording import Recording
from tbp_verify.gradients.steps.runner import StepRunner

# From a segment's index and its input cotangents, to the cotangents that pass the boundary.
type BoundaryTransform = Callable[[int, Arrays], Arrays]

# Scaling by a power of two changes no rounding, even in half precision inside the step.
EXACT_FACTOR = 4
_GRAPH_BYTES_PER_STATE_BYTE = 16
_BYTES_PER_SEGMENT = 30_000


def keep_cotangents(_: int, cotangents: Arrays) -> Arrays:
    """Return `cotangents` unchanged. This is the `BoundaryTransform` of the full gradient."""
    return cotangents


def scale_arrays(arrays: Arrays, factor: float) -> Arrays:
    """Multiply each array by `factor`."""
    return {name: array * factor for name, array in arrays.items()}


def add_arrays(first: Arrays, second: Arrays) -> Arrays:
    """Add arrays by name. A missing entry is zero."""
    return first | second | {name: first[name] + second[name] for name in first if name in second}


class RecordedPass:
    """A recording and its untruncated backward pass.

    Attributes:
        epsilon: The largest machine epsilon of the weights and the state.
        full_gradient: The full gradient, without `recording.direct_gradient`.
        full_cotangents: The cotangents of the full gradient.
    """

    def __init__(self, runner: StepRunner, recording: Recording) -> None:
        self.runner, self.autodiff, self.recording = runner, runner.autodiff, recording
        self.segments, self.loss_cotangents = recording.segments, recording.loss_cotangents
        states = (*record.outputs.values() for record in self.segments[:2])
        arrays = *self.autodiff.weights.values(), *states
        self.epsilon = max(get_epsilon(array) or FLOAT64_EPSILON for array in arrays)
        self.full_gradient, self.full_cotangents = self.trace_backward_pass(keep_cotangents)

    @contextmanager
    def backward_context(self) -> Iterator[None]:
        """Apply the copied model, and report an exception as one from the step's backward pass."""
        with self.autodiff.backward_context(), wrap_user_errors("the backward pass of step"):
            yield

    def sum_to_numpy(self, *gradients: Arrays) -> Blocks:
        """Copy `gradients` to the host, and return their float64 sum with a block per weight."""
        blocks = {}
        for name, weight in self.autodiff.weights.items():
            terms = [to_numpy(gradient[name]) for gradient in gradients if name in gradient]
            blocks[name] = sum(terms[1:], terms[0]) if terms else 0 * to_numpy(weight)
        return blocks

    def run_backward_pass(
        self,
        injected: Sequence[Arrays],
        transform: BoundaryTransform = keep_cotangents,
        start: int = 0,
    ) -> Arrays:
        """Backpropagate cotangents across segments.

        Args:
            injected: The cotangents to add at segments `start`, `start + 1`, and so on.
            transform: Applied to the cotangents at each boundary.
            start: The segment at which to stop. With 0, the pass continues into the initial state.

        Returns:
            The gradient of the weights.
        """
        total: Arrays = {}
        carried: Arrays = {}
        with self.backward_context():
            for index in reversed(range(start, start + len(injected))):
                cotangents = transform(index, add_arrays(injected[index - start], carried))
                carried = {}
                if cotangents and (index > start or not start):
                    producer = self.segments[index - 1] if index else self.recording.initial_record
                    gradient, carried = producer.compute_vjp(cotangents)
                    self.autodiff.accumulate_gradient(total, gradient)
        return total

    def trace_backward_pass(self, transform: BoundaryTransform) -> tuple[Arrays, list[Arrays]]:
        """Backpropagate all losses, and also return the cotangents that `transform` receives."""
        received = []

        def record_and_transform(index: int, cotangents: Arrays) -> Arrays:
            received.append(cotangents)
            return transform(index, cotangents)

        return self.run_backward_pass(self.loss_cotangents, record_and_transform), received[::-1]

    def is_intact(self) -> bool:
        """Return whether the graph is linear, and still gives the recorded gradient."""
        with suppress(InputError):  # the framework detects some writes to a saved tensor itself
            return self.autodiff.has_recorded_weights() and self._is_homogeneous(self.epsilon)
        return False

    def validate_linearity(self) -> None:
        """Raise `InputError` unless scaling the cotangents scales the gradient."""
        if not self._is_homogeneous(self.epsilon**0.5):
            raise InputError(
                "the backward pass of step is not linear in its cotangent, as when it clips or "
                "adds noise, so the gradient is not a sum over paths; disable that to measure"
            )

    def _is_homogeneous(self, tolerance: float) -> bool:
        scaled = [scale_arrays(cotangents, EXACT_FACTOR) for cotangents in self.loss_cotangents]
        return self.is_scaled_full(self.sum_to_numpy(self.run_backward_pass(scaled)), tolerance)

    @np.errstate(all="ignore")
    def is_scaled_full(self, actual: Blocks, tolerance: float) -> bool:
        """Return whether `actual` is `EXACT_FACTOR` times `full_gradient`, or overflows."""
        expected = flatten_blocks(self.sum_to_numpy(self.full_gradient), actual)
        difference = compute_norm(flatten_blocks(actual, actual) / EXACT_FACTOR - expected)
        return difference == math.inf or not difference > tolerance * compute_norm(expected)

    @cached_property
    def estimated_bytes(self) -> int:
        """An estimate of the memory that the graph and the two gradients hold."""
        state_bytes = sum(leaf.nbytes for leaf in self.segments[-1].outputs.values())
        graph_bytes = _GRAPH_BYTES_PER_STATE_BYTE * state_bytes * self.runner.data.steps
        weight_bytes = sum(weight.nbytes for weight in self.autodiff.weights.values())
        return int(graph_bytes + _BYTES_PER_SEGMENT * len(self.segments) + 2 * weight_bytes)
