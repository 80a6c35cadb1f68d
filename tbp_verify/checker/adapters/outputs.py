"""Turns a function with any outputs into a loss: their inner product with random cotangents."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tbp_verify.backends.arrays import (
    are_values_equal,
    convert_like,
    copy_detached,
    describe_value,
    detach_array,
    get_epsilon,
    is_complex,
    to_numpy,
)
from tbp_verify.backends.protocol import ArrayFunction, Arrays
from tbp_verify.backends.registry import get_backend, select_backend
from tbp_verify.backends.sequences import TimeAxis, expand_time_axis, index_along_axis, is_scalar
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.results import Overwritten, UserCodeError
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree


class TimedInputs:
    """The time axis of each input of `gradcheck`. Without `time_axis`, there is one step."""

    def __init__(self, inputs: tuple[Any, ...], time_axis: TimeAxis, multiple_of: int) -> None:
        if time_axis is None and multiple_of != 1:
            raise InputError(f"multiple_of={multiple_of!r} counts steps, so it needs time_axis")
        self.steps = 1 if time_axis is None else SequenceData(inputs, time_axis, multiple_of).steps
        self._axes = expand_time_axis(time_axis, len(inputs))

    def slice_prefix(self, inputs: tuple[Any, ...], steps: int) -> list[Any]:
        """Return the first `steps` steps as differentiable slices, contiguous for kernels."""

        def slice_leaf(axis: int, leaf: Any) -> Any:
            if is_scalar(leaf):
                return leaf
            prefix = index_along_axis(leaf, axis % leaf.ndim, slice(steps))
            return get_backend(prefix).make_contiguous(prefix)

        return [
            item
            if axis is None or steps == self.steps
            else Tree(item, "").map_leaves(partial(slice_leaf, axis))
            for item, axis in zip(inputs, self._axes, strict=True)
        ]


class OutputsAsLoss:
    """Provides `compute_loss_and_gradient` as the checker's `fn`, and its forward pass alone.

    With `order=2` the outputs are the gradients of `f`, and so on for higher orders.

    Attributes:
        nondifferentiable_outputs: The outputs for which `requires_grad` is false.
        overwritten: What the first backward pass, in the user's own dtypes, wrote to.
    """

    def __init__(
        self, f: Callable[..., Any], inputs: TimedInputs, trained: list[str], order: int, seed: int
    ) -> None:
        self._f, self._inputs, self._trained = f, inputs, trained
        self._order, self._seed = order, seed
        self._cotangents: dict[tuple[str, tuple[int, ...], int], Array] = {}
        self.nondifferentiable_outputs: list[str] = []
        self.overwritten: Overwritten | None = None

    @contextmanager
    def redraw_cotangents(self) -> Iterator[None]:
        """Temporarily use independent random cotangents."""
        self._seed += 1
        try:
            yield
        finally:
            self._seed -= 1

    def _get_cotangent_values(self, name: str, output: Any) -> Array:
        """Return entries of magnitude 0.5 or more that the output's dtype represents exactly."""
        shape = tuple(np.shape(output))
        if (key := (name, shape, self._seed)) not in self._cotangents:
            rng = np.random.default_rng((self._seed, zlib.crc32(name.encode())))
            real, imaginary = rng.uniform(-1, 1, (2, *shape))
            values = real + np.copysign(0.5, real) + (1j * imaginary if is_complex(output) else 0)
            self._cotangents[key] = to_numpy(convert_like(output, values))
        return self._cotangents[key]

    def _make_cotangent(self, name: str, output: Any) -> Any:
        output = detach_array(output)
        return convert_like(output, self._get_cotangent_values(name, output))

    def _compute_outputs(self, inputs: Tree, steps: int, order: int, primals: Arrays) -> Arrays:
        if order > 1:
            function = partial(self._compute_outputs, inputs, steps, order - 1)
            backend = select_backend(primals.values())
            _, grads = backend.compute_vjp(
                function, primals, self._make_cotangent, create_graph=True
            )
            return {f"gradient of {name}": grad for name, grad in grads.items() if grad is not None}
        returned = self._f(*self._inputs.slice_prefix(inputs.replace_leaves(primals), steps))
        leaves = Tree(returned, "0").leaves
        outputs = {name: leaf for name, leaf in leaves.items() if get_epsilon(detach_array(leaf))}
        if not outputs:
            raise UserCodeError(f"f must return arrays of floats, not {describe_value(returned)}")
        traced = {n: output for n, output in outputs.items() if getattr(output, "requires_grad", 0)}
        self.nondifferentiable_outputs = [name for name in outputs if traced and name not in traced]
        return traced or outputs

    def _project_outputs(self, outputs: Arrays) -> float:
        """Return the loss. An entry of minus infinity, such as a masked logit, is a constant."""
        terms = []
        for name, output in outputs.items():
            values, cotangent = to_numpy(output), self._get_cotangent_values(name, output)
            terms.append(float(np.vdot(cotangent, np.where(values == -np.inf, 0, values)).real))
        return sum(terms)

    def _bind_inputs(self, inputs: Any, steps: range) -> tuple[ArrayFunction, Arrays]:
        """Return the outputs as a function of the trained inputs, and those inputs."""
        tree = Tree(inputs, "")
        primals = {name: tree.leaves[name] for name in self._trained}
        return partial(self._compute_outputs, tree, len(steps), self._order), primals

    def compute_loss(self, inputs: Any, steps: range) -> tuple[float, None]:
        """Return the loss on the first `len(steps)` steps, and None for the gradient."""
        function, primals = self._bind_inputs(inputs, steps)
        return self._project_outputs(function(primals)), None

    def compute_loss_and_gradient(self, inputs: Any, steps: range) -> tuple[float, Arrays]:
        """Return the loss on the first `len(steps)` steps, and its gradient."""
        function, primals = self._bind_inputs(inputs, steps)
        compute_vjp = partial(select_backend(primals.values()).compute_vjp, function, primals)
        if self.overwritten is None:
            outputs, grads = self._compute_monitored_vjp(compute_vjp, inputs)
        else:
            outputs, grads = compute_vjp(self._make_cotangent)
        return self._project_outputs(outputs), grads

    def _compute_monitored_vjp(
        self, compute_vjp: Callable[..., tuple[Arrays, Arrays]], inputs: Any
    ) -> tuple[Arrays, Arrays]:
        """Set `overwritten` by comparing values, since a kernel can bypass version counters."""
        leaves = {
            name: leaf
            for name, leaf in Tree(inputs, "").leaves.items()
            if get_epsilon(leaf) and get_backend(leaf).has_mutable_arrays
        }
        cotangents: Arrays = {}
        saved: Arrays = {}

        def make_cotangent(name: str, output: Any) -> Any:
            if not cotangents:  # after the forward pass, which is allowed to update a buffer
                saved.update({key: copy_detached(leaf) for key, leaf in leaves.items()})
            cotangents[name] = self._make_cotangent(name, output)
            return cotangents[name]

        outputs, grads = compute_vjp(make_cotangent)
        expected = {name: self._make_cotangent(name, outputs[name]) for name in cotangents}
        self.overwritten = Overwritten(
            _find_changed(expected, cotangents), _find_changed(saved, leaves)
        )
        return outputs, grads


def _find_changed(expected: Arrays, actual: Arrays) -> list[str]:
    return [name for name in expected if not are_values_equal(expected[name], actual[name])]
