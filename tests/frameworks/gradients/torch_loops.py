"""Models and reference training loops for the tests of `unroll` in PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import tbp_verify as tv


def detach_state(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, state)


def compute_loop_gradient(step, model, state, data, chunk=10**9):
    """Return the gradient of a standard training loop, from the current random state."""
    total = 0
    with torch.random.fork_rng():
        for t, items in enumerate(zip(*data, strict=True)):
            state, loss = step(
                model, detach_state(state) if t and t % chunk == 0 else state, *items
            )
            total = total + loss
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    actual = torch.autograd.grad(total, trained, materialize_grads=True)
    return {name: block.to_dense().numpy() for name, block in actual.items()}


def assert_gradients_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, block in expected.items():
        assert np.linalg.norm(actual[name] - block) <= 1e-10 * np.linalg.norm(block), name


def assert_matches_loop(step, model, state, data):
    case = tv.unroll(step, model, state, data)
    actual = [tv.gradient(case, rule) for rule in ("full", "chunk:3")]
    assert tv.horizon(case).error(4) == pytest.approx(tv.compare(case, "window:4").error)
    assert sum(tv.attribute(case, "chunk:3").by_edge.values()) == pytest.approx(1, abs=1e-10)
    assert_gradients_close(
        actual[0], compute_loop_gradient(step, copy.deepcopy(model), state, data)
    )
    assert_gradients_close(
        actual[1], compute_loop_gradient(step, copy.deepcopy(model), state, data, 3)
    )


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(11, 4), nn.LSTM(4, 4, 2, dropout=0.3)
        self.norm, self.drop, self.head = nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 11)
        self.head.weight = self.embed.weight
        self.lstm.bias_hh_l0.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(2))


def word_step(model, hidden, x, y):
    out, hidden = model.lstm(model.drop(model.embed(x))[None], hidden)
    return hidden, nn.functional.cross_entropy(model.head(model.norm(out[0])), y)


def gru_step(cell, h, x):
    h = cell(x, h)
    return h, h.square().sum()
