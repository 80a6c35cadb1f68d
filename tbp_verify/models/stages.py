"""Gates, and the stages that compute states from them with an elementwise update."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.program import Program
from tbp_verify.models.program_validation import validate_program
from tbp_verify.models.tracing import Update, trace_update

INPUT, BIAS = "x", "bias"


@dataclass(frozen=True)
class Gate:
    """`activation(sum of block @ source)`, with one weight block `<name>.<source>` per source.

    Args:
        name: An identifier that is unique in the model.
        activation: "sigmoid", "tanh", "relu" or "identity".
        sources: What the gate reads: "x", "bias" or the names of states.
        forgets: Whether the gate scales a carry. A `Recipe` adds `forget_bias` to its bias.
        shared_by: The number of consecutive units of the stage that share one unit of the gate.

    Raises:
        InputError: If `activation` is unknown, or `shared_by` is not a positive integer.
    """

    name: str
    activation: str
    sources: Sequence[str]
    forgets: bool = False
    shared_by: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", tuple(self.sources))
        validate_integer(self.shared_by, f"shared_by of gate {self.name!r}")
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"gate {self.name!r} has unknown activation {self.activation!r}; "
                f"use one of {', '.join(ACTIVATIONS)}, and apply any other function in the update"
            )

    @cached_property
    def blocks(self) -> dict[str, str]:
        """The name of the weight block for each source."""
        return {source: f"{self.name}.{source}" for source in self.sources}


def _return_gates(*gates: Any) -> tuple[Any, ...]:
    """Use the gates as the states, which is the default update.

    Args:
        *gates: The output of each gate.

    Returns:
        `gates`, unchanged.
    """
    return gates


@dataclass(frozen=True)
class Stage:
    """Gates, followed by `states = update(*gates, *carries)`.

    Stages run in order. A state that an earlier stage sets is read from the current step, and
    any other state from the previous step.

    Args:
        gates: The gates, of which at least one is not shared.
        states: The names of the states that the stage sets.
        update: An elementwise function, written with the ufuncs of `autograd.numpy`, that returns
            one value per state. By default the states are the gates. A shared gate that it
            returns unchanged becomes a state with the gate's unit count.
        carries: The names of the states that `update` receives after the gates.
        width: The stage's unit count in a `Recipe`, as a multiple of `hidden`.

    Raises:
        InputError: If there is no state or no unshared gate, or if `update` cannot be traced or
            its trace disagrees with autograd.

    Example:
        >>> gates = [Gate("keep", "sigmoid", ["h", "x"]), Gate("new", "tanh", ["h", "x"])]
        >>> stage = Stage(gates, ["h"], lambda keep, new, h: (keep * h + new,), carries=["h"])
    """

    gates: Sequence[Gate]
    states: Sequence[str]
    update: Update = _return_gates
    carries: Sequence[str] = ()
    width: float = 1.0
    program: Program = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("gates", "states", "carries"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.states or all(gate.shared_by > 1 for gate in self.gates):
            raise InputError(
                f"a stage with states={self.states} is invalid; "
                "it needs at least one state, and a gate with shared_by=1"
            )
        gates = [(gate.activation, gate.shared_by) for gate in self.gates]
        program = trace_update(self.update, gates, len(self.carries), len(self.states))
        object.__setattr__(self, "program", program)
        # The property tests compare the built-in updates with the reference.
        if not str(getattr(self.update, "__module__", "")).startswith("tbp_verify.models."):
            update_name = getattr(self.update, "__name__", "update")
            validate_program(program, self.compute_states, update_name)

    @cached_property
    def shared_by(self) -> dict[str, int]:
        """For each state, the number of the stage's units that share one of its units."""
        indices = zip(self.states, self.program.states, strict=True)
        return {state: self.program.instructions[index].shared_by for state, index in indices}

    def find_dependent_states(self, argument_index: int) -> list[str]:
        """Find the states that have a derivative with respect to an argument of the update.

        Args:
            argument_index: An index into the gates, followed by the carries.

        Returns:
            The names of the states.
        """
        dependents = {argument_index}
        for target, source, _ in self.program.partials:
            if source in dependents:
                dependents.add(target)
        junctions = enumerate(self.states, len(self.gates) + len(self.carries))
        return [state for junction, state in junctions if junction in dependents]

    def compute_states(self, arguments: Sequence[Any]) -> list[Any]:
        """Call the update directly, without the traced program.

        Args:
            arguments: The pre-activation of each gate, followed by each carry.

        Returns:
            The value of each state.
        """
        preactivations, carries = arguments[: len(self.gates)], arguments[len(self.gates) :]
        outputs = [
            ACTIVATIONS[gate.activation].function(z)
            for gate, z in zip(self.gates, preactivations, strict=True)
        ]
        unit_indices = np.arange(max(output.shape[-1] for output in outputs))
        for index, gate in enumerate(self.gates):
            if gate.shared_by > 1:
                outputs[index] = outputs[index][..., unit_indices // gate.shared_by]
        states = zip(self.update(*outputs, *carries), self.shared_by.values(), strict=True)
        return [state[..., ::shared_by] if shared_by > 1 else state for state, shared_by in states]
