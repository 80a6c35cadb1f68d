"""Scans and linear attention, with hand-written backward passes. Their data are batch-first."""

from dataclasses import dataclass

import numpy as np

from zoo.cells import compute_sigmoid
from zoo.network import Program

CHUNK_LENGTH = 4


@dataclass
class Scan:
    """h[t] = sigmoid(x[t] A + bias) h[t-1] + x[t] B, with a given upstream gradient."""

    fault: str = ""
    scale: float = 1.0

    def make_program(self, steps=12, seed=0, std=0.3, expect="full"):
        rng = np.random.default_rng(seed)
        params = {name: rng.normal(0, std, (3, 5)) for name in "AB"} | {"bias": np.zeros(5)}
        data = rng.normal(size=(2, steps, 3)), self.scale * rng.normal(size=(2, steps, 5))
        return Program(self.fn, params, data, expect, self.step, np.zeros((2, 5)), time_axis=1)

    @staticmethod
    def step(p, h, x, upstream):
        h = compute_sigmoid(x @ p["A"] + p["bias"]) * h + x @ p["B"]
        return h, np.sum(h * upstream)

    def fn(self, p, xs, upstream):
        faults, steps = self.fault.split(" + "), xs.shape[1]
        decays, hs = compute_sigmoid(xs @ p["A"] + p["bias"]), [np.zeros((len(xs), 5))]
        for t in range(steps):
            hs.append(decays[:, t] * hs[-1] + xs[:, t] @ p["B"])
        d_input, d_decay, carry = np.zeros_like(decays), np.zeros_like(decays), 0.0
        for t in reversed(range(steps)):
            is_boundary, is_in_short_chunk = (
                t % CHUNK_LENGTH == 0,
                t >= steps - steps % CHUNK_LENGTH,
            )
            d_input[:, t] = carry + upstream[:, t]
            if "short chunk halved" in faults and is_in_short_chunk:
                d_input[:, t] /= 2
            d_decay[:, t] = d_input[:, t] * hs[t + ("decay uses next state" in faults)]
            carry = d_input[:, t] * (1 if "decay omitted" in faults else decays[:, t])
            if is_boundary and "state dropped between chunks" in faults:
                carry = 0 * carry
            if is_boundary and "state permuted between chunks" in faults:
                carry = np.roll(carry, 1, axis=-1)
            if t % 2 and "cotangent counted twice" in faults:
                carry = 2 * carry
        d_logit = d_decay * decays * (1 - decays)
        grads = {
            "A": np.einsum("btd,bth->dh", xs, d_logit),
            "B": np.einsum("btd,bth->dh", xs, d_input),
            "bias": None if "bias detached" in faults else d_logit.sum((0, 1)),
        }
        if "mean over the batch" in faults:
            grads["B"] /= len(xs)
        return np.sum(np.stack(hs[1:], axis=1) * upstream), grads


@dataclass
class Attention:
    """Causal linear attention, divided by the running sum of the keys."""

    fault: str = ""
    scale: float = 1.0

    def make_program(self, steps=9, seed=0, std=0.3, expect="full"):
        rng = np.random.default_rng(seed)
        params = {name: rng.normal(0, std, (3, 4)) for name in "QKV"}
        data = rng.normal(size=(2, steps, 3)), self.scale * rng.normal(size=(2, steps, 4))
        return Program(self.fn, params, data, expect, None, None, time_axis=1)

    def fn(self, p, xs, upstream):
        faults = self.fault.split(" + ")
        q, k, v = compute_sigmoid(xs @ p["Q"]), compute_sigmoid(xs @ p["K"]), xs @ p["V"]
        scores = np.tril(q @ k.mT)
        totals = scores.sum(-1, keepdims=True)
        out = scores @ v / totals
        d_numerator = np.tril(upstream @ v.mT / totals)
        d_denominator = np.tril(
            np.ones_like(scores) * -(upstream * out).sum(-1)[..., None] / totals
        )
        diagonal = -("mask excludes diagonal" in faults)
        d_scores = np.tril(d_numerator + d_denominator, diagonal)
        d_key_scores = (
            np.tril(d_numerator, diagonal) if "normaliser detached" in faults else d_scores
        )
        weights = np.tril(scores / totals, -("diagonal omitted" in faults) or diagonal)
        cotangents = {
            "Q": d_scores @ k * q * (1 - q) * (2 if "temperature omitted" in faults else 1),
            "K": d_key_scores.mT @ q * k * (1 - k),
            "V": weights.mT @ upstream,
        }
        return np.sum(out * upstream), {
            n: np.einsum("btd,bth->dh", xs, e) for n, e in cotangents.items()
        }


KERNELS = {"scan": Scan, "attention": Attention}
