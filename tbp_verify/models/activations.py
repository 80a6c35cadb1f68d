"""The activation functions of gates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive

from tbp_verify.core.arrays import Array


class Activation(NamedTuple):
    """An activation, in separate forms so that the reference and the engine share no code.

    Attributes:
        function: Returns the value, for autograd and complex steps in the reference.
        trace: Returns the value and the derivative of a `Symbol`, for the engine's stages.
        evaluate_with_derivative: Returns both for an array, for the engine's readout.
    """

    function: Callable[[Any], Any]
    trace: Callable[[Any], tuple[Any, Any]]
    evaluate_with_derivative: Callable[[Array], tuple[Any, Any]]

    @np.errstate(over="ignore")
    def evaluate_array(self, z: Array) -> Array:
        return np.asarray(self.evaluate_with_derivative(z)[0])


def _compute_sigmoid(z: Any) -> Any:
    is_positive = np.real(z) > 0
    exponential = np.exp(np.where(is_positive, -z, z))
    return np.where(is_positive, 1, exponential) / (1 + exponential)


# autograd's own derivative of 1 / (1 + exp(-z)) is NaN below -710.
sigmoid = primitive(_compute_sigmoid)
defvjp(sigmoid, lambda y, z: lambda cotangent: cotangent * y * _compute_sigmoid(-z))


def _compute_sigmoid_with_derivative(z: Array) -> tuple[Any, Any]:
    # The derivative is computed from z, since 1 - y loses precision as y approaches 1.
    y = 1 / (1 + np.exp(-z))
    return y, y / (1 + np.exp(z))


def _compute_relu_with_derivative(z: Any) -> tuple[Any, Any]:
    return z * (z > 0), z > 0


ACTIVATIONS = {
    "sigmoid": Activation(
        sigmoid,
        lambda z: (z.apply_function("sigmoid"), z.apply_function("sigmoid derivative")),
        _compute_sigmoid_with_derivative,
    ),
    "tanh": Activation(
        anp.tanh,
        lambda z: (np.tanh(z), z.apply_function("tanh derivative")),
        lambda z: (np.tanh(z), np.cosh(z) ** -2),
    ),
    "relu": Activation(
        lambda z: z * (anp.real(z) > 0),
        _compute_relu_with_derivative,
        _compute_relu_with_derivative,
    ),
    "identity": Activation(lambda z: z, lambda z: (z, 1), lambda z: (z, 1)),
}
