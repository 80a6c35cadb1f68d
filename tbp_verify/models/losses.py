"""The losses, as functions of the readout's pre-activation `z`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np

from tbp_verify.backends.autograd_internals import getval
from tbp_verify.core.arrays import Array, to_float_array
from tbp_verify.core.errors import InputError
from tbp_verify.models.activations import Activation


class Loss(NamedTuple):
    """The loss of each sequence, for the reference, and its derivative by `z`, for the engine."""

    function: Callable[[Any, Activation, Array], Any]
    derivative: Callable[[Array, Activation, Array], Array]


def _compute_squared_loss(z: Any, activation: Activation, targets: Array) -> Any:
    return anp.sum((targets - activation.function(z)) ** 2, axis=-1) / 2


def _differentiate_squared_loss(z: Array, activation: Activation, targets: Array) -> Array:
    y, derivative = activation.evaluate_with_derivative(z)
    cotangent: Array = (y - targets) * derivative
    return cotangent


def _make_argmax_mask(z: Array) -> Any:
    return np.arange(z.shape[-1]) == z.argmax(axis=-1, keepdims=True)


def _compute_cross_entropy(z: Any, _: Activation, targets: Array) -> Any:
    z = z - anp.sum(z * _make_argmax_mask(np.real(getval(z))), axis=-1, keepdims=True)
    return anp.sum(targets * (anp.log(anp.sum(anp.exp(z), axis=-1, keepdims=True)) - z), axis=-1)


def _differentiate_cross_entropy(z: Array, _: Activation, targets: Array) -> Array:
    exponentials = np.exp(z - z.max(axis=-1, keepdims=True))
    scale = targets.sum(axis=-1, keepdims=True) / exponentials.sum(axis=-1, keepdims=True)
    cotangent: Array = exponentials * scale - targets
    # Each row sums to zero, which recovers the precision that p - 1 loses as p approaches 1.
    cotangent -= _make_argmax_mask(z) * cotangent.sum(axis=-1, keepdims=True)
    return cotangent


LOSSES = {
    "squared": Loss(_compute_squared_loss, _differentiate_squared_loss),
    "cross-entropy": Loss(_compute_cross_entropy, _differentiate_cross_entropy),
}


def validate_loss(loss: str) -> None:
    """Raise `InputError` unless `loss` is a key of `LOSSES`."""
    if not isinstance(loss, str) or loss not in LOSSES:
        raise InputError(f"unknown loss {loss!r}; the losses are {', '.join(LOSSES)}")


def validate_targets(
    value: Any, loss: str, leading_shape: tuple[int, ...], output_count: int
) -> Array:
    """Return targets of shape `(*leading_shape, output_count)`, with class labels made one-hot."""
    targets = to_float_array(value, "targets")
    shape, is_classification = (*leading_shape, output_count), loss == "cross-entropy"
    if is_classification and output_count < 2:
        raise InputError(f"loss='cross-entropy' needs at least 2 outputs, not {output_count}")
    if is_classification and targets.shape == leading_shape:
        one_hot = targets[..., None] == np.arange(output_count)
        if not one_hot.any(axis=-1).all():
            raise InputError(f"targets: class labels must be integers from 0 to {output_count - 1}")
        return to_float_array(one_hot, "targets")
    if targets.shape != shape:
        label_hint = f", or {leading_shape} for class labels" if is_classification else ""
        raise InputError(f"targets has shape {targets.shape}; expected {shape}{label_hint}")
    if is_classification and (targets.min() < 0 or np.abs(targets.sum(axis=-1) - 1).max() > 1e-5):
        raise InputError("targets: class probabilities must be at least 0 and sum to 1")
    return targets
