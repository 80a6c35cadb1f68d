"""Each test fails if a private API of PyTorch is removed or changes its meaning."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tbp_verify.backends import torch_internals as internals


@pytest.fixture
def tensor():
    return torch.tensor([3.0, 5.0, 4.0], requires_grad=True)


@pytest.fixture
def optimizer(tensor):
    return torch.optim.SGD([tensor])


def test_sequence_numbers_follow_creation_order(tensor):
    first, second = (internals.get_sequence_number((tensor * 2).grad_fn) for _ in range(2))
    assert first < second


def test_accumulating_node_holds_leaf(tensor):
    node = tensor.tanh().grad_fn
    assert internals.get_leaf_tensor(node) is None
    assert internals.get_leaf_tensor(node.next_functions[0][0]) is tensor


def test_output_metadata_describes_each_output(tensor):
    metadata = internals.get_output_metadata(tensor.split(2)[0].grad_fn)
    assert [(list(entry.shape), entry.dtype, entry.device) for entry in metadata] == [
        ([size], tensor.dtype, tensor.device) for size in (2, 1)
    ]


@pytest.mark.parametrize(
    "select", [lambda x: x.max(0)[0], lambda x: nn.functional.max_pool2d(x[None, None], (1, 3))]
)
def test_selection_saves_indices(tensor, select):
    saved = internals.get_saved_indices(select(tensor).grad_fn)
    assert [indices.item() for indices in saved if indices is not None] == [1]


def test_custom_function_is_distinguished_from_builtin(tensor):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    assert internals.is_custom_function(Double.apply(tensor).grad_fn)
    assert not internals.is_custom_function((2 * tensor).grad_fn)


def test_gradient_hook_can_be_replaced(tensor):
    assert not internals.get_gradient_hooks(tensor)
    handle = tensor.register_hook(lambda gradient: 2 * gradient)
    internals.get_gradient_hooks(tensor)[handle.id] = lambda gradient: 3 * gradient
    tensor.sum().backward()
    assert tensor.grad.tolist() == [3, 3, 3]


def test_rnn_weight_names_equal_parameter_names():
    module = nn.LSTM(2, 3, 2, bidirectional=True)
    assert internals.get_rnn_weight_names(module) == dict(module.named_parameters()).keys()


def test_module_attributes_hold_buffers():
    module = nn.BatchNorm1d(2)
    assert internals.get_saved_buffers(vars(module)).keys() == dict(module.named_buffers()).keys()


def test_dispatch_mode_sees_operators(tensor):
    operators = []

    class RecordOperators(internals.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    with RecordOperators():
        tensor.tanh()
    assert torch.ops.aten.tanh.default in operators


def test_compiler_is_loaded_only_by_compile():
    script = (
        "import torch; from tbp_verify.backends.torch_internals import is_compiler_loaded;"
        "assert not is_compiler_loaded(); torch.compile(torch.sin, backend='eager');"
        "assert is_compiler_loaded()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_buffer_donation_is_disabled_temporarily():
    with internals.disable_buffer_donation():
        assert not internals.functorch_config.donated_buffer
    assert internals.functorch_config.donated_buffer


def test_step_pre_hook_is_detected(optimizer):
    assert not internals.has_step_pre_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: None)
    assert internals.has_step_pre_hooks(optimizer)


def test_scheduler_does_not_count_as_replaced_step(optimizer):
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not internals.has_replaced_step(optimizer)
    optimizer.step = lambda: None
    assert internals.has_replaced_step(optimizer)


def test_attributes_without_hooks_make_independent_optimizer(optimizer):
    calls = []
    optimizer.register_step_post_hook(lambda caller, *_: calls.append(caller))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    clone = object.__new__(type(optimizer))
    vars(clone).update(internals.get_attributes_without_hooks(optimizer))
    clone.step()
    optimizer.step()
    assert calls == [optimizer]
