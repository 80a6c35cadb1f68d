"""RFLO with random feedback, verified and compared with BPTT."""

from functools import partial

import autograd.numpy as anp
import numpy as np

import tbp_verify as tv

UNIT_COUNT, INPUT_SIZE, OUTPUT_SIZE, STEP_COUNT = 8, 3, 2, 20
LEAK_RATE = 0.25  # the time step over the neurons' time constant

rng = np.random.default_rng(0)
FEEDBACK = rng.normal(0, 0.5, (OUTPUT_SIZE, UNIT_COUNT))
INITIAL_STATE = {"h": np.zeros(UNIT_COUNT), "sent": np.zeros(UNIT_COUNT)}


def run_step(params, state, x, target, feedback=None):
    """The activity is in the state twice: `h` for a neuron itself, and `sent` for the others."""
    activation = anp.tanh(params["input"] @ x + params["recurrent"] @ state["sent"])
    h = (1 - LEAK_RATE) * state["h"] + LEAK_RATE * activation
    if feedback is None:
        y = params["output"] @ h
    else:  # the same value, but the cotangent propagates through `feedback`
        y = params["output"] @ tv.stop(h) + feedback @ (h - tv.stop(h))
    return {"h": h, "sent": h}, anp.sum((y - target) ** 2) / 2


def compute_rflo(params, xs, targets, is_faulty=False):
    """Return the loss and the RFLO gradient. The faulty trace reads the new activity."""
    h, loss, output_gradient = INITIAL_STATE["h"], 0.0, np.zeros((OUTPUT_SIZE, UNIT_COUNT))
    trace = synapse_gradient = np.zeros((UNIT_COUNT, INPUT_SIZE + UNIT_COUNT))
    for x, target in zip(xs, targets, strict=True):
        activation = np.tanh(params["input"] @ x + params["recurrent"] @ h)
        previous_h, h = h, (1 - LEAK_RATE) * h + LEAK_RATE * activation
        presynaptic = np.concatenate([x, h if is_faulty else previous_h])
        trace = (1 - LEAK_RATE) * trace + LEAK_RATE * np.outer(1 - activation**2, presynaptic)

        residual = params["output"] @ h - target
        synapse_gradient = synapse_gradient + (residual @ FEEDBACK)[:, None] * trace
        output_gradient = output_gradient + np.outer(residual, h)
        loss += residual @ residual / 2
    return loss, {
        "input": synapse_gradient[:, :INPUT_SIZE],
        "recurrent": synapse_gradient[:, INPUT_SIZE:],
        "output": output_gradient,
    }


def rflo_rule(case, rng):
    return compute_rflo(case.params, *case.data)[1]


shapes = {
    "input": (UNIT_COUNT, INPUT_SIZE),
    "recurrent": (UNIT_COUNT, UNIT_COUNT),
    "output": (OUTPUT_SIZE, UNIT_COUNT),
}
params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
data = rng.normal(size=(STEP_COUNT, INPUT_SIZE)), rng.normal(size=(STEP_COUNT, OUTPUT_SIZE))

# RFLO is intended to drop the paths between neurons, and to backpropagate through FEEDBACK.
run_feedback_step = partial(run_step, feedback=FEEDBACK)
verdict = tv.assert_gradient(
    compute_rflo, params, data, "cut:sent", run_feedback_step, INITIAL_STATE
)
feedback_case = tv.unroll(run_feedback_step, params, INITIAL_STATE, data)
tv.assert_aligned(feedback_case, rflo_rule, against="cut:sent")
comparison = tv.compare(tv.unroll(run_step, params, INITIAL_STATE, data), rflo_rule, against="full")
compute_faulty = partial(compute_rflo, is_faulty=True)
faulty_verdict = tv.check(
    compute_faulty, params, data, "cut:sent", run_feedback_step, INITIAL_STATE
)
print(verdict, comparison, faulty_verdict, sep="\n\n")
