"""Each way to cut a state and to update the weights gives the error of plain autograd."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint
from training_loops import (
    assert_recording_matches,
    compute_error,
    compute_gradient,
    compute_truncation_error,
    get_cut_sources,
    make_adam_update,
    train_model,
)

import tbp_verify as tv

INPUTS = torch.randn(8, 5, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    return nn.ModuleDict({"gru": nn.GRU(3, 6), "head": nn.Linear(6, 3)})


def compute_loss(model, outputs):
    return (model.head(outputs) - 1).square().mean()


def make_forward(stop=torch.Tensor.detach, call=lambda layer, *inputs: layer(*inputs)):
    def forward(model, hidden, index, cut):
        hidden = torch.zeros(1, 2, 6) if hidden is None else stop(hidden) if cut else hidden
        outputs, hidden = call(model.gru, INPUTS[index], hidden)
        return hidden, compute_loss(model, outputs)

    return forward


def copy_without_grad(hidden):
    with torch.no_grad():
        return hidden * 1


@torch.no_grad()
def clone_in_decorated_function(hidden):
    return hidden.clone()


def assign_data(hidden):
    holder = torch.zeros(1, 2, 6)
    holder.data = hidden.data
    return holder


def write_through_data_view(hidden):
    buffer = torch.zeros(3, 1, 2, 6)
    buffer.data[1].copy_(hidden.data)
    return buffer[1]


def write_with_out(hidden):
    return torch.mul(hidden.detach(), 1, out=torch.empty(0))


def write_in_grad_mode(hidden):
    buffer = hidden.detach().clone()
    buffer += 0 * torch.ones((), requires_grad=True)
    return buffer


STOPS = {
    "detach": lambda hidden: hidden.detach(),
    "function": torch.detach,
    "in place": lambda hidden: hidden.clone().detach_(),
    "data": lambda hidden: hidden.data,
    "variable": lambda hidden: Variable(hidden.data),
    "new leaf": lambda hidden: hidden.detach().requires_grad_(),
    "series": lambda hidden: copy_without_grad(hidden.detach().clone()).data,
    "views": lambda hidden: hidden[0].detach().T.contiguous().T[None],
    "deepcopy": lambda hidden: copy.deepcopy(hidden.detach()),
    "no_grad": copy_without_grad,
    "decorator": clone_in_decorated_function,
    "assigned data": assign_data,
    "data view": write_through_data_view,
    "out": write_with_out,
    "attached buffer": write_in_grad_mode,
}


@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
def test_stop_gradient_is_one_truncation(model, stop):
    result = assert_recording_matches(model, make_forward(stop))
    assert [(cut.is_truncation, cut.error) for cut in result.cuts] == [
        (True, pytest.approx(result.error))
    ]


@pytest.mark.parametrize("in_no_grad", [False, True])
def test_state_in_reused_buffer(model, in_no_grad):
    buffer = torch.zeros(1, 2, 6)

    def forward(model, hidden, index, cut):
        if cut and hidden is not None:
            with torch.no_grad() if in_no_grad else nullcontext():
                buffer[:] = hidden if in_no_grad else hidden.detach()
            hidden = buffer.clone()
        outputs, hidden = model.gru(INPUTS[index], hidden)
        return hidden, compute_loss(model, outputs)

    assert len(assert_recording_matches(model, forward).cuts) == 1


def test_in_place_reset_of_detached_state(model):
    def forward(model, hidden, index, cut):
        if hidden is not None:
            hidden = hidden.detach() if cut else hidden.clone()
            hidden[:, index % 2] = 0
            hidden *= 0.9
        outputs, hidden = model.gru(INPUTS[index], hidden)
        return hidden, compute_loss(model, outputs)

    assert_recording_matches(model, forward)


def make_manual_update(model):
    def apply_update(loss, index):
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-1)

    return apply_update


def make_functional_update(model, differentiate=torch.autograd.grad):
    def apply_update(loss, index):
        gradients = differentiate(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data = 0.99 * parameter.data - gradient

    return apply_update


def make_accumulating_update(model):
    optimizers = [
        torch.optim.SGD(model.gru.parameters(), 0.5, weight_decay=0.1),
        torch.optim.AdamW(model.head.parameters(), 0.1, fused=True),
    ]

    def apply_update(loss, index):
        loss.backward()
        for optimizer in optimizers if index % 2 else ():
            optimizer.step()
            optimizer.zero_grad()

    return apply_update


def make_scaled_update(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def apply_update(loss, index):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return apply_update


@pytest.mark.parametrize(
    "make_update",
    [
        make_manual_update,
        make_functional_update,
        lambda model: make_functional_update(model, torch.autograd.grad),
        make_accumulating_update,
        make_scaled_update,
    ],
)
def test_update_counts_as_constant(model, make_update):
    assert len(assert_recording_matches(model, make_forward(), make_update).cuts) == 1


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return torch.from_numpy(np.tanh(hidden.detach().numpy()))

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / (1 + ctx.saved_tensors[0].abs())


scale_gradient = ScaleGradient.apply


def call_with_hook(layer, inputs, hidden):
    outputs, hidden = layer(inputs, hidden)
    outputs.register_hook(lambda cotangent: cotangent if cotangent is None else cotangent / 2)
    return outputs, hidden


CALLS = {
    "checkpoint": lambda layer, *inputs: checkpoint(layer, *inputs, use_reentrant=False),
    "custom function": lambda layer, x, hidden: layer(x, ScaleGradient.apply(hidden)),
    "stored apply": lambda layer, x, hidden: layer(x, scale_gradient(hidden)),
    "hook": call_with_hook,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_wrapped_layer(model, call):
    assert_recording_matches(model, make_forward(call=call))


def test_reentrant_checkpoint(model):
    def call(layer, inputs, hidden):
        return checkpoint(layer, inputs.clone().requires_grad_(), hidden, use_reentrant=True)

    copies = []
    train_model(copy.deepcopy(model), make_forward(), copies=copies)
    with tv.record_training() as recording:
        train_model(model, make_forward(call=call))
    assert recording.result.error == pytest.approx(compute_truncation_error(copies, make_forward()))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiled_function_with_detach(model):
    forward, copies = make_forward(), []
    compiled = torch.compile(forward, backend="eager")
    train_model(copy.deepcopy(model), forward, copies=copies)
    with tv.record_training() as recording:
        train_model(model, compiled)
    assert recording.result.error == pytest.approx(compute_truncation_error(copies, forward))


def test_autocast():
    def forward(model, hidden, index, cut):
        hidden = torch.zeros(2, 6).float() if hidden is None else hidden.detach() if cut else hidden
        with torch.autocast("cpu"):
            for x in INPUTS[index].float():
                hidden = 0.8 * hidden + model.cell(torch.cat([x, hidden], 1)).tanh().float()
            return hidden, compute_loss(model, hidden).float()

    model = nn.ModuleDict({"cell": nn.Linear(9, 6), "head": nn.Linear(6, 3)}).float()
    assert_recording_matches(model, forward, tolerance=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_pass_and_logging_are_not_cuts(model, context):
    log = []

    def make_update(model):
        update = make_adam_update(model)

        def update_and_validate(loss, index):
            update(loss, index)
            log.append((loss.item(), loss.detach().numpy(), loss.data))
            with context():
                hidden, total = None, 0
                for inputs in INPUTS:
                    outputs, hidden = model.gru(inputs, hidden)
                    hidden, total = hidden.detach(), total + compute_loss(model, outputs)
            log.append(float(total))
            assert not hidden.requires_grad

        return update_and_validate

    result = assert_recording_matches(model, make_forward(), make_update)
    assert (len(result.cuts), result.unfollowed) == (1, ())


def test_each_length_matches_backward_every_few_iterations(model):
    forward, copies = make_forward(), []
    train_model(copy.deepcopy(model), forward, count=8, copies=copies)
    with tv.record_training(tolerance=0.06) as recording:
        train_model(model, forward, count=8)
    full, sizes = (
        compute_gradient(copies, forward, lambda _: False),
        [p.numel() for p in model.parameters()],
    )
    assert [point.length for point in recording.result.lengths] == [1, 2, 4]
    for point in recording.result.lengths:
        gradient = compute_gradient(copies, forward, lambda index, k=point.length: index % k == 0)
        assert point.error == pytest.approx(compute_error(gradient, full))
        assert point.worst_error == pytest.approx(
            max(map(compute_error, gradient.split(sizes), full.split(sizes), strict=True))
        )


def test_lstm_states_on_separate_lines_are_ranked():
    def make_lstm_forward(never_cut=()):
        def forward(model, state, index, cut):
            if state is not None and cut:
                h = state[0] if "h" in never_cut else state[0].detach()
                c = state[1] if "c" in never_cut else state[1].detach()
                state = h, c
            outputs, state = model.lstm(INPUTS[index], state)
            return state, compute_loss(model, outputs)

        return forward

    model, copies = nn.ModuleDict({"lstm": nn.LSTM(3, 6), "head": nn.Linear(6, 3)}), []
    train_model(copy.deepcopy(model), make_lstm_forward(), copies=copies)
    result = assert_recording_matches(model, make_lstm_forward())
    assert [sources[0][0] for sources in get_cut_sources(result, True)] == ["c", "h"]
    expected = [compute_truncation_error(copies, make_lstm_forward(never_cut=n)) for n in "hc"]
    assert [cut.error for cut in result.cuts] == pytest.approx(expected)
    assert list(result.blocks) == [name for name, _ in model.named_parameters()]
    assert (list(result.modules), result.modules["head"].error) == (["lstm", "head"], 0)


def test_decorated_function_is_located_at_its_decorator(model):
    result = assert_recording_matches(model, make_forward(clone_in_decorated_function))
    assert get_cut_sources(result, True) == [["@torch.no_grad()"]]
