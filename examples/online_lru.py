"""Online learning in two layers of LRU, verified and compared with BPTT.

The weights are complex. Their gradient is dL/dRe - i dL/dIm, as in autograd and JAX.
"""

from functools import partial

import autograd.numpy as anp
import numpy as np

import tbp_verify as tv

UNIT_COUNT, FEATURE_COUNT, STEP_COUNT = 4, 3, 16
LAYERS = "lower", "upper"
INITIAL_STATE = {name: np.zeros(UNIT_COUNT, complex) for name in LAYERS}


def run_layer(params, h, u):
    h = params["decay"] * h + params["input"] @ u
    return h, anp.tanh(anp.real(params["output"] @ h))


def run_step(params, state, x, target):
    lower, u = run_layer(params["lower"], state["lower"], x)
    upper, y = run_layer(params["upper"], state["upper"], u)
    return {"lower": lower, "upper": upper}, anp.sum((y - target) ** 2) / 2


def compute_online_gradient(params, xs, targets, is_faulty=False):
    """Return the loss and the online gradient. The faulty trace conjugates the decay."""
    state, loss = dict(INITIAL_STATE), 0.0
    gradient = {name: dict.fromkeys(params[name], 0.0) for name in LAYERS}
    # How each unit's state depends on its own decay and input weights. The recurrence is diagonal,
    # so these traces are exact.
    decay_trace = dict(INITIAL_STATE)
    input_trace = {name: np.zeros((UNIT_COUNT, FEATURE_COUNT)) for name in LAYERS}
    for u, target in zip(xs, targets, strict=True):
        outputs = {}
        for name in LAYERS:
            decay = params[name]["decay"]
            trace_decay = decay.conj() if is_faulty else decay
            decay_trace[name] = trace_decay * decay_trace[name] + state[name]
            input_trace[name] = decay[:, None] * input_trace[name] + u
            state[name], u = run_layer(params[name], state[name], u)
            outputs[name] = u
        residual = u - target
        loss += residual @ residual / 2

        cotangent = residual
        for name in reversed(LAYERS):  # down the layers, but never back in time
            output_cotangent = cotangent * (1 - outputs[name] ** 2)
            state_cotangent = output_cotangent @ params[name]["output"]
            gradient[name]["output"] += np.outer(output_cotangent, state[name])
            gradient[name]["decay"] += state_cotangent * decay_trace[name]
            gradient[name]["input"] += state_cotangent[:, None] * input_trace[name]
            cotangent = np.real(state_cotangent @ params[name]["input"])
    return loss, gradient


def online_rule(case, rng):
    return compute_online_gradient(case.params, *case.data)[1]


def sample_layer(rng):
    return {
        "decay": rng.uniform(0.7, 0.95, UNIT_COUNT) * np.exp(1j * rng.uniform(0, 1, UNIT_COUNT)),
        "input": rng.normal(0, 0.2, (UNIT_COUNT, FEATURE_COUNT, 2)) @ [1, 1j],
        "output": rng.normal(0, 0.3, (FEATURE_COUNT, UNIT_COUNT, 2)) @ [1, 1j],
    }


rng = np.random.default_rng(0)
params = {name: sample_layer(rng) for name in LAYERS}
data = rng.normal(size=(STEP_COUNT, FEATURE_COUNT)), rng.normal(0, 0.5, (STEP_COUNT, FEATURE_COUNT))

# The upper layer's gradient is exact. The lower one's misses the paths through the upper's memory.
intended_rules = {"upper": "full", "lower": "cut:upper"}
verdict = tv.assert_gradient(
    compute_online_gradient, params, data, intended_rules, run_step, INITIAL_STATE
)
case = tv.unroll(run_step, params, INITIAL_STATE, data)
comparison = tv.compare(case, online_rule, against="full")
compute_faulty = partial(compute_online_gradient, is_faulty=True)
faulty_verdict = tv.check(compute_faulty, params, data, intended_rules, run_step, INITIAL_STATE)
print(verdict, comparison, faulty_verdict, sep="\n\n")
