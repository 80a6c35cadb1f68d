"""`watch` raises `InputError` for an unsupported pass, and restores the module."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tbp_verify import InputError
from tbp_verify.torch import watch

INPUTS = torch.linspace(-1, 1, 30).reshape(5, 2, 3)


def run_once(module):
    module(INPUTS)[0].sum().backward()


def run_twice(module):
    (module(INPUTS)[0] + module(INPUTS)[0]).sum().backward()


def run_two_backward_passes(module):
    output, final = module(INPUTS)
    output.sum().backward(retain_graph=True)
    final.sum().backward()


def run_checkpointed(module):
    checkpoint(module, INPUTS, use_reentrant=False, early_stop=False)[0].sum().backward()


def run_second_order(module):
    torch.autograd.grad(module(INPUTS)[0].sum(), module.weight_ih_l0, create_graph=True)


class CustomForwardGru(nn.GRU):
    def forward(self, x):
        return super().forward(x / 2)


def create_tied_gru():
    module = nn.GRU(3, 3)
    module.weight_hh_l0 = module.weight_ih_l0
    return module


def create_chaotic_rnn():
    module = nn.RNN(3, 64)
    nn.init.normal_(module.weight_hh_l0, std=0.5)
    return module


def create_gru():
    return nn.GRU(3, 4)


@pytest.mark.parametrize(
    ("create_module", "run_pass", "message"),
    [
        (lambda: nn.GRU(3, 4, bidirectional=True), run_once, "each direction"),
        (lambda: nn.GRU(3, 4, 2, dropout=0.1), run_once, "dropout to 0"),
        (lambda: nn.GRUCell(3, 4), run_once, "whole sequence"),
        (lambda: nn.ModuleDict({"encoder": create_gru()}), run_once, "pass its encoder"),
        (lambda: CustomForwardGru(3, 4), run_once, "its own forward"),
        (
            lambda: parametrizations.weight_norm(create_gru(), "weight_hh_l0"),
            run_once,
            "plain module",
        ),
        (
            lambda: prune.random_unstructured(create_gru(), "weight_hh_l0", 0.5),
            run_once,
            "plain module",
        ),
        (create_tied_gru, run_once, "plain module"),
        (create_gru, lambda module: None, "not called"),
        (create_gru, run_twice, "called 2 times"),
        (create_gru, run_checkpointed, "checkpointing"),
        (create_gru, lambda module: module(INPUTS), "no backward pass"),
        (lambda: create_gru().requires_grad_(False), lambda module: module(INPUTS), "frozen"),
        (create_gru, run_two_backward_passes, "add the losses"),
        (create_gru, run_second_order, "first-order"),
        (create_gru, lambda module: (module(INPUTS)[0].sum() * torch.inf).backward(), "not finite"),
        (create_gru, lambda module: module(INPUTS * torch.nan)[0].sum().backward(), "NaN"),
        (
            create_chaotic_rnn,
            lambda module: module(INPUTS.repeat(40, 1, 1))[0].sum().backward(),
            "forward values",
        ),
    ],
)
def test_unsupported_pass_raises(create_module, run_pass, message):
    torch.manual_seed(0)
    module = create_module()
    with pytest.raises(InputError, match=message), watch(module):
        run_pass(module)
    assert "forward" not in vars(module)


def test_rejected_recording_raises_on_use():
    module = create_gru()
    with pytest.raises(InputError), watch(module) as seen:
        run_twice(module)
    with pytest.raises(InputError, match="called 2 times"):
        seen.gradient()
    assert "calls=2" in repr(seen)


def test_user_exception_propagates():
    module = create_gru()
    with pytest.raises(RuntimeError, match="input_size"), watch(module):
        module(INPUTS[..., :2])
    assert "forward" not in vars(module)


def zero_in_place(gradient):
    gradient.zero_()


@pytest.mark.parametrize("hook", [lambda gradient: gradient * (gradient > 0), zero_in_place])
def test_gradient_modifying_hook_raises_and_is_restored(hook):
    module = create_gru()
    module.bias_hh_l0.register_hook(hook)
    with pytest.raises(InputError, match=r"hook.*bias_hh_l0"), watch(module):
        (-module(INPUTS)[0]).sum().backward()
    assert list(module.bias_hh_l0._backward_hooks.values()) == [hook]
