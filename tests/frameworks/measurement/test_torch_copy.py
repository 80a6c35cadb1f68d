"""The scaled error against the weights that a PyTorch optimizer reaches."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

import tbp_verify as tv
from tbp_verify.torch import watch


class ThirdPartySgd(optim.Optimizer):
    """Keeps a setting outside `param_groups`, and writes through `.data`."""

    def __init__(self, params):
        super().__init__(params, {})
        self.rate = 0.003

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= self.rate * weight.grad


class Lion(ThirdPartySgd):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            weight.data -= self.rate * momentum.lerp(weight.grad, 0.1).sign()
            momentum.lerp_(weight.grad, 0.01)


def run_step(model, hidden, token):
    hidden = model.cell(model.embed(token), hidden)
    return hidden, (model.head(hidden) - 1).square().mean()


def create_case(model, vocabulary_size=5):
    return tv.unroll(run_step, model, None, (torch.arange(24).reshape(12, 2) % vocabulary_size,))


def apply_gradient(model, optimizers, gradient, scale=1.0):
    for optimizer in optimizers:
        for name, weight in model.named_parameters():
            weight.grad = scale * torch.tensor(gradient[name])
            if isinstance(optimizer, optim.SparseAdam):
                weight.grad = weight.grad.sparse_mask(torch.ones_like(weight).to_sparse())
        optimizer.step()


@pytest.fixture
def model():
    cell, head = nn.GRUCell(3, 4, bias=False), nn.Linear(4, 2)
    return nn.ModuleDict({"embed": nn.Embedding(5, 3), "cell": cell, "head": head}).double()


def train_model(model, create_optimizer, vocabulary_size=5):
    """Train the head with Adam, and the rest with `create_optimizer`, so that ratios count."""
    recurrent = [*model.embed.parameters(), *model.cell.parameters()]
    optimizers = [create_optimizer(recurrent), optim.Adam(model.head.parameters())]
    gradient = tv.gradient(create_case(model, vocabulary_size))
    for _ in range(10):
        noisy = {name: block * torch.randn(block.shape).numpy() for name, block in gradient.items()}
        apply_gradient(model, optimizers, noisy)
    return optimizers


def compute_expected_error(model, optimizers, cases, step_count=100, is_last_word_unseen=False):
    def compute_weights(rule, scale):
        clone, clone_optimizers = copy.deepcopy((model, optimizers))
        for original, cloned in zip(optimizers, clone_optimizers, strict=True):
            cloned.rate = getattr(original, "rate", None)
        blocks = [tv.gradient(case, rule) for case in cases]
        gradient = {name: sum(each[name] for each in blocks) for name in blocks[0]}
        gradient["embed.weight"][-1] *= not is_last_word_unseen
        for factor in [scale] + [0] * step_count:
            apply_gradient(clone, clone_optimizers, gradient, factor)
        return parameters_to_vector(clone.parameters()).detach()

    baseline, full = compute_weights("full", 0), compute_weights("full", 1e-6)
    error = (compute_weights("chunk:2", 1e-6) - full).norm() / (full - baseline).norm()
    return pytest.approx(error.item(), rel=0.02)


def measure_scaled(optimizer, *cases):
    return tv.measure(*cases, chunk=2, longest=2, optimizer=optimizer).figures.scaled


OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in [
            "ASGD",
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adam",
            "Adamax",
            "NAdam",
            "RAdam",
            "SparseAdam",
        ]
    },
    "AdamW": partial(optim.AdamW, weight_decay=0.1, amsgrad=True, fused=True),
    "RMSprop": partial(optim.RMSprop, lr=1e-4, momentum=0.8, centered=True),
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.01),
    "groups": lambda weights: optim.SGD(
        [{"params": weights[:1], "lr": 0.01}, {"params": weights[1:], "momentum": 0.9}]
    ),
    "third party": ThirdPartySgd,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_scaled_error_matches_weight_updates(model, name):
    optimizers = train_model(model, OPTIMIZERS[name])
    case = create_case(model)
    assert measure_scaled(optimizers, case).error == compute_expected_error(
        model, optimizers, [case]
    )


def test_high_momentum_with_several_batches(model):
    optimizers = train_model(model, partial(optim.SGD, lr=1e-4, momentum=0.99))
    cases = [create_case(model, vocabulary_size) for vocabulary_size in (4, 5)]
    scaled = measure_scaled(optimizers, *cases)
    assert scaled.error == compute_expected_error(model, optimizers, cases, step_count=700)
    assert scaled.bias > 0


@pytest.mark.parametrize("name", ["Adam", "Adamax", "Adagrad", "RMSprop", "groups"])
def test_adaptive_optimizer_excludes_entries_without_a_gradient(model, name):
    optimizers = train_model(model, OPTIMIZERS[name], vocabulary_size=4)
    case = create_case(model)
    assert measure_scaled(optimizers, case).error == compute_expected_error(
        model, optimizers, [case], is_last_word_unseen=name != "groups"
    )


def test_measure_preserves_scheduled_optimizer_and_weights(model):
    optimizers, hook_calls = train_model(model, optim.Adam), []
    case = create_case(model)
    expected = compute_expected_error(model, optimizers, [case])
    schedulers = [optim.lr_scheduler.LambdaLR(each, lambda _: 0) for each in optimizers]
    optimizers[0].register_step_post_hook(lambda *args: hook_calls.append(args))

    def get_tensors():
        states = [each.state_dict()["state"] for each in optimizers]
        return states, model.state_dict(), [weight.grad for weight in model.parameters()]

    before = copy.deepcopy(get_tensors())
    with torch.inference_mode():
        assert measure_scaled(optimizers, case).error == expected
    torch.testing.assert_close(get_tensors(), before, rtol=0, atol=0)
    assert [each.optimizer.param_groups[0]["lr"] for each in schedulers] == [0, 0]
    assert not hook_calls


def test_response_excludes_coupled_weight_decay(model):
    optimizers = train_model(model, partial(optim.Adam, weight_decay=1e-3))
    case = create_case(model)
    actual = measure_scaled(optimizers, case).error
    optimizers[0].param_groups[0]["weight_decay"] = 0
    assert actual == compute_expected_error(model, optimizers, [case])


def test_scaled_error_is_invariant_to_loss_scale(model):
    def run_scaled_step(*args):
        hidden, loss = run_step(*args)
        return hidden, 1e4 * loss

    optimizers, case = train_model(model, optim.Adam), create_case(model)
    actual = measure_scaled(optimizers, case.replace(step=run_scaled_step)).error
    assert actual == compute_expected_error(model, optimizers, [case])


def test_sgd_requires_no_previous_step(model):
    case, optimizer = create_case(model), optim.SGD(model.parameters(), momentum=0.9)
    assert measure_scaled(optimizer, case).error == pytest.approx(tv.compare(case, "chunk:2").error)


@pytest.mark.parametrize("optimizer_type", [optim.Rprop, optim.Muon, Lion])
def test_nonlinear_optimizer_raises_with_its_name(model, optimizer_type):
    optimizers = train_model(model, optimizer_type)
    with pytest.raises(tv.InputError, match=optimizer_type.__name__):
        measure_scaled(optimizers, create_case(model))


def test_unsupported_optimizer_raises(model):
    hooked = optim.SGD(model.parameters())
    hooked.register_step_pre_hook(lambda *args: None)
    for optimizer, cause in (
        (optim.Adam(model.parameters()), "no step yet"),
        (optim.Adam(model.parameters(), weight_decay=0.1), "no step yet"),
        (optim.SGD(model.parameters(), lr=0), "moves no weight"),
        (optim.LBFGS(model.parameters()), "LBFGS.*closure"),
        (optim.Adam(nn.GRUCell(3, 4).parameters()), "none of the measured"),
        (hooked, "pre-hook"),
    ):
        with pytest.raises(tv.InputError, match=cause):
            measure_scaled(optimizer, create_case(model))


def test_optimizer_step_after_unroll_or_watch_raises():
    layer, inputs = nn.GRU(2, 3), torch.randn(8, 1, 2)
    optimizer = optim.SGD(layer.parameters(), lr=0.1)

    def run_segment(layer, hidden, segment):
        outputs, hidden = layer(segment, hidden)
        return hidden, outputs.sum()

    with watch(layer) as seen:
        run_segment(layer, None, inputs)[1].backward()
    cases = [seen, tv.unroll(run_segment, layer, None, (inputs,), every=1)]
    errors = [measure_scaled(optimizer, case).error for case in cases]
    assert errors[0] == pytest.approx(errors[1], rel=1e-4)
    optimizer.step()
    for case in cases:
        with pytest.raises(tv.InputError, match="differ from the case's"):
            measure_scaled(optimizer, case)
