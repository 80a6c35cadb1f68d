"""Formatting of a model's equations, derived from its definition."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from tbp_verify.backends.stop_gradient import override_stop
from tbp_verify.models.architecture import BIAS, Gate, Model, Stage
from tbp_verify.models.program import Instruction
from tbp_verify.models.symbols import ProgramBuilder, Symbol

_SUM, _PRODUCT, _POWER, _ATOM = range(1, 5)  # operator precedence, ascending
_MAX_INLINED_LENGTH = 16  # characters; a longer subexpression that is reused gets a name
_OPERATORS = {
    "add": (" + ", _SUM),
    "subtract": (" − ", _SUM),
    "multiply": ("·", _PRODUCT),
    "divide": (" / ", _PRODUCT),
    "power": ("^", _POWER),
    "greater": (" > ", 0),
    "greater_equal": (" ≥ ", 0),
    "less": (" < ", 0),
    "less_equal": (" ≤ ", 0),
}


class _Expression(NamedTuple):
    text: str
    precedence: int = _ATOM

    def format_operand(self, min_precedence: int) -> str:
        return self.text if self.precedence >= min_precedence else f"({self.text})"


def format_equations(model: Model) -> list[str]:
    """Return one line per group of gates with the same formula, and one line per state."""
    lines = []
    temporary_names = (f"temp{number}" for number in count(1))
    for index, stage in enumerate(model.stages):
        lines += _format_gates(model, stage.gates, index)
        arguments = [gate.name for gate in stage.gates]
        arguments += [_format_source(model, carry, index) for carry in stage.carries]
        lines += _format_update(stage, arguments, temporary_names)
    return lines + _format_gates(model, [model.readout] if model.readout else [], len(model.stages))


def _format_source(model: Model, source: str, stage_index: int) -> str:
    return f"{source}[t−1]" if model.reads_previous_step(source, stage_index) else source


def _format_gates(model: Model, gates: Sequence[Gate], stage_index: int) -> list[str]:
    names_by_formula = defaultdict(list)
    for gate in gates:
        formula = " + ".join(
            "b" if source == BIAS else f"W {_format_source(model, source, stage_index)}"
            for source in gate.sources
        )
        formula = formula if gate.activation == "identity" else f"{gate.activation}({formula})"
        formula += f", one for every {gate.shared_by} units" if gate.shared_by > 1 else ""
        names_by_formula[formula].append(gate.name)
    return [f"{', '.join(names)} = {formula}" for formula, names in names_by_formula.items()]


def _mark_stop_gradient(value: Any) -> Any:
    return value.apply_function("stop", dtype=value.dtype) if isinstance(value, Symbol) else value


def _format_update(
    stage: Stage, arguments: list[str], temporary_names: Iterator[str]
) -> Iterator[str]:
    """Yield an assignment for each state of `stage`, and for each long reused subexpression."""
    # In the stage's own program, `stop` affects only the derivatives, so trace the update again.
    builder = ProgramBuilder()
    with override_stop(_mark_stop_gradient):
        outputs = stage.update(*(builder.add_argument(1) for _ in arguments))
    states = {state: output.number for state, output in zip(stage.states, outputs, strict=True)}
    live, use_counts = set(states.values()), Counter[int]()
    for index, instruction in reversed(list(enumerate(builder.instructions))):
        if index in live:
            live.update(instruction.operands)
            use_counts.update(set(instruction.operands))
    expressions = dict(enumerate(map(_Expression, arguments)))
    for index in sorted(live):
        names = [state for state in states if states[state] == index]
        if index not in expressions:
            instruction = builder.instructions[index]
            operands = [expressions[operand] for operand in instruction.operands]
            expressions[index] = _format_instruction(instruction, operands)
            is_long = len(expressions[index].text) > _MAX_INLINED_LENGTH
            if not names and use_counts[index] > 1 and is_long:
                names = [next(temporary_names)]
        for name in names:
            if name != expressions[index].text:
                yield f"{name} = {expressions[index].text}"
            expressions[index] = _Expression(name)


def _format_instruction(instruction: Instruction, operands: Sequence[_Expression]) -> _Expression:
    if instruction.constant:
        first, *rest = instruction.constant.entries
        text = "constants" if rest else f"{first:.4g}".replace("-", "−")
        return _Expression(text, _SUM if text.startswith("−") else _ATOM)
    function = instruction.function
    if function == "positive":
        return operands[0]
    if function == "negative":
        return _Expression(f"−{operands[0].format_operand(_PRODUCT)}", _SUM)
    if function not in _OPERATORS:
        return _Expression(f"{function}({', '.join(operand.text for operand in operands)})")
    symbol, precedence = _OPERATORS[function]
    is_left_associative = precedence in (_SUM, _PRODUCT)
    left = operands[0].format_operand(precedence if is_left_associative else precedence + 1)
    right = operands[1].format_operand(precedence + 1)
    return _Expression(left + symbol + right, precedence)
