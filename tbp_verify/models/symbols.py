"""Symbolic arrays, which record the operations that are applied to them.

Only elementwise operations can be recorded, so an update that mixes units raises `TypeError` here.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tbp_verify.backends.autograd_internals import isbox
from tbp_verify.core.arrays import to_float_array
from tbp_verify.models.functions import BOOLEAN_EQUIVALENTS, PARTIAL_DERIVATIVES, PIECEWISE_CONSTANT
from tbp_verify.models.program import Constant, Instruction

_FLOAT64 = np.dtype(np.float64)


class ProgramBuilder:
    """Records instructions in execution order, with value numbering: duplicates are merged."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._value_numbers: dict[Instruction, int] = {}

    def add_argument(self, shared_by: int) -> Symbol:
        self.instructions.append(Instruction("argument", shared_by=shared_by))
        return Symbol(self, len(self.instructions) - 1)

    def add_instruction(self, instruction: Instruction) -> int:
        """Return the value number of `instruction`, appending it if it is new."""
        if instruction not in self._value_numbers:
            self._value_numbers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._value_numbers[instruction]

    def add_operand(self, operand: Any, shared_by: int) -> int:
        """Return the value number of a symbol, or of a constant at the width of `shared_by`."""
        if isinstance(operand, Symbol):
            return operand.number
        array = to_float_array(operand, "a constant")
        constant = Constant(array.shape, tuple(array.ravel().tolist()))
        return self.add_instruction(Instruction("constant", (), shared_by, constant))


class Symbol(NDArrayOperatorsMixin):
    """The result of an instruction.

    Attributes:
        builder: The builder that holds the instruction.
        number: The value number, which is the instruction's index.
        dtype: float64, or bool for a comparison.
        is_stopped: Whether it comes from `stop`, or is computed only from values that do.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        number: int,
        dtype: np.dtype[Any] = _FLOAT64,
        is_stopped: bool = False,
    ) -> None:
        self.builder, self.number, self.dtype, self.is_stopped = builder, number, dtype, is_stopped

    @property
    def shared_by(self) -> int:
        return self.builder.instructions[self.number].shared_by

    def apply_function(
        self, function: str, *inputs: Any, dtype: np.dtype[Any] = _FLOAT64
    ) -> Symbol:
        """Record `function` of `inputs`, which include this symbol and default to it."""
        inputs = inputs or (self,)
        operands = tuple(self.builder.add_operand(x, self.shared_by) for x in inputs)
        number = self.builder.add_instruction(Instruction(function, operands, self.shared_by))
        return Symbol(self.builder, number, dtype, are_symbols_stopped(inputs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options or ufunc.signature:
            raise TypeError(f"{name} is not applied elementwise, or modifies its argument")
        if any(isbox(x) or isinstance(x, CotangentSymbol) for x in inputs):
            return NotImplemented
        if name not in PARTIAL_DERIVATIVES and name not in PIECEWISE_CONSTANT:
            raise TypeError(f"autograd.numpy has no derivative for {name}")
        dtypes = (x.dtype if isinstance(x, Symbol) else _FLOAT64 for x in inputs)
        *_, dtype = ufunc.resolve_dtypes((*dtypes, None))
        if dtype == np.bool:
            return self.apply_function(BOOLEAN_EQUIVALENTS.get(name, name), *inputs, dtype=dtype)
        if dtype != _FLOAT64:
            raise TypeError(f"{name} of a comparison is {dtype}; multiply the comparison by 1.0")
        if name == "power" and equals_scalar(inputs[1], 2):  # much faster as a product
            return self.apply_function("multiply", self, self)
        if name == "power" and equals_scalar(inputs[1], 1) and self.dtype == _FLOAT64:
            return self
        if name == "tanh":  # the engine computes tanh and its derivative together
            self.apply_function("tanh derivative")
        return self.apply_function(name, *inputs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("it calls a function that is not a ufunc")

    def __bool__(self) -> NoReturn:
        raise TypeError("it branches on a value")


def are_symbols_stopped(values: Iterable[Any]) -> bool:
    """Return whether a complex step, which honors only `stop`, treats `values` as constants."""
    return all(value.is_stopped for value in values if isinstance(value, Symbol))


def equals_scalar(value: Any, scalar: int) -> bool:
    """Return whether `value` is a Python number equal to `scalar`."""
    return isinstance(value, int | float) and value == scalar


class CotangentSymbol(NDArrayOperatorsMixin):
    """The cotangent that a custom VJP receives, times `factor`. Only linear use is allowed."""

    def __init__(self, factor: Any) -> None:
        self.factor = factor

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_cotangent = [isinstance(x, CotangentSymbol) for x in inputs]
        is_linear = {
            np.negative: True,
            np.add: all(is_cotangent),
            np.subtract: all(is_cotangent),
            np.multiply: not all(is_cotangent),
            np.divide: not is_cotangent[-1],
        }
        if method != "__call__" or options or not is_linear.get(ufunc):
            self._raise_nonlinear()
        operands = (x.factor if isinstance(x, CotangentSymbol) else x for x in inputs)
        return CotangentSymbol(ufunc(*operands))

    def _raise_nonlinear(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a custom derivative must be linear in its cotangent, so it cannot clip")

    __array__ = __bool__ = _raise_nonlinear
