"""e-prop on adaptive spiking neurons, verified and compared with BPTT."""

from functools import partial

import autograd.numpy as anp
import numpy as np

import tbp_verify as tv

UNIT_COUNT, INPUT_SIZE, OUTPUT_SIZE, STEP_COUNT = 8, 4, 2, 30
THRESHOLD, ADAPTATION = 0.6, 0.5
VOLTAGE_DECAY, ADAPTATION_DECAY, OUTPUT_DECAY = 0.8, 0.95, 0.7
INITIAL_STATE = dict.fromkeys(["v", "a", "z", "sent"], np.zeros(UNIT_COUNT))
INITIAL_STATE["y"] = np.zeros(OUTPUT_SIZE)


def compute_surrogate_derivative(excess):
    return 0.3 / (1 + np.abs(excess)) ** 2


def compute_spikes(excess):
    detached = tv.stop(excess)
    return (detached > 0) + compute_surrogate_derivative(detached) * (excess - detached)


def run_step(params, state, x, target):
    """The spikes are in the state twice: `z` for a neuron itself, and `sent` for the others."""
    reset = THRESHOLD * tv.stop(state["z"])
    current = params["input"] @ x + params["recurrent"] @ state["sent"]
    v = VOLTAGE_DECAY * state["v"] + current - reset
    a = ADAPTATION_DECAY * state["a"] + state["z"]
    z = compute_spikes(v - THRESHOLD - ADAPTATION * a)
    y = OUTPUT_DECAY * state["y"] + params["output"] @ z
    return {"v": v, "a": a, "z": z, "sent": z, "y": y}, anp.sum((y - target) ** 2) / 2


def compute_eprop(params, xs, targets, is_faulty=False):
    """Return the loss and the e-prop gradient. The faulty version ignores the adaptation."""
    state, loss = INITIAL_STATE, 0.0
    # Eligibility traces: derivatives of each neuron's variables with respect to its own weights.
    v_trace = a_trace = z_trace = filtered_trace = np.zeros((UNIT_COUNT, INPUT_SIZE + UNIT_COUNT))
    synapse_gradient = np.zeros_like(v_trace)
    spike_train, output_gradient = np.zeros(UNIT_COUNT), np.zeros((OUTPUT_SIZE, UNIT_COUNT))
    for x, target in zip(xs, targets, strict=True):
        v_trace = VOLTAGE_DECAY * v_trace + np.concatenate([x, state["z"]])
        a_trace = ADAPTATION_DECAY * a_trace + z_trace
        state, step_loss = run_step(params, state, x, target)
        derivative = compute_surrogate_derivative(state["v"] - THRESHOLD - ADAPTATION * state["a"])
        z_trace = derivative[:, None] * (v_trace if is_faulty else v_trace - ADAPTATION * a_trace)
        filtered_trace = OUTPUT_DECAY * filtered_trace + z_trace
        spike_train = OUTPUT_DECAY * spike_train + state["z"]

        residual = state["y"] - target
        learning_signal = residual @ params["output"]
        synapse_gradient = synapse_gradient + learning_signal[:, None] * filtered_trace
        output_gradient = output_gradient + np.outer(residual, spike_train)
        loss += step_loss
    return loss, {
        "input": synapse_gradient[:, :INPUT_SIZE],
        "recurrent": synapse_gradient[:, INPUT_SIZE:],
        "output": output_gradient,
    }


def eprop_rule(case, rng):
    return compute_eprop(case.params, *case.data)[1]


rng = np.random.default_rng(0)
shapes = {
    "input": (UNIT_COUNT, INPUT_SIZE),
    "recurrent": (UNIT_COUNT, UNIT_COUNT),
    "output": (OUTPUT_SIZE, UNIT_COUNT),
}
params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
input_spikes = 1.0 * (rng.random((STEP_COUNT, INPUT_SIZE)) < 0.4)
data = input_spikes, rng.normal(size=(STEP_COUNT, OUTPUT_SIZE))

# e-prop is intended to drop the paths from one neuron to another, and no others.
verdict = tv.assert_gradient(compute_eprop, params, data, "cut:sent", run_step, INITIAL_STATE)
case = tv.unroll(run_step, params, INITIAL_STATE, data)
tv.assert_aligned(case, eprop_rule, against="cut:sent")
comparison = tv.compare(case, eprop_rule, against="full")
compute_faulty = partial(compute_eprop, is_faulty=True)
faulty_verdict = tv.check(compute_faulty, params, data, "cut:sent", run_step, INITIAL_STATE)
print(verdict, comparison, faulty_verdict, sep="\n\n")
