"""NumPy arrays and Python numbers. autograd is loaded only to differentiate them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import autograd.numpy as anp
lazy from autograd import make_vjp
lazy from autograd.builtins import dict as traced_dict
lazy from autograd.builtins import tuple as traced_tuple

from tbp_verify.backends.arrays import copy_array
from tbp_verify.backends.autodiff import Autodiff, Step, StepRecord
from tbp_verify.backends.functional import (
    FunctionalStepRecord,
    call_step,
    get_differentiable_leaves,
)
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.protocol import (
    ArrayFunction,
    Arrays,
    Backend,
    CotangentFactory,
    GeneratorHandle,
)
from tbp_verify.core.trees import Tree
lazy from tbp_verify.backends.autograd_internals import getval


class AutogradAutodiff(Autodiff):
    """Records a step that is written with `autograd.numpy`."""

    def __init__(self, backend: Backend, parameters: Parameters) -> None:
        super().__init__(backend, parameters)
        self.weights = {name: np.array(weight) for name, weight in self.weights.items()}

    def record_step(
        self, step: Step, state: Any, data: tuple[Any, ...], *, may_compile: bool = False
    ) -> StepRecord:
        primals, output_states = (self.weights, get_differentiable_leaves(state)), []

        def trace_step(arguments: Any) -> Any:
            weights, inputs = map(_unpack_traced_dict, arguments, primals, strict=True)
            state_copy = Tree(state, "h").map_leaves(copy_array)
            output_state, loss = call_step(step, self.parameters, weights, state_copy, inputs, data)
            output_states.append(Tree(output_state, "h").map_leaves(getval))
            return traced_tuple((traced_dict(get_differentiable_leaves(output_state)), loss))

        vjp, (_, loss) = _make_silent_vjp(trace_step, primals)
        return FunctionalStepRecord(
            state,
            output_states[0],
            loss,
            self.weights,
            lambda cotangents, loss_cotangent: vjp(traced_tuple((cotangents, loss_cotangent))),
            lambda function, zeros, cotangents: _make_silent_vjp(function, zeros)[0](cotangents),
        )


class NumpyBackend(Backend):
    """The default backend, which also handles every value that is not an array."""

    xp = np  # NumPy implements the standard itself, and the wrapper would slow down every import
    autodiff_class = AutogradAutodiff
    generator_types = (np.random.RandomState,)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def convert_like(self, template: Any, values: Any, use_float64: bool = False) -> Any:
        if isinstance(template, np.ndarray):
            return np.array(values, None if use_float64 else template.dtype).view(type(template))
        if use_float64 and isinstance(template, np.generic):
            return np.asarray(values)[()]
        return type(template)(values)

    def detach_array(self, array: Any) -> Any:
        return getval(array)

    def compute_vjp(
        self,
        function: ArrayFunction,
        inputs: Arrays,
        make_cotangent: CotangentFactory,
        create_graph: bool = False,
    ) -> tuple[Arrays, Arrays]:
        def trace_function(traced_inputs: Any) -> Any:
            return traced_dict(function(_unpack_traced_dict(traced_inputs, inputs)))

        vjp, traced_outputs = make_vjp(trace_function)(traced_dict(inputs))
        outputs = _unpack_traced_dict(traced_outputs, traced_outputs)
        gradients = vjp({name: make_cotangent(name, outputs[name]).conjugate() for name in outputs})
        return outputs, {name: anp.conj(gradients[name]) for name in inputs}

    def get_global_generators(self) -> list[GeneratorHandle]:
        return [GeneratorHandle(np.random.get_state, np.random.set_state)]

    def seed_global_generators(self, seed: int) -> None:
        np.random.seed(seed % 2**32)  # noqa: NPY002


def _make_silent_vjp(function: Callable[[Any], Any], primals: Any) -> Any:
    with warnings.catch_warnings():
        # A step may have no loss, or no state.
        warnings.filterwarnings("ignore", "Output seems independent of input")
        return make_vjp(function)(primals)


def _unpack_traced_dict(traced: Any, names: Arrays) -> Arrays:
    """Convert a traced dict to a plain dict of traced arrays."""
    return {name: traced[name] for name in names}
