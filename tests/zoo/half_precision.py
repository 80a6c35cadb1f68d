"""A scan that rounds its inputs and outputs to bfloat16, so that it cannot be run in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import tbp_verify as tv

HALF_FAULTS = [
    "state lost at chunk boundary",
    "cotangent lost at chunk boundary",
    "one entry lost",
    "5% too large",
]


def round_to_bfloat16(values):
    return np.asarray(values).astype(ml_dtypes.bfloat16).astype(float)


def compute_scan(decays, inputs):
    """Compute h[t] = decays[t] h[t-1] + inputs[t] as a parallel scan."""
    decays, states, lag = decays.copy(), inputs.copy(), 1
    while lag < len(states):
        states[lag:] += decays[lag:] * states[:-lag]
        decays[lag:] *= decays[:-lag].copy()
        lag *= 2
    return states


@dataclass
class HalfScan:
    """A scan over two chunks, whose parameters are a decay and an input for each step."""

    fault: str = ""
    seed: int = 0
    chunk_length: int = 64

    def __post_init__(self):
        logits, inputs, upstream = np.random.default_rng(self.seed).normal(
            size=(3, 2 * self.chunk_length, 8)
        )
        blocks = {"decays": 1 / (1 + np.exp(-2 - logits)), "inputs": inputs}
        self.params = {name: block.astype(ml_dtypes.bfloat16) for name, block in blocks.items()}
        self.upstream = round_to_bfloat16(upstream)

    def _run_forward_backward(self, params, upstream, fault):
        steps, boundary = len(upstream), slice(self.chunk_length, self.chunk_length + 1)
        decays, inputs = (round_to_bfloat16(params[name][:steps]) for name in ("decays", "inputs"))
        states, backward_decays = compute_scan(decays, inputs), decays.copy()
        previous_states = np.vstack([0 * states[:1], states[:-1]])
        backward_decays[boundary] *= fault != "cotangent lost at chunk boundary"
        previous_states[boundary] *= fault != "state lost at chunk boundary"
        previous_states[boundary, 0] *= fault != "one entry lost"
        cotangents = compute_scan(np.roll(backward_decays, -1, 0)[::-1], upstream[::-1])[::-1]
        grads = {name: np.zeros(block.shape) for name, block in params.items()}
        grads["decays"][:steps] = (
            cotangents * previous_states * (1.05 if fault == "5% too large" else 1)
        )
        grads["inputs"][:steps] = cotangents
        return states, grads

    def fn(self, params, upstream):
        states, grads = self._run_forward_backward(params, upstream, self.fault)
        return np.sum(round_to_bfloat16(states) * upstream), {
            k: round_to_bfloat16(v) for k, v in grads.items()
        }

    @property
    def true_errors(self):
        analytical = self.fn(self.params, self.upstream)[1]
        expected = self._run_forward_backward(self.params, self.upstream, fault="")[1]
        return {
            k: np.linalg.norm(analytical[k] - expected[k]) / np.linalg.norm(expected[k])
            for k in expected
        }

    def check(self, **options):
        data = (self.upstream,)
        return tv.check(self.fn, self.params, data, seed=self.seed, fresh=False, **options)
