"""`check` on tiny networks in Flax, Keras and PyTorch, where each call has a high fixed cost."""

from timing import print_header, print_row  # isort: skip

import os
import time

os.environ["KERAS_BACKEND"] = "torch"

import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from flax import linen

import tbp_verify as tv

STEPS = 20
XS, YS = np.random.default_rng(0).normal(size=(2, STEPS, 2, 4)).astype(np.float32)


def make_flax_program(jit):
    model = linen.RNN(linen.LSTMCell(4), time_major=True)

    def compute_loss(params, xs, ys):
        start = jnp.zeros((2, 4), xs.dtype)
        return jnp.mean((model.apply(params, xs, initial_carry=(start, start)) - ys) ** 2)

    def step(params, state, x, y):
        state, h = model.cell.apply({"params": params["params"]["cell"]}, state, x)
        return state, jnp.mean((h - y) ** 2)

    params = model.init(jax.random.key(0), XS)
    arguments = {"fn": jit(jax.value_and_grad(compute_loss)), "params": params, "data": (XS, YS)}
    return arguments | {"step": jit(step), "state": (jnp.zeros((2, 4)),) * 2}


def make_keras_program():
    def compute_loss_and_gradient(layer, xs, ys):
        loss = (layer(xs) - ys).square().mean()
        loss.backward()
        return loss, {name: tensor.grad for name, tensor in layer.named_parameters()}

    layer = keras.layers.LSTM(4, return_sequences=True)
    data = tuple(torch.tensor(array).transpose(0, 1) for array in (XS, YS))
    layer(data[0])
    return {"fn": compute_loss_and_gradient, "params": layer, "data": data, "time_axis": 1}


def make_torch_program():
    def step(cell, state, x, y):
        h, c = cell(x, state)
        return (h, c), (h - y).square().sum()

    def compute_loss_and_gradient(cell, xs, ys):
        state, total = None, 0
        for t, data in enumerate(zip(xs, ys, strict=True)):
            state = (state[0].detach(), state[1]) if t and t % 8 == 0 else state
            state, loss = step(cell, state, *data)
            total = total + loss
        total.backward()
        return total, {name: tensor.grad for name, tensor in cell.named_parameters()}

    data = torch.tensor(XS), torch.tensor(YS)
    cell = torch.nn.LSTMCell(4, 4)
    return {
        "fn": compute_loss_and_gradient,
        "params": cell,
        "data": data,
        "step": step,
        "expect": "chunk:8",
    }


PROGRAMS = {
    "Flax LSTM with a `step`": lambda: make_flax_program(jax.jit),
    "The same with no `jit`": lambda: make_flax_program(lambda function: function),
    "Keras LSTM": make_keras_program,
    "PyTorch loop that detaches only `h`": make_torch_program,
}

if __name__ == "__main__":
    print_header(f"4 units, T = {STEPS}", "Verdict", "Time")
    for name, make_program in PROGRAMS.items():
        keras.utils.set_random_seed(0)
        jax.clear_caches()
        arguments, start = make_program(), time.perf_counter()
        verdict = tv.check(**arguments)
        print_row(name, verdict.status, f"{time.perf_counter() - start:.1f} s")
