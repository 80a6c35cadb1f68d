"""A case: one model with its weights, one batch of sequences and one loss."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array, Blocks, to_float_array
from tbp_verify.core.errors import InputError
from tbp_verify.models.architecture import Gate, Model
from tbp_verify.models.builtin import resolve_model
from tbp_verify.models.losses import validate_loss, validate_targets


class Case:
    """Everything that determines a gradient, validated and stored as read-only float64 copies.

    The arrays either all have the batch axis B or all lack it. The attributes always have it.

    Args:
        model: A `Model`, or the name of a built-in model.
        params: The weights by block name.
        inputs: An array of shape (T, B, D) or (T, D).
        targets: An array of shape (T, B, K), or class labels of shape (T, B) for cross-entropy.
        loss: "squared" or "cross-entropy", summed over the steps and the batch.
        mask: The weight of each step's loss, of shape (T,) or (T, B); or "last".
        state: Initial values by state name, of shape (B, units) or (units,). The default is zero.
        signals: External cotangents by state name, of shape (T, B, units). They add
            `sum(signal * state)` to the loss, and can replace `targets`.

    Attributes:
        steps: The sequence length T.
        batch: The batch size B.
        units: The unit count of each state.
        recipe: The `Recipe` that generated the case, or None.

    Raises:
        InputError: If a block is missing, a shape does not match, a value is not finite, or the
            copies do not fit in memory.

    Example:
        >>> params = {"h.h": [[0.5]], "h.x": [[1.0]], "h.bias": [0.0]}
        >>> params |= {"readout.h": [[1.0]], "readout.bias": [0.0]}
        >>> Case("rnn", params, inputs=[[1.0], [0.0]], targets=[[0.0], [1.0]])
        <Case rnn: T=2, B=1, units={'h': 1}>
    """

    def __init__(
        self,
        model: str | Model,
        params: Mapping[str, ArrayLike],
        inputs: ArrayLike,
        targets: ArrayLike | None = None,
        *,
        loss: str = "squared",
        mask: ArrayLike | str | None = None,
        state: Mapping[str, ArrayLike] | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.model = resolve_model(model)
        self.recipe: Any = None  # not annotated as Recipe, whose module imports this one
        sequence = to_float_array(inputs, "inputs")
        if sequence.ndim not in (2, 3) or not sequence.size:
            raise InputError(
                f"inputs has shape {sequence.shape}; expected a nonempty (T, D) or (T, B, D)"
            )
        leading_shape = sequence.shape[:-1]
        self.inputs = _ensure_batch_axis(sequence)
        self.steps: int = len(self.inputs)
        _, self.batch, feature_count = self.inputs.shape
        self.params, self.units, output_count = validate_params(self.model, params, feature_count)
        self.shapes = tuple([block.shape for block in self.params.values()])

        validate_loss(loss)
        self.loss = loss
        self.signals = {
            name: _ensure_batch_axis(
                _validate_shape(value, f"signal {name!r}", (*leading_shape, self.units[name]))
            )
            for name, value in _validate_state_keys(signals, self.units, "signals").items()
        }
        self.targets: Array | None = None
        if targets is not None:
            if self.model.readout is None:
                raise InputError(f"{self.model.name} has no readout; pass signals, not targets")
            targets = validate_targets(targets, loss, leading_shape, output_count)
            self.targets = _ensure_batch_axis(targets)
        elif not self.signals:
            raise InputError("a case needs targets or signals to define its loss")
        elif mask is not None:
            raise InputError("mask requires targets, whose loss it weights; scale signals instead")
        self.mask = _make_loss_weights(mask, self.steps, self.batch)
        self.state = make_initial_state(state, self.units, self.batch)
        # Defaults are not expanded, so that `replace` can change the length, batch or model.
        self._unexpanded_arguments: dict[str, Any] = {
            "mask": mask if mask is None or isinstance(mask, str) else self.mask,
            "state": {name: self.state[name] for name in state or {}},
        }

    def replace(self, **changes: Any) -> Case:
        """Copy the case with some arguments changed.

        Args:
            **changes: New values for arguments of `Case`, which validates them.

        Returns:
            A new case, whose `recipe` is None.
        """
        names = ("model", "params", "inputs", "targets", "loss", "signals")
        arguments = {name: getattr(self, name) for name in names} | self._unexpanded_arguments
        if changes.get("targets", self.targets) is None:
            del arguments["mask"]
        return Case(**arguments | changes)

    def __repr__(self) -> str:
        return f"<Case {self.model.name}: T={self.steps}, B={self.batch}, units={self.units}>"


def validate_params(
    model: Model, params: Mapping[str, ArrayLike], feature_count: int
) -> tuple[Blocks, dict[str, int], int]:
    """Return validated copies of the blocks, each state's unit count and the output count."""
    if not isinstance(params, Mapping):
        raise InputError(f"params must map block names to arrays, not be a {type(params).__name__}")
    if missing := [block for block in model.blocks if block not in params]:
        raise InputError(f"params lacks {', '.join(missing)}, which {model.name} requires")
    if len(params) > len(model.blocks):
        unexpected = [repr(block) for block in params if block not in model.blocks]
        raise InputError(f"params has {', '.join(unexpected)}, which {model.name} does not use")
    weight_count = sum([math.prod(getattr(block, "shape", ())) for block in params.values()])
    limits.check_resource_limits(
        "a copy of params", float_count=weight_count, sizes_to_reduce="the units"
    )
    blocks = {block: to_float_array(params[block], f"block {block!r}") for block in model.blocks}
    shapes = tuple([block.shape for block in blocks.values()])
    units, output_count = _infer_sizes(model, shapes, feature_count)
    return blocks, dict(units), output_count


@lru_cache(1024)
def _infer_sizes(
    model: Model, shapes: tuple[tuple[int, ...], ...], feature_count: int
) -> tuple[dict[str, int], int]:
    """Return each state's unit count and the output count, if the block shapes are consistent."""
    actual_shapes = dict(zip(model.blocks, shapes, strict=True))

    def infer_row_count(gates: Iterable[Gate]) -> int:
        # The most frequent count, so that the error message names the block that deviates.
        gate_shapes = [actual_shapes[block] for gate in gates for block in gate.blocks.values()]
        row_counts = [shape[0] for shape in gate_shapes if shape]
        return max(1, max(row_counts, key=row_counts.count, default=1))

    widths = [infer_row_count(g for g in stage.gates if g.shared_by == 1) for stage in model.stages]
    output_count = infer_row_count([model.readout]) if model.readout else 0
    for block, expected in model.compute_block_shapes(feature_count, widths, output_count).items():
        if actual_shapes[block] != expected:
            raise InputError(
                f"block {block!r} has shape {actual_shapes[block]}; expected {expected}, "
                f"given the other blocks and inputs of {feature_count} features"
            )
    units = model.compute_state_units(widths)
    for stage, width in zip(model.stages, widths, strict=True):
        if any(units[carry] != width for carry in stage.carries):
            raise InputError(f"carries {stage.carries} must have their stage's {width} units")
        for constant in stage.program.constants:
            if constant.shape not in ((), (1,), (width,)):
                raise InputError(
                    f"the update of {', '.join(stage.states)} has a constant of shape "
                    f"{constant.shape}; expected a scalar, or shape ({width},) for its units"
                )
    return units, output_count


def make_initial_state(
    values: Mapping[str, ArrayLike] | None, units: dict[str, int], batch_size: int
) -> Blocks:
    """Return each state as a read-only (B, units) array, which is zero unless in `values`."""
    limits.check_resource_limits(
        "the state",
        float_count=batch_size * sum(units.values()),
        sizes_to_reduce="the batch or the units",
    )
    state = {name: np.zeros((batch_size, width)) for name, width in units.items()}
    for name, value in _validate_state_keys(values, units, "state").items():
        shape = state[name].shape
        state[name][:] = _validate_shape(value, f"state {name!r}", shape, shape[1:])
    for array in state.values():
        array.flags.writeable = False
    return state


def _make_loss_weights(mask: ArrayLike | str | None, steps: int, batch_size: int) -> Array:
    if isinstance(mask, str):
        if mask != "last":
            raise InputError(f"mask must be 'last' or an array of weights, not {mask!r}")
        mask = np.arange(steps) == steps - 1
    shape = steps, batch_size
    weights = _validate_shape(np.ones(steps) if mask is None else mask, "mask", (steps,), shape)
    return np.broadcast_to(weights.reshape(steps, -1), shape)


def _validate_state_keys(
    values: Mapping[str, ArrayLike] | None, units: dict[str, int], name: str
) -> Mapping[str, ArrayLike]:
    if values is not None and not (isinstance(values, Mapping) and set(values) <= set(units)):
        raise InputError(f"{name} must be a dict whose keys are among {', '.join(units)}")
    return values or {}


def _validate_shape(value: ArrayLike, name: str, *shapes: tuple[int, ...]) -> Array:
    array = to_float_array(value, name)
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise InputError(f"{name} has shape {array.shape}; expected {expected}")
    return array


def _ensure_batch_axis(sequence: Array) -> Array:
    return sequence.reshape(len(sequence), -1, sequence.shape[-1])
