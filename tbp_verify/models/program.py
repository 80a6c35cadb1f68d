"""A stage's update as straight-line code for one unit, with its partial derivatives."""

from dataclasses import dataclass
from typing import NamedTuple


class Constant(NamedTuple):
    """An array in hashable form."""

    shape: tuple[int, ...]
    entries: tuple[float, ...]


class Instruction(NamedTuple):
    """A function of earlier instructions, whose indices are `operands`.

    `function` is the name of a ufunc, or `argument`, `constant`, `sigmoid`, `sigmoid derivative`,
    `tanh derivative` or `spread`, which repeats each unit of a shared gate for the units that share
    it.
    """

    function: str
    operands: tuple[int, ...] = ()
    shared_by: int = 1
    constant: Constant | None = None


class PartialDerivative(NamedTuple):
    """The derivative of junction `target` by `source`, along paths through no other junction."""

    target: int
    source: int
    instruction: int | None  # None for a derivative of 1


@dataclass(frozen=True)
class Program:
    """A traced update.

    A *junction* is a value at which cotangents are accumulated. The junctions are the arguments,
    then the states, then each shared gate before and after it is spread.

    Attributes:
        instructions: The code. It begins with the arguments: each gate's pre-activation, then
            each carry.
        states: The index of the instruction that computes each state.
        junctions: For each junction, the number of units that share it.
        partials: The derivatives, with those of a junction before any with respect to it.
        is_analytic: Whether a complex step gives the same derivatives.
    """

    instructions: tuple[Instruction, ...]
    states: tuple[int, ...]
    junctions: tuple[int, ...]
    partials: tuple[PartialDerivative, ...]
    is_analytic: bool

    @property
    def constants(self) -> list[Constant]:
        return [instruction.constant for instruction in self.instructions if instruction.constant]

    def find_live_instructions(self) -> list[int]:
        """Return the sorted indices of the instructions that the states and derivatives need."""
        live = {*self.states, *(p.instruction for p in self.partials if p.instruction is not None)}
        for index in reversed(range(len(self.instructions))):
            if index in live:
                live.update(self.instructions[index].operands)
        return sorted(live)
