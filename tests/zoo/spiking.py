"""Gradients that are not the derivative of their loss, each with a step that defines it."""

import numpy as np

import tbp_verify as tv

LEAK = 0.8


def _make_network(seed, cell, cell_derivative, feedback, sign, chunk_length):
    """Return `check` arguments for leaky units, whose outputs `cell(v)` feed back."""
    rng = np.random.default_rng(seed)
    params = {"U": rng.normal(size=(5, 3)), "W": rng.normal(size=(5, 5)) / 3}
    params["V"] = rng.normal(size=(2, 5))

    def step(p, state, x, y):
        v = LEAK * state["v"] + p["U"] @ x + p["W"] @ state["z"]
        z = cell(v)
        out = p["V"] @ tv.stop(z) + tv.stop(feedback(p)) @ (z - tv.stop(z))
        return {"v": v, "z": z}, np.sum((out - y) ** 2) / 2

    def fn(p, xs, ys):
        states, loss = [initial_state], 0.0
        for x, y in zip(xs, ys, strict=True):
            state, step_loss = step(p, states[-1], x, y)
            states.append(state)
            loss += step_loss
        grads, dv = {name: np.zeros_like(block) for name, block in p.items()}, np.zeros(5)
        for t in reversed(range(len(xs))):
            residual = p["V"] @ states[t + 1]["z"] - ys[t]
            dz = feedback(p).T @ residual + p["W"].T @ dv
            dv = LEAK * dv + dz * cell_derivative(states[t + 1]["v"])
            grads["V"] += np.outer(residual, states[t + 1]["z"])
            grads["U"] += sign * np.outer(dv, xs[t])
            grads["W"] += sign * np.outer(dv, states[t]["z"])
            dv = dv * (t % chunk_length > 0)
        return loss, grads

    initial_state = {"v": np.zeros(5), "z": np.zeros(5)}
    data = rng.normal(size=(8, 3)), rng.normal(size=(8, 2))
    return {"fn": fn, "params": params, "data": data, "step": step, "state": initial_state}


def make_spiking_network(seed, sign=1, chunk_length=np.inf):
    def compute_surrogate(v):
        return 1 / (1 + np.abs(v - 0.5)) ** 2

    def compute_spikes(v):
        stopped = tv.stop(v)
        return (stopped > 0.5) + compute_surrogate(stopped) * (v - stopped)

    return _make_network(
        seed, compute_spikes, compute_surrogate, lambda p: p["V"], sign, chunk_length
    )


def make_feedback_network(seed, sign=1):
    feedback = np.random.default_rng(seed + 1).normal(size=(2, 5))
    return _make_network(
        seed, np.tanh, lambda v: 1 - np.tanh(v) ** 2, lambda _: feedback, sign, np.inf
    )
