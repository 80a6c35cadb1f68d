"""Validation of a traced program against its update, on random inputs."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import autograd
import numpy as np

from tbp_verify.backends.autograd_internals import getval
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.program import Program

_INPUT_SCALES = np.geomspace(0.03, 10, 48)[:, None]  # one row of inputs for each scale
_TOLERANCE = 1e-8  # far above the rounding error, which an update may amplify
_NON_UFUNCS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": ACTIVATIONS["sigmoid"].evaluate_array,
    "sigmoid derivative": lambda z: ACTIVATIONS["sigmoid"].evaluate_with_derivative(z)[1],
    "tanh derivative": lambda z: ACTIVATIONS["tanh"].evaluate_with_derivative(z)[1],
}


@np.errstate(all="ignore")
def validate_program(
    program: Program, compute_states: Callable[[Any], list[Any]], update_name: str
) -> None:
    """Raise `InputError` unless the program's states and derivatives match autograd's."""
    unit_count, rng = _choose_unit_count(program, update_name), np.random.default_rng(0)
    argument_count = sum(each.function == "argument" for each in program.instructions)
    state_junctions = slice(argument_count, argument_count + len(program.states))
    shapes = [(len(_INPUT_SCALES), math.ceil(unit_count / n)) for n in program.junctions]
    arguments = [_INPUT_SCALES * rng.normal(size=shape) for shape in shapes[:argument_count]]
    state_cotangents = [rng.normal(size=shape) for shape in shapes[state_junctions]]
    expected_states: list[Array] = []

    def compute_loss(arguments: Sequence[Any]) -> Any:
        states = compute_states(list(arguments))
        expected_states.extend(map(getval, states))
        pairs = zip(state_cotangents, states, strict=True)
        return sum((cotangent * state).sum() for cotangent, state in pairs)

    try:
        with warnings.catch_warnings(action="ignore"):  # autograd warns if every state is stopped
            expected_gradients = autograd.grad(compute_loss)(arguments)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"autograd cannot differentiate {update_name}: {error}") from error
    values = _evaluate_program(program, arguments, unit_count)
    cotangents = [np.zeros(shape) for shape in shapes]
    cotangents[state_junctions] = state_cotangents
    _backpropagate_in_place(program, values, cotangents)
    for quantity, actual_arrays, expected_arrays in (
        ("states", [values[index] for index in program.states], expected_states),
        ("derivatives", cotangents[:argument_count], expected_gradients),
    ):
        for actual, expected in zip(actual_arrays, expected_arrays, strict=False):
            differs = np.abs(actual - expected) > _TOLERANCE * (1 + np.abs(expected))
            if (differs & np.isfinite(actual)).any():
                raise InputError(
                    f"{update_name} gives other {quantity} when traced than under autograd; it "
                    "must depend only on its arguments, with no random numbers and no hidden state"
                )


def _choose_unit_count(program: Program, update_name: str) -> int:
    """Return a unit count to which every constant broadcasts."""
    shapes = sorted({constant.shape for constant in program.constants} - {(), (1,)})
    if len(shapes) > 1 or (shapes and (len(shapes[0]) > 1 or 0 in shapes[0])):
        raise InputError(
            f"{update_name} has a constant of shape {shapes[-1]}; "
            "expected a scalar, or one entry for each unit"
        )
    return shapes[0][0] if shapes else 2 * max(program.junctions) + 1


def _evaluate_program(
    program: Program, arguments: list[Array], unit_count: int
) -> dict[int, Array]:
    values = dict(enumerate(arguments))
    for index in program.find_live_instructions():
        function, operands, _, constant = program.instructions[index]
        inputs = [values[operand] for operand in operands]
        if constant:
            values[index] = np.array(constant.entries)
        elif function == "spread":
            shared_by = program.instructions[operands[0]].shared_by
            values[index] = inputs[0][:, np.arange(unit_count) // shared_by]
        elif function != "argument":
            values[index] = 1.0 * (_NON_UFUNCS.get(function) or getattr(np, function))(*inputs)
    return values


def _backpropagate_in_place(
    program: Program, values: dict[int, Array], cotangents: list[Array]
) -> None:
    """Accumulate the cotangent of every junction, starting from those of the states."""
    for target, source, instruction in reversed(program.partials):
        term = (1 if instruction is None else values[instruction]) * cotangents[target]
        group_size = program.junctions[source] // program.junctions[target]
        cotangents[source] += np.add.reduceat(term, np.arange(0, term.shape[1], group_size), axis=1)
