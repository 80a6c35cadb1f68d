"""Correct programs in various coding styles. Each returns the arguments of `check` for a seed."""

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval


def make_character_rnn(seed, steps=25, clip=5.0, inner_clip=np.inf, guard=0.0, transposed=False):
    """Use column vectors, token lists, a tuple of weights, and reused, clipped buffers."""
    rng = np.random.default_rng(seed)
    shapes = [(12, 7), (12, 12), (7, 12), (12, 1), (7, 1)]
    params = tuple(rng.normal(0, 0.01 * (shape[1] > 1), shape) for shape in shapes)
    buffers = [np.zeros(shape) for shape in shapes]

    def fn(params, sources, targets):
        U, W, V, b, c = params
        hs, ps = [np.zeros((12, 1))], []
        for token in sources:
            hs.append(np.tanh(U[:, [token]] + W @ hs[-1] + b))
            scores = np.exp(V @ hs[-1] + c)
            ps.append(scores / scores.sum())
        loss = -sum(np.log(p[token] + guard) for p, token in zip(ps, targets, strict=True))
        for buffer in buffers:
            buffer[:] = 0
        dU, dW, dV, db, dc = buffers
        carry = 0
        for t in reversed(range(len(sources))):
            dy = ps[t] - np.eye(7)[:, [targets[t]]]
            da = (V.T @ dy + carry).clip(-inner_clip, inner_clip) * (1 - hs[t + 1] ** 2)
            dV += dy @ hs[t + 1].T
            dW += da @ hs[t].T
            dU[:, [sources[t]]] += da
            db += da
            dc += dy
            carry = (W if transposed else W.T) @ da
        for buffer in buffers:
            buffer.clip(-clip, clip, out=buffer)
        return loss, buffers

    text = rng.permuted(np.arange(steps + 1) % 7).tolist()
    return {"fn": fn, "params": params, "data": (text[:-1], text[1:])}


def make_flat_vector_rnn(seed, steps=10, units=20, activation="tanh", dtype=float):
    """Keep all the weights in one vector, with a loss at the last step only."""
    rng = np.random.default_rng(seed)
    activate, derivative = {
        "tanh": (np.tanh, lambda h: 1 - h * h),
        "relu": (lambda a: np.maximum(a, 0), lambda h: h > 0),
        "linear": (lambda a: a, np.ones_like),
    }[activation]

    def fn(theta, xs):
        W, v = theta[:-units].reshape(units + 3, units), theta[-units:]
        h, concatenated, hs = np.zeros((4, units), theta.dtype), [], []
        for x in xs:
            concatenated.append(np.hstack([h, x, np.ones((4, 1), x.dtype)]))
            h = activate(concatenated[-1] @ W)
            hs.append(h)
        residual = h @ v - 1
        dW, dh = np.zeros_like(W), np.outer(2 * residual / 4, v)
        for u, out in zip(concatenated[::-1], hs[::-1], strict=True):
            da = dh * derivative(out)
            dW += u.T @ da
            dh = da @ W[:units].T
        return np.mean(residual**2), np.concatenate([dW.ravel(), 2 * residual @ h / 4])

    theta = rng.normal(0, 0.8 / units**0.5, (units + 4) * units).astype(dtype)
    return {"fn": fn, "params": theta, "data": (rng.normal(size=(steps, 4, 2)).astype(dtype),)}


def make_autograd_arguments(step, params, data, state, stopped=lambda t, name: False):
    """Differentiate the mean loss of `step` with autograd, detaching the `stopped` states."""

    def compute_loss(params, *data):
        current, total = state(params) if callable(state) else state, 0.0
        for t, items in enumerate(zip(*data, strict=True)):
            current = {k: getval(v) if stopped(t, k) else v for k, v in current.items()}
            current, step_loss = step(params, current, *items)
            total = total + step_loss
        return total / len(data[0])

    fn = autograd.value_and_grad(compute_loss)
    return {"fn": fn, "params": params, "data": data, "step": step, "state": state}


def make_two_layer_rnn(seed, steps=7, **options):
    """Use nested weights, a scalar, a learned initial state and an absolute loss."""
    rng = np.random.default_rng(seed)
    layers = [{"U": rng.normal(size=(n, 3)), "W": rng.normal(size=(3, 3)) / 2} for n in (2, 3)]
    params = {"layers": layers, "leak": 0.3, "start": rng.normal(size=3)}

    def step(p, state, x, y):
        low, high = p["layers"]
        h1 = anp.tanh(x @ low["U"] + state["h1"] @ low["W"])
        h2 = p["leak"] * state["h2"] + anp.tanh(h1 @ high["U"] + state["h2"] @ high["W"])
        return {"h1": h1, "h2": h2}, anp.sum(anp.abs(h2 - y))

    data = rng.normal(size=(steps, 2)), rng.normal(size=(steps, 3))
    return make_autograd_arguments(
        step, params, data, lambda p: {"h1": p["start"], "h2": np.zeros(3)}, **options
    )
