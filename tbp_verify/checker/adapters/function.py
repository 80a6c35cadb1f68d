"""Wraps the user's `fn` as a function of named blocks and of a sequence length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import (
    are_values_equal,
    describe_value,
    get_dtype_name,
    get_epsilon,
    to_numpy,
)
from tbp_verify.backends.registry import configure_backends, get_backend
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.results import (
    UserCodeError,
    parse_gradients,
    parse_loss,
    unpack_pair,
)
from tbp_verify.checker.adapters.tolerance import Tolerance
from tbp_verify.checker.adapters.weights import Weights
from tbp_verify.core.arrays import FLOAT64_EPSILON, Blocks
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.trees import Tree

_CONTRACT = "fn must return (loss, grads)"


class LossAndGradient(NamedTuple):
    """The result of one call of `fn`."""

    loss: float
    gradient: Blocks  # with respect to x + iy it is d/dx + i d/dy, in every framework
    none_blocks: tuple[str, ...]  # the blocks whose gradient was None, which is taken as zero

    def conjugate_gradient(self) -> LossAndGradient:
        """Return the result under the other convention for complex gradients."""
        gradient = {name: np.asarray(block.conj()) for name, block in self.gradient.items()}
        return self._replace(gradient=gradient)


class Objective(NamedTuple):
    """A function of the weights, whose derivative at the base point is the expected gradient."""

    evaluate: Callable[[Blocks], float]
    base_value: float | None = None  # its value at the base point, unless it is fn's own loss


Reference = Callable[[Blocks, int], Objective]  # takes the base point and the length


class UserFunction:
    """Calls `fn` on copies of its arguments, and copies its results.

    `on_call` runs before every call. `forward`, if given, is `fn` without the backward pass.

    Attributes:
        is_order_sensitive: Whether the order of the steps is known to affect the loss.
        use_float64: Whether floats of a lower precision are passed as float64.
        original_dtype: The lowest precision that `fn` uses on the user's own arguments.
        initial_result: The result at the user's weights, in their dtypes.
        overwritten_arguments: The arguments that this first call changed in place.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        weights: Weights,
        data: SequenceData,
        on_call: Callable[[], Any],
        forward: Callable[..., Any] | None,
        name: str,
        tolerance: Tolerance,
    ) -> None:
        if not callable(fn):
            raise InputError(
                f"fn must be a function, not {describe_value(fn)}; pass "
                "fn(params, *data) -> (loss, grads)"
            )
        self._fn = self._original_fn = fn
        self._forward, self._on_call = forward or fn, on_call
        self.weights, self.data, self.name, self.tolerance = weights, data, name, tolerance
        self.initial_blocks = weights.initial_blocks
        self.is_order_sensitive, self.use_float64 = True, False
        self.conjugates_gradient = weights.backend.conjugates_gradient and bool(
            weights.complex_names
        )
        self._shortest_call = data.steps, data  # of the calls in the original dtypes

        with self.call_context(name, data.steps):
            params = weights.build_params(self.initial_blocks, use_float64=False)
            items = data.copy_prefix(data.steps, use_float64=False)
            leaves = weights.get_trained_leaves(params)
            with weights.backend.observe_operations() as operations:
                returned = fn(params, *data.build_arguments(items))
        epsilons = {get_dtype_name(leaf): get_epsilon(leaf) or 0.0 for leaf in leaves.values()}
        epsilons |= operations.epsilons
        self.original_dtype = max(epsilons, key=epsilons.__getitem__)
        self.original_epsilon = epsilons[self.original_dtype]
        weights.padding_rows = self._infer_padding_rows(self._parse_result(returned)) | {
            name: operations.padding_rows[id(leaf)]
            for name, leaf in leaves.items()
            if id(leaf) in operations.padding_rows
        }
        self.initial_result = self._parse_result(returned)
        self.overwritten_arguments = self._find_overwritten_arguments(params, items)

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the parameters that the user's code currently receives."""
        return FLOAT64_EPSILON if self.use_float64 else self.original_epsilon

    def _infer_padding_rows(self, result: LossAndGradient) -> dict[str, int]:
        """Find each table whose only zero row is indexed by a token, and has a zero gradient."""
        padding_rows = {}
        for name, block in self.initial_blocks.items():
            is_table = block.ndim == 2 and len(block) > 2
            rows = np.flatnonzero(~block.any(axis=1)).tolist() if is_table else []
            if len(rows) == 1 and not result.gradient[name][rows].any() and self._is_token(rows[0]):
                padding_rows[name] = rows[0]
        return padding_rows

    def _is_token(self, token: int) -> bool:
        leaves = Tree(self.data.items, "").leaves.values()
        with suppress(TypeError, ValueError):
            return any((to_numpy(leaf) == token).any() for leaf in leaves if not get_epsilon(leaf))
        return False

    def _find_overwritten_arguments(self, params: Any, items: list[Any]) -> list[str]:
        before = self.initial_blocks | Tree({"data": self.data.items}, "").leaves
        after = self.weights.get_trained_leaves(params) | Tree({"data": items}, "").leaves
        # An immutable array may have been donated, and can then not be read.
        mutable = (name for name in before if get_backend(after.get(name)).has_mutable_arrays)
        return [name for name in mutable if not are_values_equal(before[name], after.get(name))]

    @contextmanager
    def call_context(self, function_name: str, steps: int) -> Iterator[None]:
        """Set the default dtype for the user's code, and wrap its exceptions in `UserCodeError`."""
        self._on_call()
        float64_context = configure_backends(methodcaller("default_to_float64"))
        with float64_context if self.use_float64 else nullcontext():
            try:
                yield
            except UserCodeError:
                raise
            except Exception as error:
                length = f" at T={steps}" if self.data.steps > 1 else ""
                message = f"{function_name} raised {describe_exception(error)}{length}"
                raise UserCodeError(message) from error

    def _call_function(
        self, fn: Callable[..., Any], blocks: Blocks, steps: int, data: SequenceData
    ) -> Any:
        with self.call_context(self.name, steps):
            arguments = data.build_arguments(data.copy_prefix(steps, self.use_float64))
            returned = fn(self.weights.build_params(blocks, self.use_float64), *arguments)
        if not self.use_float64 and steps < self._shortest_call[0]:
            self._shortest_call = steps, data
        return returned

    def _parse_result(self, returned: Any) -> LossAndGradient:
        loss, grads = unpack_pair(returned, _CONTRACT)
        loss, parsed = parse_loss(loss, "fn"), parse_gradients(grads, self.weights)
        gradient = {
            name: np.zeros_like(self.initial_blocks[name]) if block is None else block
            for name, block in parsed.items()
        }
        for name, row in self.weights.padding_rows.items():
            gradient[name][row] = 0
        none_blocks = tuple(name for name, block in parsed.items() if block is None)
        result = LossAndGradient(loss, gradient, none_blocks)
        return result.conjugate_gradient() if self.conjugates_gradient else result

    def compute_loss(self, blocks: Blocks, steps: int, data: SequenceData | None = None) -> float:
        """Return the loss at `blocks` on the first `steps` steps of `data`, or of the user's."""
        returned = self._call_function(self._forward, blocks, steps, data or self.data)
        return parse_loss(unpack_pair(returned, _CONTRACT)[0], "fn")

    def compute_loss_and_gradient(
        self, blocks: Blocks, steps: int, data: SequenceData | None = None
    ) -> LossAndGradient:
        """Return the gradient as well as the result of `compute_loss`."""
        return self._parse_result(self._call_function(self._fn, blocks, steps, data or self.data))

    def make_exact_objective(self, blocks: Blocks, steps: int) -> Objective:
        """Return the loss itself. This method is the `Reference` for full BPTT."""
        return Objective(lambda perturbed: self.compute_loss(perturbed, steps))

    def enable_jit(self) -> None:
        """Compile `fn`. It must be known to be deterministic, as compiling freezes random draws."""
        if self._forward is self._original_fn:
            self._fn = self._forward = self.weights.backend.compile_function(self._fn)

    @contextmanager
    def use_original_dtypes(self) -> Iterator[None]:
        """Temporarily clear `use_float64`."""
        previous, self.use_float64 = self.use_float64, False
        try:
            yield
        finally:
            self.use_float64 = previous

    def reload_initial_weights(self) -> None:
        """Call `fn` at the user's weights, in case it loads its argument into a model."""
        self.use_float64 = False
        with suppress(InputError):
            self._call_function(self._original_fn, self.initial_blocks, *self._shortest_call)
