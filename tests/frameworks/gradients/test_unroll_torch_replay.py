"""A PyTorch case keeps its recorded gradient, whatever changes after `unroll`."""

import copy
import enum
import random
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from frameworks.gradients.torch_loops import (
    WordModel,
    assert_gradients_close,
    compute_loop_gradient,
    gru_step,
    word_step,
)
from torch import nn

import tbp_verify as tv

pytestmark = pytest.mark.usefixtures("torch_float64")


def test_analysis_preserves_model_and_random_state(words):
    model = WordModel()
    model.drop.eval()
    model.head.bias.grad = grad = torch.ones(11)
    before, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tv.measure(tv.unroll(word_step, model, None, words), chunk=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad]
    assert grad.tolist() == [1] * 11
    assert (model.training, model.drop.training) == (True, False)


def test_case_keeps_recorded_weights_data_and_mode(words):
    model = WordModel()
    expected = compute_loop_gradient(word_step, copy.deepcopy(model), None, words, 3)
    case = tv.unroll(word_step, model, None, words)
    curve, error = tv.horizon(case, 4), tv.compare(case, "chunk:3").error
    word_step(model, None, words[0][0], words[1][0])[1].backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.eval()
    words[0].zero_()
    trained = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        assert_gradients_close(tv.gradient(case, "chunk:3"), expected)
    assert curve.chunk_error(3) == pytest.approx(error)
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)
    assert not model.training


def test_case_keeps_recorded_autocast(xs):
    model, xs, dtypes = nn.Linear(3, 3).float(), xs.float(), set()

    def run_step(model, h, x):
        h = model(x + h).tanh()
        dtypes.add(h.dtype)
        return h.float(), h.float().sum()

    with torch.autocast("cpu"):
        case = tv.unroll(run_step, model, torch.zeros(2, 3).float(), (xs,))
    assert tv.compare(case, "chunk:2").rounding_floor > 1e-4
    assert dtypes == {torch.bfloat16}


def test_cases_from_loop_keep_outer_variables():
    model = nn.ModuleDict({"encoder": nn.Linear(3, 4), "cell": nn.GRUCell(3, 4)})

    def compute_attention(h):
        return (memory * h).sum() * scale

    def run_step(model, h, x, is_last):
        h = model.cell(x, h)
        return h, compute_attention(h) if is_last else 0 * h.sum()

    data, cases, expected = (torch.randn(7, 2, 3), torch.arange(7) == 6), [], []
    for scale in (1, 2, 3):
        source = scale * torch.randn(2, 3)
        memory = model.encoder(source)
        expected.append(compute_loop_gradient(run_step, model, None, data, 4))
        memory = model.encoder(source)
        cases.append(tv.unroll(run_step, model, None, data))
    last = memory
    for case, gradient in zip(cases, expected, strict=True):
        assert_gradients_close(tv.gradient(case, "chunk:4"), gradient)
    assert (memory is last, scale) == (True, 3)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.factor, None


@pytest.mark.parametrize(
    "replay",
    [
        lambda case: case.replace(data=case.data),
        lambda case: tv.compare(case, lambda case, rng: tv.gradient(case)),
        lambda case: (case.params.weight_hh.data.mul_(2), tv.gradient(case)),
    ],
    ids=["replace", "own rule", "updated weights"],
)
@pytest.mark.parametrize(("setting", "difference"), [(0, "call 9"), (1, "the gradient")])
def test_changed_outer_value_keeps_gradient_and_rejects_replay(xs, setting, difference, replay):
    def run_step(cell, h, x, is_last):
        h, loss = gru_step(cell, h, x * settings[0][0] if is_last else x)
        return ScaleGradient.apply(h, settings[0][1]), loss

    settings, cell, data = [[1.0, 1.0]], nn.GRUCell(3, 4), (xs, torch.arange(10) == 9)
    case, expected = (
        tv.unroll(run_step, cell, None, data),
        compute_loop_gradient(run_step, cell, None, data),
    )
    settings[0][setting] = 0.999
    assert_gradients_close(tv.gradient(case), expected)
    with pytest.raises(tv.InputError, match=f"{difference} differs"):
        replay(case)


@pytest.mark.parametrize("as_dict", [False, True])
def test_replace_keeps_weights_and_list_data(xs, as_dict):
    def run_step(params, h, x):
        return gru_step(cell, h, x) if params is cell else gru_step(bind_params(params), h, x)

    def bind_params(params):
        return lambda *inputs: torch.func.functional_call(cell, params, inputs)

    cell = nn.GRUCell(3, 4)
    expected = compute_loop_gradient(gru_step, cell, None, (xs,))
    case = tv.unroll(run_step, cell.state_dict() if as_dict else cell, None, (list(xs),))
    xs[5:] = 0
    cell.weight_hh.data.mul_(2)
    assert_gradients_close(tv.gradient(case), expected)
    assert_gradients_close(tv.gradient(case.replace(state=torch.zeros(2, 4))), expected)


@pytest.mark.parametrize("make_rng", [np.random.default_rng, random.Random])
@pytest.mark.parametrize("access", ["helper", "attribute", "partial"])
def test_own_generator_gives_recorded_draws(xs, make_rng, access):
    def make_step(rng):
        def draw_sample():
            return rng.random()

        def step_with_rng(rng, cell, h, x):
            return gru_step(cell, h, x * rng.random())

        settings = SimpleNamespace(rng=rng)
        return {
            "helper": lambda cell, h, x: gru_step(cell, h, x * draw_sample()),
            "attribute": lambda cell, h, x: gru_step(cell, h, x * settings.rng.random()),
            "partial": partial(step_with_rng, rng),
        }[access]

    cell, rng = nn.GRUCell(3, 4), make_rng(0)
    actual = tv.gradient(tv.unroll(make_step(rng), cell, None, (xs,)), "chunk:3")
    assert_gradients_close(
        actual, compute_loop_gradient(make_step(make_rng(0)), cell, None, (xs,), 3)
    )


def test_weights_frozen_after_unroll_keep_gradient(xs):
    cell = nn.GRUCell(3, 4)
    case, expected = (
        tv.unroll(gru_step, cell, None, (xs,)),
        compute_loop_gradient(gru_step, cell, None, (xs,)),
    )
    cell.requires_grad_(False)
    assert_gradients_close(tv.gradient(case), expected)
    assert not any(weight.requires_grad for weight in cell.parameters())


@pytest.mark.parametrize("holder", [SimpleNamespace, dict, OrderedDict])
def test_case_keeps_replaced_label(xs, holder):
    batch = holder(label=torch.randn(4))
    entries = batch if isinstance(batch, dict) else vars(batch)

    def run_step(cell, h, x, is_last):
        h, label = cell(x, h), batch["label"] if isinstance(batch, dict) else batch.label
        return h, is_last * (h - label).square().sum()

    cell, data = nn.GRUCell(3, 4), (xs, torch.arange(len(xs)) == len(xs) - 1)
    case, expected = (
        tv.unroll(run_step, cell, None, data),
        compute_loop_gradient(run_step, cell, None, data),
    )
    entries["label"] = later = torch.randn(4)
    assert_gradients_close(tv.gradient(case), expected)
    assert entries["label"] is later


class Trainer:
    weight = 1.0

    def __init__(self):
        self.config = SimpleNamespace(options={"burn_in": 2})
        self.lengths, self.mask = [5], torch.ones(4)
        self.call_count, self.losses = 0, []

    def get_loss_weight(self, t):
        return self.weight * (self.config.options["burn_in"] <= t < self.lengths[0])

    def step(self, cell, h, x, t):
        h = cell(x, h)
        loss = self.get_loss_weight(t) * (h * self.mask).square().sum()
        self.call_count += 1
        self.losses.append(loss.item())
        return h, loss


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: setattr(trainer, "lengths", (7,)),
        lambda trainer: trainer.lengths.insert(0, 7),
        lambda trainer: trainer.config.options.update(burn_in=4),
        lambda trainer: trainer.mask[:2].zero_(),
        lambda trainer: setattr(Trainer, "weight", 3.0),
    ],
)
def test_case_keeps_trainer_settings(xs, change, monkeypatch):
    monkeypatch.setattr(Trainer, "weight", 1.0)
    cell, trainer, data = nn.GRUCell(3, 4), Trainer(), (xs, range(len(xs)))
    case, expected = (
        tv.unroll(trainer.step, cell, None, data),
        compute_loop_gradient(Trainer().step, cell, None, data),
    )
    change(trainer)
    later = copy.deepcopy(trainer)
    assert_gradients_close(tv.gradient(case), expected)
    assert trainer.call_count == later.call_count < 2 * len(xs)
    assert_gradients_close(
        compute_loop_gradient(trainer.step, cell, None, data),
        compute_loop_gradient(later.step, cell, None, data),
    )


def test_step_side_effects_are_kept(xs):
    log = []

    def run_step(cell, h, x):
        log.append(x)
        return gru_step(cell, h, x)

    tv.gradient(tv.unroll(run_step, nn.GRUCell(3, 4), None, (xs,)))
    assert len(log) > len(xs)


class Mode(enum.Enum):
    SCALED = 1


def test_enum_setting_in_inference_mode(xs):
    settings = SimpleNamespace(mode=Mode.SCALED, scale=torch.rand(4))

    def run_step(cell, h, x):
        h = cell(x, h)
        return h, (h * settings.scale if settings.mode is Mode.SCALED else h).sum()

    cell = nn.GRUCell(3, 4)
    with torch.inference_mode():
        actual = tv.gradient(tv.unroll(run_step, cell, None, (xs,)))
    assert_gradients_close(actual, compute_loop_gradient(run_step, cell, None, (xs,)))
