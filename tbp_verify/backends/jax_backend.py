"""JAX arrays, and compilation with a fallback for code that cannot be traced."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import is_jax_array

from tbp_verify.backends.autodiff import Autodiff, Step, StepRecord
from tbp_verify.backends.functional import (
    FunctionalStepRecord,
    call_step,
    get_differentiable_leaves,
)
from tbp_verify.backends.jax_stops import open_jax_stops
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.protocol import ArrayFunction, Arrays, Backend, CotangentFactory
from tbp_verify.backends.source_locations import Site
from tbp_verify.core.trees import Tree

# Each new shape of the state is compiled again, so a growing state runs faster uncompiled.
_MAX_STEP_COMPILATIONS = 6


class JitWithFallback:
    """Calls `jax.jit(function)` until that fails where `fallback` succeeds, and then `fallback`.

    Tracing fails if `function` branches on a value, or takes anything but arrays.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fallback: Callable[..., Any],
        max_compilations: float = math.inf,
        static_argnums: tuple[int, ...] = (),
    ) -> None:
        self._function, self._fallback = function, fallback
        self._remaining_compilations = max_compilations
        self._compiled = jax.jit(self._trace_function, static_argnums=static_argnums)

    def _trace_function(self, *arguments: Any) -> Any:
        self._remaining_compilations -= 1
        return self._function(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        """Return the result of the compiled function, or else that of `fallback`."""
        if self._remaining_compilations > 0:
            with suppress(Exception):  # `fallback` raises it again if the function is at fault
                return self._compiled(*arguments)
        result = self._fallback(*arguments)
        self._remaining_compilations = 0
        return result


class JaxAutodiff(Autodiff):
    """Records a JAX step. A compiled record keeps no graph, and recomputes it for each VJP."""

    def __init__(self, backend: Backend, parameters: Parameters) -> None:
        super().__init__(backend, parameters)
        # Copies, because a training step may donate the user's arrays.
        self.weights = {name: jnp.array(weight) for name, weight in self.weights.items()}
        self.clear_compiled()

    def clear_compiled(self) -> None:
        self._compiled_step = JitWithFallback(
            self._evaluate_step, self._linearize_step, _MAX_STEP_COMPILATIONS, static_argnums=(0,)
        )
        # JAX caches a trace by function, and each partial object is a new one.
        self._compiled_vjp = jax.jit(partial(self._recompute_vjp), static_argnums=0)

    def record_step(
        self, step: Step, state: Any, data: tuple[Any, ...], *, may_compile: bool = False
    ) -> StepRecord:
        state = Tree(state, "h").map_leaves(
            lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float) else leaf
        )
        arguments = step, self.weights, state, data
        run_step = self._compiled_step if may_compile else self._linearize_step
        output_state, loss, vjp = run_step(*arguments)
        vjp = vjp or partial(self._compiled_vjp, *arguments)
        return FunctionalStepRecord(state, output_state, loss, self.weights, vjp, _transpose_linear)

    def _evaluate_step(self, step: Step, weights: Arrays, state: Any, data: Any) -> Any:
        """Return the output state, the loss, and None in place of a VJP function."""
        return *call_step(step, self.parameters, weights, state, {}, data), None

    def _linearize_step(self, step: Step, weights: Arrays, state: Any, data: Any) -> Any:
        """Return the output state, the loss, and a `StepVjp`."""
        output_trees = []

        def trace_step(weights: Arrays, inputs: Arrays) -> Any:
            output_state, loss = call_step(step, self.parameters, weights, state, inputs, data)
            output_trees.append(tree := Tree(output_state, "h"))
            arrays = {name: leaf for name, leaf in tree.leaves.items() if is_jax_array(leaf)}
            return (get_differentiable_leaves(output_state), jnp.asarray(loss)), arrays

        inputs = get_differentiable_leaves(state)
        (_, loss), vjp, arrays = jax.vjp(trace_step, weights, inputs, has_aux=True)

        def apply_vjp(cotangents: Arrays, loss_cotangent: Any) -> Any:
            return vjp((cotangents, jnp.asarray(loss_cotangent, loss.dtype)))

        return output_trees[0].replace_leaves(arrays), loss, apply_vjp

    def _recompute_vjp(
        self, step: Step, weights: Arrays, state: Any, data: Any, *cotangents: Any
    ) -> Any:
        return self._linearize_step(step, weights, state, data)[2](*cotangents)


class JaxBackend(Backend):
    """JAX, whose arrays are immutable but can be invalidated by donation."""

    xp = jnp
    autodiff_class = JaxAutodiff
    accepts_numpy = True
    conjugates_gradient = True
    has_mutable_arrays = False

    def is_array(self, value: Any) -> bool:
        return is_jax_array(value)

    def convert_like(self, template: Any, values: Any, use_float64: bool = False) -> Any:
        values = np.array(values, None if use_float64 else template.dtype)
        is_committed = not isinstance(template, jax.core.Tracer) and template.committed
        is_float64 = values.dtype in (np.float64, np.complex128)
        with self.default_to_float64() if is_float64 else nullcontext():
            return jax.device_put(values, template.device if is_committed else None)

    def copy_array(self, array: Any) -> Any:
        return self.convert_like(array, array) if _has_numpy_view(array) else array.copy()

    def detach_array(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

    def index_array(self, array: Any, index: Any) -> Any:
        if _has_numpy_view(array):
            return self.convert_like(array, np.asarray(array)[index])
        return array[index]

    def are_equal(self, first: Any, second: Any) -> bool:
        with self.default_to_float64():  # otherwise float64 would be compared as float32
            return super().are_equal(first, second)

    def make_differentiable(self, arrays: Arrays) -> Arrays:
        return {name: jnp.asarray(array) for name, array in arrays.items()}

    def compute_vjp(
        self,
        function: ArrayFunction,
        inputs: Arrays,
        make_cotangent: CotangentFactory,
        create_graph: bool = False,
    ) -> tuple[Arrays, Arrays]:
        outputs, vjp = jax.vjp(function, inputs)
        cotangents = {name: make_cotangent(name, output).conj() for name, output in outputs.items()}
        return outputs, vjp(cotangents)[0]

    def apply_untraced(self, function: Callable[[Any], Any], array: Any) -> Any:
        if not isinstance(array, jax.core.Tracer):
            return super().apply_untraced(function, array)
        # Under vmap, `function` receives the whole batch as one array.
        identity = jax.custom_batching.custom_vmap(lambda value: value)
        identity.def_vmap(
            lambda _, is_batched, batch: (self.apply_untraced(function, batch), is_batched[0])
        )
        return identity(array)

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        is_compiled = isinstance(function, jax.stages.Wrapped)
        return function if is_compiled else JitWithFallback(function, function)

    def disable_jit(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], jax.disable_jit())

    def open_stops(
        self, step: Callable[..., Any], is_open: Callable[[Site], bool]
    ) -> Callable[..., Any]:
        return open_jax_stops(step, is_open)

    def default_to_float64(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], jax.enable_x64(True))

    def capture_default_dtype(self) -> list[Callable[[], None]]:
        is_enabled = jax.config.jax_enable_x64
        return [lambda: jax.config.update("jax_enable_x64", True)] if is_enabled else []


def _has_numpy_view(array: Any) -> bool:
    """Return whether NumPy can read `array` in place, and so save a compilation for each shape.

    A tracer and a random key have no NumPy form, and a weak type would be lost.
    """
    if isinstance(array, jax.core.Tracer) or not isinstance(array.dtype, np.dtype):
        return False
    return not array.weak_type and [device.platform for device in array.devices()] == ["cpu"]


def _transpose_linear(function: Callable[[Arrays], Any], zeros: Arrays, cotangents: Any) -> Arrays:
    # Forward mode is not used, because a custom_vjp does not support it.
    return cast(Arrays, jax.vjp(function, zeros)[1](cotangents)[0])
