"""The part of a backend that records calls of a user's step, and differentiates them.

In a dict of gradients, cotangents or tangents, a missing entry is zero.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

import numpy as np

from tbp_verify.backends.arrays import copy_array, describe_value, get_epsilon, is_complex
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.protocol import Arrays, Backend, GeneratorHandle
from tbp_verify.backends.registry import select_backend
from tbp_verify.core.errors import InputError
from tbp_verify.core.heap import HeapTrimmer
lazy from tbp_verify.backends.autograd_internals import getval

Step = Callable[..., Any]
# From each record's output cotangents, to the summed gradient and each record's input cotangents.
type BatchedVjp = Callable[[Sequence[Arrays]], tuple[Arrays, list[Arrays]]]


class VjpResult(NamedTuple):
    """The gradient of the weights, and the cotangents of the input state."""

    gradient: Arrays
    cotangents: Arrays


class StepRecord(ABC):
    """One call of the step, detached from the calls before it.

    Attributes:
        input_state: The state that the call received.
        output_state: The state that it returned.
        loss: The loss that it returned.
        inputs: The differentiable leaves of `input_state`.
        outputs: The differentiable leaves of `output_state`.
    """

    input_state: Any
    output_state: Any
    loss: Any
    inputs: Arrays
    outputs: Arrays

    @abstractmethod
    def compute_loss_vjp(self) -> VjpResult | None:
        """Differentiate the loss, or return None if it has no gradient. Call this at most once."""

    @abstractmethod
    def compute_vjp(self, cotangents: Arrays) -> VjpResult:
        """Backpropagate the `cotangents` of the outputs."""

    @abstractmethod
    def compute_jvp(self, weight_tangents: Arrays, input_tangents: Arrays) -> Arrays:
        """Return the tangents of the outputs. This is the transpose of `compute_vjp`."""

    def find_detached_outputs(self) -> Collection[str]:
        """Return a superset of the outputs that have no derivative."""
        return [
            name
            for name, output in self.outputs.items()
            if not has_nonzero(self.compute_vjp({name: output * 0 + 1}).cotangents.values())
        ]


class GraphInspector:
    """Follows the graphs of one pass into earlier calls, and into values from before the pass.

    This base class suits a functional framework, in which a call's graph ends at its arguments.

    Attributes:
        positions: The graph position, which increases with each operation, at the start of the
            pass and after each record.
        first_uses: The earliest position at which the graphs use each leaf array, by its `id`.
    """

    def __init__(self) -> None:
        self.positions = [0]
        self.first_uses: dict[int, int] = {}

    def inspect_record(self, record: StepRecord, shared_nodes: set[Any]) -> bool:
        """Add the latest record, starting with that of the initial state.

        Args:
            record: A record whose loss has not yet been differentiated.
            shared_nodes: A set, initially empty, that caches the nodes which records share.

        Returns:
            Whether its graph includes an earlier call's. The first call is exempt, because it may
            cache a value that all later calls use.
        """
        return False

    def find_used(self, arrays: Arrays, before: float = math.inf) -> list[str]:
        """Return the names of the `arrays` that the graphs use before the position `before`."""
        return [n for n, array in arrays.items() if self.first_uses.get(id(array), before) < before]


class Autodiff(ABC):
    """Records steps at a copy of the user's weights.

    Attributes:
        weights: The arrays with respect to which records are differentiated.
        conjugates_gradient: Whether a record's gradient for x + iy is d/dx - i d/dy.
    """

    conjugates_gradient = True
    inspector_class = GraphInspector

    def __init__(self, backend: Backend, parameters: Parameters) -> None:
        self.backend, self.parameters = backend, parameters
        self.weights: Arrays = dict(parameters.trained)
        self.weight_count = sum(math.prod(np.shape(weight)) for weight in self.weights.values())
        self._heap_trimmer = HeapTrimmer()

    @property
    def recorded_weights(self) -> Arrays:
        """The values that the weights had when they were copied."""
        return self.weights

    @abstractmethod
    def record_step(
        self, step: Step, state: Any, data: tuple[Any, ...], *, may_compile: bool = False
    ) -> StepRecord:
        """Call `step(params, state, *data)`."""

    def forward_context(self) -> AbstractContextManager[None]:
        """Return a context in which the user's model is as it was when it was copied."""
        return nullcontext()

    def backward_context(self) -> AbstractContextManager[None]:
        """Return the part of `forward_context` that a backward pass needs."""
        return nullcontext()

    def get_generators(self) -> list[GeneratorHandle]:
        """Return the random generators that the model owns."""
        return []

    def log_random_operations(self) -> AbstractContextManager[list[str]]:
        """Return a context whose list receives a line for each draw from a global generator."""
        return nullcontext([])

    def find_changed_attributes(self) -> list[str]:
        """Return the names of the model's attributes that the current forward pass has changed."""
        return []

    def has_recorded_weights(self) -> bool:
        """Return whether the arrays in a recorded graph still hold `recorded_weights`."""
        return True

    def copy_params(self) -> Any:
        """Return `params` with the recorded weights. Valid inside `backward_context()`."""
        copies = {name: copy_array(weight) for name, weight in self.weights.items()}
        return self.parameters.replace_trained(copies)

    def clear_compiled(self) -> None:  # noqa: B027
        """Discard compiled steps, which hold the outer values that they read when traced."""

    def enable_double_backward(self) -> AbstractContextManager[None]:
        """Return a context that selects kernels whose backward pass is itself differentiable."""
        return nullcontext()

    @contextmanager
    def override_weights(self, weights: Arrays) -> Iterator[None]:
        """Temporarily record steps at other `weights`."""
        original_weights, self.weights = self.weights, weights
        try:
            yield
        finally:
            self.weights = original_weights

    def accumulate_gradient(self, total: Arrays, gradient: Arrays) -> None:
        """Add `gradient` to `total` in place."""
        self._heap_trimmer.record_allocation(np.float32().nbytes * self.weight_count)
        for name, block in gradient.items():
            if name in total:
                total[name] += block
            else:
                total[name] = self.backend.make_accumulator(block)

    def compute_step_vjps(
        self, records: Sequence[StepRecord], cotangents: Sequence[Arrays]
    ) -> tuple[Arrays, list[Arrays]]:
        """Backpropagate through each record separately, as `BatchedVjp` describes."""
        total: Arrays = {}
        input_cotangents = []
        for record, entry in zip(records, cotangents, strict=True):
            result = record.compute_vjp(entry) if entry else VjpResult({}, {})
            self.accumulate_gradient(total, result.gradient)
            input_cotangents.append(result.cotangents)
        return total, input_cotangents

    def make_batched_vjp(
        self, step: Step, records: Sequence[StepRecord], data: Sequence[tuple[Any, ...]]
    ) -> BatchedVjp | None:
        """Return a faster `compute_step_vjps` for `records`, or None. The caller must verify it."""
        return None


def create_autodiff(parameters: Parameters, other_arrays: Collection[Any] = ()) -> Autodiff:
    """Return the `Autodiff` of the framework that the parameters, or else the other arrays, use."""
    backend = select_backend(parameters.trained.values(), other_arrays)
    return cast(Autodiff, backend.autodiff_class(backend, parameters))


def has_nonzero(arrays: Iterable[Any]) -> bool:
    """Return whether any of `arrays` has a nonzero entry."""
    return any(bool(array.any()) for array in arrays)


def parse_step_result(result: Any) -> tuple[Any, Any]:
    """Validate and return the state and the loss that a step returned. A loss of None is zero."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(
            f"step must return (state, loss), but it returned {describe_value(result)}"
        )
    state, loss = result
    if loss is None or isinstance(loss, int | float):
        return state, float(loss or 0)
    value = getval(loss)
    if not get_epsilon(value) or np.prod(np.shape(value)) != 1 or is_complex(value):
        raise InputError(
            "step must return (state, loss) with the loss as one real number, not "
            f"{describe_value(value)}; sum or average it over the batch"
        )
    return state, loss.sum()
