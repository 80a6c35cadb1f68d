"""Step records for frameworks that differentiate pure functions, as JAX and autograd do."""

from collections.abc import Callable
from typing import Any

from tbp_verify.backends.arrays import get_epsilon, is_array
from tbp_verify.backends.autodiff import Step, StepRecord, VjpResult, parse_step_result
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.protocol import Arrays
from tbp_verify.backends.registry import get_backend
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.trees import Tree
lazy from tbp_verify.backends.autograd_internals import getval

# From the cotangents of the outputs and of the loss, to the fields of a `VjpResult`.
type StepVjp = Callable[[Arrays, Any], tuple[Arrays, Arrays]]
# `transpose(function, zeros, cotangents)` applies the VJP of a linear function.
type Transpose = Callable[[Callable[[Arrays], Any], Arrays, Any], Arrays]


def get_differentiable_leaves(state: Any) -> Arrays:
    """Return the floating-point arrays of a state, whether or not they are being traced."""
    return {
        name: leaf
        for name, leaf in Tree(state, "h").leaves.items()
        if is_array(value := getval(leaf)) and get_epsilon(value)
    }


def call_step(
    step: Step, parameters: Parameters, weights: Arrays, state: Any, inputs: Arrays, data: Any
) -> tuple[Any, Any]:
    """Call `step` with `weights` substituted in its params, and `inputs` in its state."""
    params = parameters.replace_trained(weights)
    leaves_before = Tree(params, "params").leaves
    result = parse_step_result(step(params, Tree(state, "h").replace_leaves(inputs), *data))
    leaves_after = Tree(params, "params").leaves
    if changed := [n for n, leaf in leaves_after.items() if leaf is not leaves_before.get(n)]:
        raise InputError(
            f"step changes its params ({escape_unprintable(format_list(changed, 4))}), and the "
            "change would be lost; keep counters, keys and statistics in state"
        )
    return result


class FunctionalStepRecord(StepRecord):
    """A record whose derivatives all come from one VJP function."""

    def __init__(
        self,
        input_state: Any,
        output_state: Any,
        loss: Any,
        weights: Arrays,
        vjp: StepVjp,
        transpose: Transpose,
    ) -> None:
        self.input_state, self.output_state, self.loss = input_state, output_state, loss
        self.inputs = get_differentiable_leaves(input_state)
        self.outputs = get_differentiable_leaves(output_state)
        self._weights, self._vjp, self._transpose = weights, vjp, transpose

    def compute_loss_vjp(self) -> VjpResult:
        return VjpResult(*self._vjp(_fill_with_zeros({}, self.outputs), 1.0))

    def compute_vjp(self, cotangents: Arrays) -> VjpResult:
        return VjpResult(*self._vjp(_fill_with_zeros(cotangents, self.outputs), 0.0))

    def compute_jvp(self, weight_tangents: Arrays, input_tangents: Arrays) -> Arrays:
        tangents = (
            _fill_with_zeros(weight_tangents, self._weights),
            _fill_with_zeros(input_tangents, self.inputs),
        )
        zeros = _fill_with_zeros({}, self.outputs)
        return self._transpose(lambda cotangents: self._vjp(cotangents, 0.0), zeros, tangents)


def _fill_with_zeros(arrays: Arrays, templates: Arrays) -> Arrays:
    return {
        name: arrays[name] if name in arrays else get_backend(template).xp.zeros_like(template)
        for name, template in templates.items()
    }
