"""The `lstm` model's gradients in optimized PyTorch, JAX and autograd code."""

import autograd
import autograd.numpy as anp
import jax
import numpy as np
import torch
from autograd.tracer import getval

GATES = ("input", "forget", "cell", "output")


def fuse_weights(case):
    """Return the input weights, recurrent weights, bias, readout weights and readout bias."""
    cell = [np.concatenate([case.params[f"{g}.{s}"] for g in GATES]) for s in ("x", "h", "bias")]
    return [*cell, case.params["readout.h"].copy(), case.params["readout.bias"].copy()]


def compute_relative_error(truncated, full):
    """Return the `error` of `tv.compare`, for gradients in the order of `fuse_weights`."""
    truncated, full = (np.concatenate([np.ravel(g) for g in gs[:3]]) for gs in (truncated, full))
    return float(np.linalg.norm(truncated - full) / np.linalg.norm(full))


class TorchLstm:
    def __init__(self, case):
        self.weights = [torch.tensor(w, requires_grad=True) for w in fuse_weights(case)]
        self.inputs, self.targets = torch.tensor(case.inputs), torch.tensor(case.targets)
        self.lstm = torch.nn.LSTM(case.inputs.shape[-1], case.units["h"], dtype=torch.float64)
        names = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0")
        for n, name in enumerate(names):
            self.weights[n] = torch.nn.Parameter(self.weights[n])
            setattr(self.lstm, name, self.weights[n])
        self.lstm.bias_hh_l0.requires_grad_(False).zero_()
        self.zero = torch.zeros(case.batch, case.units["h"], dtype=torch.float64)

    def compute_gradient(self, outputs, targets):
        predictions = torch.nn.functional.linear(outputs, *self.weights[3:])
        return torch.autograd.grad(((predictions - targets) ** 2).sum() / 2, self.weights)

    def compute_full(self):
        return self.compute_gradient(self.lstm(self.inputs)[0], self.targets)

    def compute_tbp_by_cell(self):
        h, c, outputs = self.zero, self.zero, []
        for x in self.inputs:
            h, c = torch.lstm_cell(x, (h.detach(), c), *self.weights[:3], self.lstm.bias_hh_l0)
            outputs.append(h)
        return self.compute_gradient(torch.stack(outputs), self.targets)

    def compute_tbp_with_hoisted_inputs(self):
        w_x, w_h, bias = self.weights[:3]
        h, c, outputs, w_h = self.zero, self.zero, [], w_h.T
        for projected_input in torch.nn.functional.linear(self.inputs, w_x, bias).unbind():
            i, f, g, o = torch.addmm(projected_input, h.detach(), w_h).chunk(4, dim=1)
            c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return self.compute_gradient(torch.stack(outputs), self.targets)

    def compute_tbp_error(self, tbp):
        return compute_relative_error(tbp(self), self.compute_full())

    def compute_window_errors(self, longest):
        """Return each window length's error; the window of each loss is one batch entry."""
        steps, full = len(self.inputs), self.compute_full()
        with torch.no_grad():
            states = [(self.zero, self.zero)]
            for x in self.inputs:
                states.append(torch.lstm_cell(x, states[-1], *self.weights[:3], None))
            history = [torch.stack(part) for part in zip(*states, strict=True)]
        errors = []
        for length in range(1, longest + 1):
            starts = steps - length + 1
            windows = self.inputs.unfold(0, length, 1).permute(3, 0, 1, 2).flatten(1, 2)
            outputs, _ = self.lstm(windows, tuple(s[:starts].flatten(0, 1)[None] for s in history))
            outputs = outputs.unflatten(1, (starts, -1))
            # The first window also covers the early losses, whose windows are incomplete.
            outputs = torch.cat([outputs[:-1, 0], outputs[-1]])
            errors.append(
                compute_relative_error(self.compute_gradient(outputs, self.targets), full)
            )
        return errors


def _run_cell(xp, weights, h, c, projected_input):
    i, f, g, o = xp.split(projected_input + h @ weights[1].T, 4, axis=1)
    c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
    return xp.tanh(c) / (1 + xp.exp(-o)), c


def compare_with_autograd(case):
    def compute_loss(weights, stop):
        h, c, total = case.state["h"], case.state["c"], 0.0
        for x, target in zip(case.inputs, case.targets, strict=True):
            h, c = _run_cell(anp, weights, stop(h), c, x @ weights[0].T + weights[2])
            total = total + anp.sum((h @ weights[3].T + weights[4] - target) ** 2) / 2
        return total

    return compute_relative_error(
        *(autograd.grad(compute_loss)(fuse_weights(case), stop) for stop in (getval, lambda h: h))
    )


def make_jax_compare():
    """Return a JAX equivalent of `compare_with_autograd` with an empty compilation cache."""
    jax.config.update("jax_enable_x64", True)

    def compute_loss(weights, inputs, targets, stop):
        def step(state, projected_input):
            h, c = _run_cell(jax.numpy, weights, stop(state[0]), state[1], projected_input)
            return (h, c), h

        zero = jax.numpy.zeros((inputs.shape[1], weights[1].shape[1]))
        _, outputs = jax.lax.scan(step, (zero, zero), inputs @ weights[0].T + weights[2])
        return ((outputs @ weights[3].T + weights[4] - targets) ** 2).sum() / 2

    stops = (jax.lax.stop_gradient, lambda h: h)
    compute_gradients = jax.jit(
        lambda *arguments: [jax.grad(compute_loss)(*arguments, stop) for stop in stops]
    )
    return lambda case: compute_relative_error(
        *compute_gradients(fuse_weights(case), case.inputs, case.targets)
    )
