"""UORO, a stochastic rule: verify that its mean equals the BPTT gradient."""

import autograd.numpy as anp
import numpy as np

import tbp_verify as tv

UNIT_COUNT, INPUT_SIZE, OUTPUT_SIZE, STEP_COUNT = 4, 2, 2, 8


def run_step(params, h, x, target):
    h = anp.tanh(params["cell"] @ anp.concatenate([h, x]))
    return h, anp.sum((params["output"] @ h - target) ** 2) / 2


def sample_uoro(case, rng, is_faulty=False):
    """Sample the gradient. The faulty version uses the same random signs at every step."""
    params, h = case.params, case.state
    gradient = {name: np.zeros_like(block) for name, block in params.items()}
    # The mean of their outer product is the derivative of the state by the cell's weights.
    state_factor, weight_factor = np.zeros(UNIT_COUNT), np.zeros_like(params["cell"])
    signs = rng.choice([-1.0, 1.0], UNIT_COUNT)
    for x, target in zip(*case.data, strict=True):
        presynaptic = np.concatenate([h, x])
        h = np.tanh(params["cell"] @ presynaptic)
        derivative = 1 - h**2
        propagated = derivative * (params["cell"][:, :UNIT_COUNT] @ state_factor)
        immediate = np.outer(signs * derivative, presynaptic)

        # Giving the two factors of each term the same norm lowers the variance.
        old_scale = compute_balancing_scale(weight_factor, propagated)
        new_scale = compute_balancing_scale(immediate, signs)
        state_factor = old_scale * propagated + new_scale * signs
        weight_factor = weight_factor / old_scale + immediate / new_scale
        if not is_faulty:
            signs = rng.choice([-1.0, 1.0], UNIT_COUNT)

        residual = params["output"] @ h - target
        gradient["cell"] += (residual @ params["output"] @ state_factor) * weight_factor
        gradient["output"] += np.outer(residual, h)
    return gradient


def compute_balancing_scale(first, second):
    return np.sqrt((np.linalg.norm(first) + 1e-9) / (np.linalg.norm(second) + 1e-9))


def sample_faulty_uoro(case, rng):
    return sample_uoro(case, rng, is_faulty=True)


rng = np.random.default_rng(0)
shapes = {"cell": (UNIT_COUNT, UNIT_COUNT + INPUT_SIZE), "output": (OUTPUT_SIZE, UNIT_COUNT)}
params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
data = rng.normal(size=(STEP_COUNT, INPUT_SIZE)), rng.normal(size=(STEP_COUNT, OUTPUT_SIZE))
case = tv.unroll(run_step, params, np.zeros(UNIT_COUNT), data)

# UORO is intended to equal BPTT in expectation, however noisy a single sample is.
verdict = tv.bias(case, sample_uoro, against="full", draws=2000)
assert verdict.status == "bounded"
comparison = tv.compare(case, sample_uoro, against="full")
faulty_verdict = tv.bias(case, sample_faulty_uoro, against="full", draws=2000)
print(verdict, comparison, faulty_verdict, sep="\n\n")
