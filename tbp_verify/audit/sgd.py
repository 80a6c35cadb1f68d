"""SGD with batch size 1 that reuses one tape, avoiding the cost of a `Case` per sequence."""

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rules import FULL, Rule, Tbptt, parse_rule
from tbp_verify.gradients.engine.backward_pass import BackwardPass
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.architecture import INPUT, Model
from tbp_verify.models.case import Case
from tbp_verify.models.losses import LOSSES


@np.errstate(all="ignore")
def run_sgd(
    model: str | Model,
    params: Blocks,
    rule: str | Rule,
    learning_rate: float,
    inputs: Array,
    lengths: NDArray[np.int_],
    targets: Array,
) -> tuple[Blocks, Array]:
    """Apply one update per sequence, under a `rule` that needs a single backward pass.

    Sequence n is `inputs[: lengths[n], n]`, and its initial state is zero. Its loss is half the
    squared difference between its last output and `targets[n]`.

    Returns:
        The final parameters, and each sequence's last output before its update.

    Raises:
        ValueError: If an entry of `lengths` is not in the range from 1 to `len(inputs)`.
    """
    rule, max_length = parse_rule(rule), len(inputs)
    if not 1 <= lengths.min() <= lengths.max() <= max_length:
        raise ValueError(
            f"lengths ranges from {lengths.min()} to {lengths.max()}; "
            f"pass lengths from 1 to len(inputs)={max_length}"
        )
    tape = Tape(Case(model, params, inputs[:, 0], np.zeros((max_length, targets.shape[1]))))
    # With a single loss, a windowed gradient is the full gradient of the last steps.
    start_steps = rule.get_start_steps(max_length)
    backward_pass = BackwardPass(tape.sized_model, FULL if isinstance(rule, Tbptt) else rule)
    forward, backward = tape.forward, backward_pass.plan
    values, cotangents = tape.workspace, backward_pass.propagate_cotangents(tape)

    # Views into the two workspaces, which stay valid for all sequences.
    readout = tape.case.model.gates[-1]
    input_buffer = values.get_history(forward.external_inputs[INPUT])[:, 0]
    preactivations = tape.get_preactivations(readout.name)[:, 0]
    output_cotangents = values.get_history(forward.output_cotangent)[:, 0]
    accumulators = [values[slot] for slot in forward.signals.values()]
    accumulators += [cotangents[slot] for slot in backward.carried_cotangents.values()]
    updates = [(values.vector[: len(cotangents.vector)], cotangents.vector)]
    for block, slot in forward.readout_gradient.items():
        updates.append((values[forward.weights[block]], values[slot]))

    activation, loss_derivative = ACTIVATIONS[readout.activation], LOSSES["squared"].derivative
    sequences = np.ascontiguousarray(inputs.swapaxes(0, 1))
    last_preactivations = np.empty(targets.shape)
    for index, length in enumerate(lengths.tolist()):
        last_step = length - 1
        input_buffer[:] = sequences[index]
        values.run_batched(forward.precompute, 0, length)
        values.run_forward(forward.step, length)
        values.run_batched(forward.readout, last_step, length)
        last_preactivations[index] = preactivations[last_step]
        if learning_rate:
            # The gradient is linear in the cotangent, so scaling the cotangent yields the update.
            cotangent = loss_derivative(preactivations[last_step], activation, targets[index])
            output_cotangents[last_step] = -learning_rate * cotangent
            for accumulator in accumulators:
                accumulator.fill(0)
            values.run_batched(forward.readout_backward, last_step, length)
            cotangents.run_reverse(backward.step, start_steps[last_step], length)
            cotangents.run_batched(backward.gradient, start_steps[last_step], length)
            for weights, update in updates:
                weights += update
    final_params = tape.sized_model.split_into_blocks(values.vector.copy())
    return final_params, activation.evaluate_array(last_preactivations)
