"""The reference implementation: the model's equations, unrolled with a stop-gradient at each cut.

It favors readability over speed, and shares no derivative code with the engine.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import autograd
import autograd.numpy as anp
import numpy as np
from numpy.typing import NDArray

from tbp_verify.backends.autograd_internals import getval
from tbp_verify.backends.stop_gradient import override_stop
from tbp_verify.core import limits
from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import (
    FULL,
    CellRule,
    Chunk,
    Custom,
    Cut,
    Layerwise,
    LinkRule,
    Order,
    RandomRule,
    Rule,
    Shifted,
    Snap1,
    parse_rule,
)
from tbp_verify.gradients import create_rule_rng
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.architecture import BIAS, INPUT, Gate, Model
from tbp_verify.models.case import Case
from tbp_verify.models.losses import LOSSES

Values = dict[str, Any]  # real, complex or autograd-traced arrays
Stop = Callable[[Any], Any]
StepIndices = NDArray[np.int_]

_LOSS_CHUNK_LENGTH = 32  # steps whose losses are computed together


def _transpose_blocks(params: Values) -> Values:
    return {name: block.T for name, block in params.items()}


def _compute_affine(
    gate: Gate, weights: Values, get_operand: Callable[[str, str], Any], row_count: int
) -> Any:
    """Sum `get_operand(block, source) @ weights[block]` over the gate's blocks, plus its bias."""
    terms = [anp.dot(get_operand(b, s), weights[b]) for s, b in gate.blocks.items() if s != BIAS]
    z = sum(terms[1:], terms[0]) if terms else np.zeros((row_count, 1))
    return z + weights[gate.blocks[BIAS]] if BIAS in gate.blocks else z


def _run_step(
    model: Model,
    rule: Rule,
    weights: Values,
    stop: Stop,
    x: Array,
    factors: Mapping[str, float],
    state: Values,
    edge_state: Values | None,
) -> Values:
    """Advance one copy of the state.

    Args:
        model: The model.
        rule: The rule; only `Snap1` needs special handling here.
        weights: The transposed parameter blocks.
        stop: The stop-gradient function.
        x: The input of this step.
        factors: The factor that scales the cotangent at each affected link.
        state: The previous state, which the carries read.
        edge_state: The copy of the previous state that the edges read, or None to detach them.

    Returns:
        The state after this step.
    """
    current, stopped = {INPUT: x}, {name: stop(value) for name, value in state.items()}

    def get_operand(link: str, source: str) -> Any:
        if source in current:
            return current[source]
        previous, factor = edge_state if link in model.edges else state, factors.get(link, 1)
        if previous is None or factor == 0:
            return stopped[source]
        if factor == 1:
            return previous[source]
        return stopped[source] + factor * (previous[source] - stopped[source])

    def compute_preactivation(gate: Gate) -> Any:
        z = _compute_affine(gate, weights, get_operand, len(x))
        for source, block in gate.blocks.items():
            if isinstance(rule, Snap1) and block in model.edges:
                # This term has the value zero, and restores the derivative of the edge's diagonal.
                mask = model.make_diagonal_mask(block, weights[block].T.shape).T
                z = z + anp.dot(state[source] - stopped[source], stop(weights[block]) * mask)
        return z

    for stage_index, stage in enumerate(model.stages):
        links = [model.carry_links.get((stage_index, name), name) for name in stage.carries]
        carries = map(get_operand, links, stage.carries, strict=True)
        arguments = [*map(compute_preactivation, stage.gates), *carries]
        current |= zip(stage.states, stage.compute_states(arguments), strict=True)
    return {name: current[name] for name in state}


def _gather_steps(array: Array, step_indices: StepIndices) -> Array:
    """Select steps of a (T, B, ...) array, and merge them into the batch axis."""
    return array[step_indices].reshape(-1, *array.shape[2:])


def _compute_loss(case: Case, weights: Values, step_indices: StepIndices, states: Values) -> Any:
    """Compute the loss of the given steps from the states after them, merged into one batch."""
    gather = partial(_gather_steps, step_indices=step_indices)
    loss = sum((gather(signal) * states[name]).sum() for name, signal in case.signals.items())
    if (readout := case.model.readout) and case.targets is not None:
        sources, targets = states | {INPUT: gather(case.inputs)}, gather(case.targets)
        z = _compute_affine(readout, weights, lambda _, source: sources[source], len(targets))
        losses = LOSSES[case.loss].function(z, ACTIVATIONS[readout.activation], targets)
        loss = loss + (gather(case.mask) * losses).sum()
    return loss


class _SpanGroup(NamedTuple):
    """Spans of equal shape, which are unrolled together as one batch."""

    starts: StepIndices
    burn_in: int  # the number of leading steps whose losses belong to other spans
    length: int


def _group_spans(rule: Rule, steps: int) -> list[_SpanGroup]:
    spans, starts = list(rule.iter_spans(steps)), defaultdict(list)
    # The spans that start at step 0 are prefixes of one span.
    starts[0, max(span.stop for span in spans if span.start == 0)].append(0)
    for start, first, end in spans:
        if start > 0:
            starts[first - start, end - start].append(start)
    return [_SpanGroup(np.array(group), *shape) for shape, group in starts.items()]


def _compute_state_history(case: Case, steps: int) -> Blocks:
    """Return each state's initial value, followed by its value after each of `steps` steps."""
    states, weights = [case.state], _transpose_blocks(case.params)
    for x in case.inputs[:steps]:
        states.append(_run_step(case.model, FULL, weights, getval, x, {}, states[-1], None))
    return {name: np.array([state[name] for state in states]) for name in case.state}


def compute_unrolled_loss(case: Case, rule: Rule, params: Values, stop: Stop) -> Any:
    """Compute the loss so that its derivative by `params` is the gradient under `rule`."""
    model, weights = case.model, _transpose_blocks(params)
    affected_links, step_factors = frozenset[str](), [1.0] * case.steps
    if isinstance(rule, LinkRule) and not isinstance(rule, Chunk):  # a Chunk is cut by its spans
        affected_links = rule.get_affected_links(model.links)
        step_factors = list(rule.get_factors(case.steps))
    readout_sources = model.readout.sources if model.readout else ()
    loss_states = {*case.signals, *readout_sources} & case.state.keys()
    groups, total = _group_spans(rule, case.steps), 0.0
    history = _compute_state_history(case, max(int(group.starts.max()) for group in groups))
    for starts, burn_in, length in groups:
        initial_state = {name: _gather_steps(history[name], starts) for name in history}
        # A cotangent in copy n may cross n more edges.
        copies, outputs = [initial_state] * _count_state_copies(case, rule), []
        for offset in range(length):
            x = _gather_steps(case.inputs, starts + offset)
            factors = dict.fromkeys(affected_links, step_factors[offset])
            edge_copies = [None, *copies[:-1]] if isinstance(rule, CellRule) else copies
            pairs = zip(copies, edge_copies, strict=True)
            copies = [_run_step(model, rule, weights, stop, x, factors, *pair) for pair in pairs]
            outputs.append(copies[-1])
        # Use chunks, since autograd's concatenate is quadratic in the number of arrays.
        for first in range(burn_in, length, _LOSS_CHUNK_LENGTH):
            chunk = outputs[first : first + _LOSS_CHUNK_LENGTH]
            step_indices = first + np.arange(len(chunk))[:, None] + starts
            states = {name: anp.concatenate([out[name] for out in chunk]) for name in loss_states}
            total = total + _compute_loss(case, weights, step_indices.ravel(), states)
    return total


def _count_state_copies(case: Case, rule: Rule) -> int:
    return min(rule.max_crossings + 1, case.steps) if isinstance(rule, Order) else 1


def _decompose_rule(case: Case, rule: Rule) -> Iterator[tuple[float, Rule, list[str]]]:
    """Yield the (weight, simpler rule, blocks) terms whose gradients sum to that of `rule`."""
    model = case.model
    if isinstance(rule, Shifted):
        for weight, component in rule.iter_components(case.steps):
            yield weight, component, model.blocks
    elif isinstance(rule, Layerwise):
        readout = model.blocks[len(model.cell_blocks) :]
        for layer_index, (blocks, links) in enumerate(model.get_layer_cuts()):
            yield 1.0, Cut(rule.name, links), blocks + (readout if layer_index == 0 else [])
    else:
        yield 1.0, rule, model.blocks


def _resolve_rule(case: Case, rule: str | Rule, seed: int) -> Rule:
    """Validate the arguments, parse `rule`, and sample it if it is random."""
    if not isinstance(case, Case):
        raise InputError(f"case has type {type(case).__name__}, not Case; use tv.gradient")
    rule = parse_rule(rule)
    if isinstance(rule, Custom):
        raise InputError(f"rule {rule.name!r} is a function and has no reference; use tv.compare")
    if isinstance(rule, RandomRule):
        return rule.draw_sample(create_rule_rng(seed), case.steps)
    return rule


def count_unrolled_steps(case: Case, rule: Rule) -> int:
    """Count the sequential steps of the reference, which determine its cost."""
    if isinstance(rule, Shifted):  # it may have too many terms to enumerate
        return min(rule.length, case.steps) * case.steps
    groups = (*_group_spans(term, case.steps) for _, term, _ in _decompose_rule(case, rule))
    return _count_state_copies(case, rule) * sum(group.length for group in groups)


def _check_resource_limits(
    case: Case, rule: Rule, *, floats_per_step: float, floats_per_row: float
) -> None:
    steps = count_unrolled_steps(case, rule)
    if max(steps, case.steps) > limits.MAX_UNROLLED_STEPS:
        raise InputError(
            f"the reference would unroll {max(steps, case.steps):,} steps for {rule}, and the "
            f"limit is {limits.MAX_UNROLLED_STEPS:,}; reduce steps or the rule's length"
        )
    groups, copy_count = _group_spans(rule, case.steps), _count_state_copies(case, rule)
    steps_per_term = copy_count * sum(group.length for group in groups)
    row_count = copy_count * case.batch * sum(len(group.starts) * group.length for group in groups)
    parameter_count = sum(block.size for block in case.params.values())
    graph_size = steps_per_term * floats_per_step + row_count * floats_per_row
    limits.check_resource_limits(
        "the reference",
        float_count=graph_size + 6 * parameter_count,
        operation_count=6 * row_count * parameter_count * steps / steps_per_term,
        sizes_to_reduce="steps, batch or the rule's length",
    )


@np.errstate(all="ignore")
def reference_gradient(case: Case, rule: str | Rule = "full", *, seed: int = 0) -> Blocks:
    """Compute a rule's gradient with autograd, independently of `gradient` and far more slowly.

    Args:
        case: A `Case`. The result of `unroll` is not supported.
        rule: A rule name such as "tbp" or "chunk:8".
        seed: The seed of a random rule. It gives the same sample as in `gradient`.

    Returns:
        The gradient of each parameter block, by name.

    Raises:
        InputError: If `case` is not a `Case`, if `rule` is invalid or is a function, or if the
            computation exceeds the step, memory or operation limit.
    """
    rule, model = _resolve_rule(case, rule, seed), case.model
    instruction_count = sum(len(stage.program.instructions) for stage in model.stages)
    operation_count = 4 * len(model.blocks) + instruction_count
    # autograd stores each step's masked copy of the edges.
    mask_size = isinstance(rule, Snap1) * sum(case.params[edge].size for edge in model.edges)
    _check_resource_limits(
        case,
        rule,
        floats_per_step=150 * operation_count + mask_size,
        floats_per_row=operation_count * max(len(block) for block in case.params.values()),
    )
    total = {name: np.zeros(block.shape) for name, block in case.params.items()}
    for weight, term, blocks in _decompose_rule(case, rule):
        gradient = autograd.grad(compute_unrolled_loss, 2)(case, term, case.params, getval)
        for name in blocks:
            total[name] += weight * gradient[name]
    return total


@np.errstate(all="ignore")
def compute_complex_step_derivative(
    case: Case, rule: str | Rule, direction: Mapping[str, Any], *, seed: int = 0
) -> float:
    """Compute the rule's directional derivative by a complex step, without derivative code."""
    rule, step_size = _resolve_rule(case, rule, seed), 1e-40
    if not case.model.is_analytic:
        raise InputError(
            f"model {case.model.name!r} is not analytic, so a complex step cannot differentiate "
            "it; use tv.reference_gradient"
        )
    _check_resource_limits(
        case, rule, floats_per_step=0, floats_per_row=2 * sum(case.units.values())
    )
    derivative = 0.0
    for weight, term, blocks in _decompose_rule(case, rule):
        params = dict(case.params)
        for name in blocks:
            params[name] = params[name] + 1j * step_size * direction.get(name, 0)
        # The derivative is in the imaginary part, so np.real is the stop-gradient.
        with override_stop(np.real):
            loss = compute_unrolled_loss(case, term, params, np.real)
        derivative += weight * float(np.imag(loss)) / step_size
    return derivative
