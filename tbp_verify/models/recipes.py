"""Random cases from a documented distribution, each determined by a few serializable fields."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array, Blocks, validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.models.architecture import BIAS, Model
from tbp_verify.models.builtin import resolve_model
from tbp_verify.models.case import Case

Shape = tuple[int, int, int]


def _generate_periodic(rng: np.random.Generator, shape: Shape) -> Array:
    period = rng.normal(size=(rng.integers(2, 9), *shape[1:]))
    return np.resize(period, shape)


SEQUENCE_GENERATORS: dict[str, Callable[[np.random.Generator, Shape], Array]] = {
    "random": lambda rng, shape: rng.normal(size=shape),
    "constant": lambda rng, shape: np.resize(rng.normal(size=shape[1:]), shape),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.1),
    "periodic": _generate_periodic,
}
MASKS = ("every", "last", "random")


@dataclass(frozen=True)
class Recipe:
    """The parameters of a random case, which determine it completely.

    Weight matrices are N(0, 1 / fan-in). Targets are uniform on (0, 1), or uniform class labels.

    Args:
        model: A `Model` with a readout, or the name of a built-in model.
        steps: The sequence length.
        hidden: The number of hidden units.
        inputs: The number of input features.
        outputs: The number of outputs.
        batch: The batch size.
        gain: The factor by which the weights of the edges are multiplied.
        forget_bias: The value that is added to the bias of each gate with `forgets=True`.
        bias_scale: The standard deviation of the biases.
        input_scale: The standard deviation of the inputs.
        sequence: The pattern of the inputs: "random", "constant", "sparse" or "periodic".
        loss: "squared" or "cross-entropy".
        mask: The steps that have a loss: "every", "last" or "random".
        initial_state: Whether the initial states are N(0, 1) instead of zero.
        seed: The seed of all random values.

    Raises:
        InputError: If a size, a scale, `sequence`, `mask` or `seed` is invalid. `model` and `loss`
            are validated when the case is generated.

    Example:
        >>> Recipe("gru", steps=10, hidden=4).case()
        <Case gru: T=10, B=1, units={'h': 4}>
    """

    model: str | Model = "tbp-lstm"
    steps: int = 40
    hidden: int = 8
    inputs: int = 4
    outputs: int = 2
    batch: int = 1
    gain: float = 1.0
    forget_bias: float = 0.0
    bias_scale: float = 0.1
    input_scale: float = 1.0
    sequence: str = "random"
    loss: str = "squared"
    mask: str = "every"
    initial_state: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "hidden", "inputs", "outputs", "batch"):
            if validate_integer(getattr(self, name), name) > limits.MAX_SIZE:
                raise InputError(f"{name} exceeds the limit of {limits.MAX_SIZE:.0e}; reduce it")
        validate_integer(self.seed, "seed", minimum=0)
        for name in ("gain", "forget_bias", "bias_scale", "input_scale"):
            if not (isinstance(value := getattr(self, name), Real) and math.isfinite(value)):
                raise InputError(f"{name} must be a finite number, not {value!r}")
        for name, choices in (("sequence", tuple(SEQUENCE_GENERATORS)), ("mask", MASKS)):
            if (choice := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {choice!r}")

    def params(self) -> Blocks:
        """Generate the weights by block name, or raise `InputError` if they exceed the memory."""
        model, rng = resolve_model(self.model), np.random.default_rng([self.seed, 0])
        shapes = model.shapes(self.inputs, self.hidden, self.outputs)
        weight_count = sum(math.prod(map(float, shape)) for shape in shapes.values())
        limits.check_resource_limits(
            "this model",
            float_count=3 * weight_count,
            sizes_to_reduce="the hidden units or the inputs",
        )
        params = {}
        for gate in model.gates:
            for source, block in gate.blocks.items():
                sample = rng.normal(size=shapes[block])
                if source == BIAS:
                    params[block] = self.bias_scale * sample + self.forget_bias * gate.forgets
                else:
                    gain = self.gain if block in model.edges else 1
                    params[block] = gain / math.sqrt(sample.shape[1]) * sample
        return {block: params[block] for block in model.blocks}  # the model's own key objects

    def case(self) -> Case:
        """Generate the case, or raise `InputError` if it is invalid or exceeds the memory."""
        value_count = float(self.steps) * self.batch * (self.inputs + self.outputs)
        limits.check_resource_limits(
            "this sequence", float_count=4 * value_count, sizes_to_reduce="the steps or the batch"
        )
        leading_shape, params = (self.steps, self.batch), self.params()
        # Separate streams, so that changing one field does not resample the other arrays.
        input_rng, target_rng, mask_rng, state_rng = (
            np.random.default_rng([self.seed, stream]) for stream in range(1, 5)
        )
        generate_inputs = SEQUENCE_GENERATORS[self.sequence]
        inputs = self.input_scale * generate_inputs(input_rng, (*leading_shape, self.inputs))
        targets = (
            target_rng.integers(self.outputs, size=leading_shape)
            if self.loss == "cross-entropy"
            else target_rng.random((*leading_shape, self.outputs))
        )
        masks = {"every": None, "last": "last", "random": mask_rng.random(leading_shape) < 0.5}
        case = Case(self.model, params, inputs, targets, loss=self.loss, mask=masks[self.mask])
        if self.initial_state:
            state = {name: state_rng.normal(size=zero.shape) for name, zero in case.state.items()}
            case = case.replace(state=state)
        case.recipe = self
        return case
