"""A cell, a readout and a loss, with hand-written backpropagation through time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import tbp_verify as tv
from zoo.cells import CELLS

LATE_FAULT_ONSET = 12  # the first step that the "late" fault affects


class Program(NamedTuple):
    """The arguments of `check`."""

    fn: Callable
    params: dict
    data: tuple
    expect: str
    step: Callable
    state: dict
    time_axis: int = 0

    def check(self, **options):
        return tv.check(**(self._asdict() | options))


@dataclass
class Network:
    cell: str = "lstm"
    rule: str = "full"
    fault: str = ""  # or several, joined by " + "
    hidden: int = 4
    inputs: int = 3
    batch: int = 1
    tokens: bool = False  # integer inputs and targets, with a softmax loss
    losses: str = "sum"  # or "mean", or "last"
    scale: float = 1.0
    loss_type: type = float
    clip: float = np.inf
    stale_state: dict = field(default_factory=dict)

    def __post_init__(self):
        self.faults = self.fault.split(" + ")

    def make_program(self, steps=6, seed=0, std=0.01, expect=None):
        """Return a program with small weights, zero biases and random data."""
        rng = np.random.default_rng(seed)
        hidden, inputs, rows = self.hidden, self.inputs, CELLS[self.cell].gates * self.hidden
        shapes = {"Wx": (rows, inputs), "Wh": (rows, hidden), "Wy": (inputs, hidden)}
        params = {name: rng.normal(0, std, shape) for name, shape in shapes.items()}
        params |= {"b": np.zeros(rows), "by": np.zeros(inputs)}
        if self.tokens:
            data = tuple(rng.integers(inputs, size=(2, steps, self.batch)))
        else:
            data = tuple(rng.normal(size=(2, steps, self.batch, inputs)))
        return Program(
            self.fn, params, data, expect or self.rule, self.step, self.make_zero_state()
        )

    def make_zero_state(self):
        return {name: np.zeros((self.batch, self.hidden)) for name in CELLS[self.cell].states}

    def encode_tokens(self, x):
        return np.eye(self.inputs)[x] if self.tokens else x

    def compute_readout(self, p, h, target):
        """Return the loss of one step, and its gradient with respect to the output."""
        y, target = h @ p["Wy"].T + p["by"], self.encode_tokens(target)
        if not self.tokens:
            return self.scale * 0.5 * ((y - target) ** 2).sum(), self.scale * (y - target)
        log_p = y - np.logaddexp.reduce(y, axis=1, keepdims=True)
        return -self.scale * (target * log_p).sum(), self.scale * (np.exp(log_p) - target)

    def step(self, p, state, x, target):
        state, _ = CELLS[self.cell].forward(p, state, self.encode_tokens(x))
        return state, self.loss_type(self.compute_readout(p, state["h"], target)[0])

    def forward(self, p, xs, targets):
        """Return the loss, and each step's state, saved values and output cotangent."""
        steps = len(xs)
        weights = {"sum": 1, "mean": 1 / steps, "last": np.arange(steps) == steps - 1}[self.losses]
        states, saved, output_cotangents, loss = (
            [self.stale_state.get("state") or self.make_zero_state()],
            [],
            [],
            0.0,
        )
        for x, target, weight in zip(xs, targets, weights * np.ones(steps), strict=True):
            state, values = CELLS[self.cell].forward(p, states[-1], self.encode_tokens(x))
            step_loss, output_cotangent = self.compute_readout(p, state["h"], target)
            loss += weight * step_loss
            states.append(state)
            saved.append(values)
            output_cotangents.append(weight * output_cotangent)
        if "state not reset" in self.faults:
            self.stale_state["state"] = states[-1]
        return self.loss_type(loss), states, saved, output_cotangents

    def iter_backward_passes(self, steps):
        """Yield, for each backward pass, the steps of its losses and its earliest step."""
        kind, _, sizes = self.rule.partition(":")
        stride = reach = steps
        if kind in ("window", "chunk", "tbptt"):
            reach = int(sizes.split(",")[-1])
            stride = 1 if kind == "window" else int(sizes.split(",")[0])
        for first in range(0, steps, stride):
            earliest = max(first + stride - reach, int("first step skipped" in self.faults))
            yield range(first, min(first + stride, steps)), earliest

    def fn(self, p, xs, targets):
        loss, states, saved, output_cotangents = self.forward(p, xs, targets)
        grads = {name: np.zeros_like(block) for name, block in p.items()}
        if "buffers not zeroed" in self.faults:
            grads = self.stale_state.setdefault("grads", grads)
        for losses, earliest in self.iter_backward_passes(len(xs)):
            cotangents = self.make_zero_state()
            for t in range(losses[-1], earliest - 1, -1):
                contributions = {}
                if t in losses:
                    contributions = {
                        "Wy": output_cotangents[t].T @ states[t + 1]["h"],
                        "by": output_cotangents[t].sum(0),
                    }
                    cotangents["h"] = cotangents["h"] + output_cotangents[t] @ p["Wy"]
                previous_state = (
                    states[-1] if "h[-1] wraps" in self.faults and t == 0 else states[t]
                )
                cell_contributions, cotangents = CELLS[self.cell].backward(
                    p, self.encode_tokens(xs[t]), previous_state, saved[t], cotangents, self.faults
                )
                cotangents = {
                    name: self.get_carry_factor(name, t) * value
                    for name, value in cotangents.items()
                }
                for name, contribution in (contributions | cell_contributions).items():
                    is_overwritten = "not accumulated" in self.faults and name == "Wx"
                    grads[name] = contribution if is_overwritten else grads[name] + contribution
        if "inputs overwritten" in self.faults:
            xs *= 2
        return loss, self.apply_gradient_faults(grads, len(xs))

    def get_carry_factor(self, state, t):
        """Return the factor on a state's cotangent from step t to step t - 1."""
        if self.rule == f"cut:{state}" or (self.rule, state) == ("tbp", "h"):
            return 0.0
        if "only h detached" in self.faults and state == "h" and t % 3 == 0:
            return 0.0
        is_halved = "carry halved" in self.faults or (
            "late" in self.faults and t >= LATE_FAULT_ONSET
        )
        return 0.5 if is_halved and state == "h" else 1.0

    def apply_gradient_faults(self, grads, steps):
        factors = {"sign flipped": -1, "doubled": 2, "mean for sum": 1 / steps}
        factor = math.prod(factors.get(fault, 1) for fault in self.faults)
        grads = {name: factor * block for name, block in grads.items()}
        for fault in self.faults:
            match fault:
                case "one part in 10,000":
                    grads["Wh"] *= 1.0001
                case "one entry":
                    grads["Wh"][1, 2] *= 1.01
                case "never written":
                    grads["b"] *= 0
                case "copied":
                    grads["Wx"] = grads["Wh"]
                case "clipped by norm":
                    norm = np.sqrt(sum((block**2).sum() for block in grads.values()))
                    clip_factor = min(1, 0.01 * self.scale / (norm or 1))
                    grads = {name: clip_factor * block for name, block in grads.items()}
        limit = self.scale * (0.01 if "clipped by value" in self.faults else self.clip)
        return {name: block.clip(-limit, limit) for name, block in grads.items()}
