"""Tracing of a stage's update into a `Program`.

The update runs once, on symbols inside autograd's boxes, so it is differentiated exactly where the
reference differentiates it: an unboxed value is a constant, and a user's primitive supplies its own
derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import autograd.numpy as anp
import numpy as np
from autograd.extend import VJPNode, register_notrace

from tbp_verify.backends.autograd_internals import (
    ArrayBox,
    getval,
    isbox,
    notrace_primitives,
    primitive_vjps,
    trace_stack,
    unpack_box,
)
from tbp_verify.backends.stop_gradient import override_stop
from tbp_verify.core.errors import InputError
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.functions import ANALYTIC, PARTIAL_DERIVATIVES
from tbp_verify.models.program import Instruction, PartialDerivative, Program
from tbp_verify.models.symbols import (
    CotangentSymbol,
    ProgramBuilder,
    Symbol,
    are_symbols_stopped,
    equals_scalar,
)

Update = Callable[..., Sequence[Any]]

_AUTOGRAD_UFUNCS = {f for f in vars(anp).values() if isinstance(getattr(f, "fun", None), np.ufunc)}


class _SymbolBox(ArrayBox):  # type: ignore[misc]
    __slots__ = ()

    def _reject_in_place(self, _: Any) -> NoReturn:
        raise TypeError("it modifies its argument")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imod__ = _reject_in_place


_SymbolBox.register(Symbol)


class _Node:
    """A differentiable value, with its partial derivative with respect to each parent.

    autograd calls the constructor for each primitive that is applied to a box.
    """

    graph: list[_Node]  # every node of the trace, in execution order
    partials: list[tuple[_Node, Any]]
    is_analytic = True

    def __init__(self, *call: Any) -> None:
        result, primitive, operands, options, argnums, parents = call
        name = primitive.fun.__name__ if primitive in _AUTOGRAD_UFUNCS else None
        if name in PARTIAL_DERIVATIVES:
            inputs = [x if isinstance(x, Symbol) else np.float64(x) for x in operands]
            derivatives = [PARTIAL_DERIVATIVES[name][index](result, *inputs) for index in argnums]
        elif primitive in primitive_vjps:
            vjp = primitive_vjps[primitive](argnums, result, operands, options)
            derivatives = [cotangent.factor for cotangent in vjp(CotangentSymbol(1))]
        else:
            raise TypeError(f"{primitive.__name__} has no derivative; give it one with defvjp")
        self.graph, self.partials = parents[0].graph, list(zip(parents, derivatives, strict=True))
        self.graph.append(self)
        constants = [x for index, x in enumerate(operands) if index not in argnums]
        self.is_analytic = name in ANALYTIC and are_symbols_stopped(constants)


def _add_node(graph: list[_Node], *partials: tuple[_Node, Any]) -> _Node:
    """Append a node that does not come from a primitive."""
    node = _Node.__new__(_Node)
    node.graph, node.partials = graph, list(partials)
    graph.append(node)
    return node


for _primitive in notrace_primitives[VJPNode]:
    register_notrace(_Node, _primitive)


def _stop_symbol(value: Any) -> Any:
    value = getval(value)
    if not isinstance(value, Symbol):
        return value
    return Symbol(value.builder, value.number, value.dtype, is_stopped=True)


class _TracedValue(NamedTuple):
    symbol: Symbol
    node: _Node


def trace_update(
    update: Update, gates: Sequence[tuple[str, int]], carry_count: int, state_count: int
) -> Program:
    """Trace `update`, given the activation and the `shared_by` of each gate."""
    builder, graph = ProgramBuilder(), list[_Node]()
    roots = [
        _TracedValue(builder.add_argument(shared_by), _add_node(graph))
        for shared_by in [shared_by for _, shared_by in gates] + [1] * carry_count
    ]
    arguments, shared_gates = roots.copy(), {}  # the gate behind each spread node
    for index, (activation, shared_by) in enumerate(gates):
        output, derivative = ACTIVATIONS[activation].trace(roots[index].symbol)
        gate = _TracedValue(output, _add_node(graph, (roots[index].node, derivative)))
        arguments[index] = gate
        if shared_by > 1:
            number = builder.add_instruction(Instruction("spread", (output.number,)))
            spread = _TracedValue(Symbol(builder, number), _add_node(graph, (gate.node, 1)))
            arguments[index], shared_gates[spread.node] = spread, gate

    states, is_analytic = list[_TracedValue](), True
    for result in _call_update(update, arguments, state_count):
        if isbox(result):
            symbol, node = unpack_box(result)
            symbol, node = shared_gates.get(node) or (symbol, node)
            # A node that is not yet a junction becomes the state itself, so that later values
            # are differentiated with respect to the state.
            if any(node is junction.node for junction in (*roots, *states)):
                node = _add_node(graph, (node, 1))
            states.append(_TracedValue(symbol, node))
        else:
            states.append(_TracedValue(result, _add_node(graph)))
            is_analytic &= result.is_stopped

    junctions = {value.node: value.symbol.shared_by for value in (*roots, *states)}
    for spread_node, gate in shared_gates.items():
        junctions |= {gate.node: gate.symbol.shared_by, spread_node: 1}
    partials = _compute_partials(builder, graph, junctions)
    return Program(
        tuple(builder.instructions),
        tuple(state.symbol.number for state in states),
        tuple(junctions.values()),
        tuple(partials),
        is_analytic and all(node.is_analytic for node in graph),
    )


def _call_update(
    update: Update, arguments: Sequence[_TracedValue], state_count: int
) -> Sequence[Any]:
    name = getattr(update, "__name__", "update")
    try:
        with trace_stack.new_trace() as level, override_stop(_stop_symbol):
            results = update(*(_SymbolBox(symbol, level, node) for symbol, node in arguments))
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"{name} must take its {len(arguments)} gates and carries and be elementwise, using "
            f"arithmetic and ufuncs such as tanh and maximum (mix units in a gate): {error}"
        ) from error
    types = [type(getval(r)) for r in results] if isinstance(results, tuple | list) else None
    if types != [Symbol] * state_count:
        raise InputError(
            f"{name} must return a tuple of {state_count} values computed from its gates"
        )
    if any(getval(result).dtype != np.float64 for result in results):
        raise InputError(f"{name} returns a comparison as a state; multiply it by 1.0")
    return results


def _compute_partials(
    builder: ProgramBuilder, graph: list[_Node], junctions: dict[_Node, int]
) -> list[PartialDerivative]:
    """Differentiate in forward mode, restarting at each junction."""
    junction_indices = {node: index for index, node in enumerate(junctions)}
    derivatives: dict[_Node, dict[int, Any]] = {}
    partials = []
    for node in graph:
        by_source: dict[int, Any] = {}
        for parent, outer in node.partials:
            for source, inner in derivatives[parent].items():
                term = _multiply_derivatives(outer, inner)
                by_source[source] = by_source[source] + term if source in by_source else term
        if node in junction_indices:
            for source, derivative in by_source.items():
                is_one = equals_scalar(derivative, 1)
                number = None if is_one else builder.add_operand(derivative, junctions[node])
                partials.append(PartialDerivative(junction_indices[node], source, number))
            by_source = {junction_indices[node]: 1}
        derivatives[node] = by_source
    return partials


def _multiply_derivatives(a: Any, b: Any) -> Any:
    """Return the product as a float, since adding two booleans would give their logical or."""
    a, b = (1.0 * x if getattr(x, "dtype", None) == np.bool else x for x in (a, b))
    return b if equals_scalar(a, 1) else a if equals_scalar(b, 1) else a * b
