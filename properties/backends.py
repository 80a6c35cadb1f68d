"""One LSTM in the engine and in each framework, with hand-written truncated loops."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv


class Autograd:
    def __init__(self):
        self.xp, self.array, self.stop = anp, np.array, autograd.tracer.getval
        self.grad = lambda loss, params: autograd.grad(loss)(params)

    def step(self, p, state, x, y):
        def compute_preactivation(name):
            return state["h"] @ p[f"{name}.h"].T + x @ p[f"{name}.x"].T + p[f"{name}.bias"]

        i, f, o = (
            1 / (1 + self.xp.exp(-compute_preactivation(name)))
            for name in ("input", "forget", "output")
        )
        c = f * state["c"] + i * self.xp.tanh(compute_preactivation("cell"))
        h = o * self.xp.tanh(c)
        return {"h": h, "c": c}, ((h @ p["readout.h"].T + p["readout.bias"] - y) ** 2).sum() / 2

    def convert_arguments(self, case):
        params, state = (
            {name: self.array(np.array(value)) for name, value in arrays.items()}
            for arrays in (case.params, case.state)
        )
        return params, state, [self.array(np.array(a)) for a in (case.inputs, case.targets)]

    def create_case(self, case):
        return tv.unroll(self.step, *self.convert_arguments(case))

    def compute_loop_gradient(self, case, rule):
        """Compute a rule's gradient with the framework alone, as a user would."""
        params, initial, (xs, ys) = self.convert_arguments(case)
        kind, _, argument = rule.partition(":")

        def run_steps(p, steps, state, get_detached_states=lambda t: ()):
            losses = []
            for t in steps:
                state = {
                    n: self.stop(v) if n in get_detached_states(t) else v for n, v in state.items()
                }
                state, loss = self.step(p, state, xs[t], ys[t])
                losses.append(loss)
            return state, losses

        def compute_total_loss(p, get_detached_states):
            return sum(run_steps(p, range(case.steps), initial, get_detached_states)[1])

        def compute_chunked_loss(p, length, offset=0):
            return compute_total_loss(p, lambda t: "hc" if t % length == offset else "")

        def compute_tbptt_loss(p, stride, reach):
            loss = 0
            for first in range(0, case.steps, stride):
                start, stop = max(0, first + stride - reach), min(first + stride, case.steps)
                state = {
                    n: self.stop(v) for n, v in run_steps(params, range(start), initial)[0].items()
                }
                loss = loss + sum(run_steps(p, range(start, stop), state)[1][first - start :])
            return loss

        losses = {
            "full": lambda p: compute_total_loss(p, lambda t: ""),
            "tbp": lambda p: compute_total_loss(p, lambda t: "h"),
            "cut": lambda p: compute_total_loss(p, lambda t: argument.split("+")),
            "chunk": lambda p: compute_chunked_loss(p, int(argument)),
            "shifted": lambda p: sum(
                compute_chunked_loss(p, k := int(argument), n) / k for n in range(int(argument))
            ),
            "window": lambda p: compute_tbptt_loss(p, 1, int(argument)),
            "tbptt": lambda p: compute_tbptt_loss(p, *map(int, argument.split(","))),
        }
        return {name: np.asarray(block) for name, block in self.grad(losses[kind], params).items()}


class Engine(Autograd):
    def create_case(self, case):
        return case


class Torch(Autograd):
    def __init__(self):
        torch = pytest.importorskip("torch")
        self.xp, self.array, self.stop = torch, torch.tensor, torch.Tensor.detach
        self.grad = lambda loss, params: torch.func.grad(loss)(params)


class Jax(Autograd):
    def __init__(self):
        jax = pytest.importorskip("jax")
        self.xp, self.array, self.stop = jax.numpy, jax.numpy.array, jax.lax.stop_gradient
        self.step = jax.jit(self.step)
        self.grad = lambda loss, params: jax.grad(loss)(params)
        self.in_float64 = lambda: jax.enable_x64(True)
