"""Which iterations are recorded, and what `record_training` rejects."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.autograd import grad
from training_loops import compute_truncation_error, make_adam_update, train_model

import tbp_verify as tv
from tbp_verify.backends.tracking import saved_tensors
from tbp_verify.core import limits

INPUTS = torch.randn(16, 3, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def make_forward(stop=torch.Tensor.detach):
    def forward(model, hidden, index, cut):
        outputs, hidden = model(INPUTS[index], stop(hidden) if cut and index else hidden)
        return hidden, (outputs - 1).square().mean()

    return forward


def record_model(forward, make_update=make_adam_update, count=4, **options):
    with tv.record_training(**options) as recording:
        train_model(nn.GRU(3, 5), forward, make_update, count)
    return recording.result


def make_grad_update(model):
    def apply_update(loss, index):
        for parameter, gradient in zip(
            model.parameters(), grad(loss, model.parameters()), strict=True
        ):
            parameter.data -= gradient

    return apply_update


@pytest.mark.parametrize("make_update", [make_adam_update, make_grad_update])
def test_every_records_each_window_and_restores_pytorch(make_update):
    model, forward, copies, results = nn.GRU(3, 5), make_forward(), [], []
    unrecorded = copy.deepcopy(model)
    train_model(unrecorded, forward, make_update, 14, copies)
    originals = torch.Tensor.backward, torch.autograd.grad, vars(torch.autograd.Function)["apply"]
    with tv.record_training(start=2, iterations=3, every=5, callback=results.append) as recording:
        train_model(model, forward, make_update, 14)
    expected = [compute_truncation_error(copies[: start + 3], forward, start) for start in (2, 7)]
    assert [result.first_iteration for result in results] == [2, 7]
    assert [row["error"] for row in recording.result.records("history")] == pytest.approx(expected)
    torch.testing.assert_close(model.state_dict(), unrecorded.state_dict(), rtol=0, atol=0)
    assert originals == (
        torch.Tensor.backward,
        torch.autograd.grad,
        vars(torch.autograd.Function)["apply"],
    )
    assert not torch.overrides._get_current_function_mode_stack()


def test_no_mode_is_active_outside_recording():
    mode_counts = []

    def forward(*arguments):
        mode_counts.append(len(torch.overrides._get_current_function_mode_stack()))
        return make_forward()(*arguments)

    record_model(forward, count=6, start=1, iterations=3)
    assert mode_counts == [0, 1, 1, 1, 0, 0]


def test_two_losses_with_separate_inputs_and_names():
    actor, critic, hidden = nn.GRU(3, 5), nn.Linear(5, 1), None
    with tv.record_training() as recording:
        for inputs in INPUTS[:4]:
            outputs, hidden = actor(inputs, hidden)
            values, hidden = critic(outputs), hidden.detach()
            values.square().sum().backward(inputs=list(critic.parameters()), retain_graph=True)
            values.sum().backward(inputs=list(actor.parameters()))
    truncated = torch.cat([p.grad.flatten() for p in actor.parameters()])
    full = torch.cat(
        [
            g.flatten()
            for g in grad(critic(actor(INPUTS[:4].flatten(0, 1))[0]).sum(), actor.parameters())
        ]
    )
    modules = recording.result.modules
    assert (list(modules), modules["critic"].error) == (["actor", "critic"], 0)
    assert modules["actor"].error == pytest.approx(float((truncated - full).norm() / full.norm()))


def test_plain_tensors_are_named_and_inputs_are_not_parameters():
    weight, hidden = (torch.randn(3, 3) / 2).requires_grad_(), torch.zeros(2, 3)
    with tv.record_training() as recording:
        for inputs in INPUTS[:4, 0]:
            hidden = torch.tanh(hidden.detach() @ weight + inputs.clone().requires_grad_())
            hidden.sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
    assert list(recording.result.blocks) == ["weight"]


def test_overflowing_scaled_iteration_is_left_out():
    def make_update(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

        def apply_update(loss, index):
            optimizer.zero_grad()
            scaler.scale(loss * (float("inf") if index == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

        return apply_update

    result = record_model(make_forward(), make_update)
    assert (result.metrics.skipped_count, 0 < result.error < 1) == (1, True)


def copy_in_inference_mode(hidden):
    with torch.inference_mode():
        hidden = hidden * 1
    return hidden.clone()


@pytest.mark.parametrize(
    ("stop", "operation"),
    [
        (lambda hidden: torch.from_numpy(hidden.detach().numpy()), "numpy"),
        (lambda hidden: torch.tensor(hidden.tolist()), "tolist"),
        (copy_in_inference_mode, "inference_mode"),
    ],
)
def test_unfollowed_state_is_located_and_has_no_error(stop, operation):
    result = record_model(make_forward(stop))
    assert (result.error, result.cuts) == (None, ())
    assert [
        (each.operation, each.path.endswith("test_session.py")) for each in result.unfollowed
    ] == [(operation, True)]
    assert "0%" not in str(result)


def clip_in_hook(model, hidden, index, cut):
    hidden, loss = make_forward()(model, hidden, index, cut)
    loss.register_hook(lambda cotangent: cotangent.clamp(max=0.1))
    return hidden, loss


def make_chaining_forward():
    leaves = []

    def stop(hidden):
        leaves.append(hidden.detach().requires_grad_())
        assert leaves[0].grad is None or leaves[0].grad.any()
        return leaves[-1]

    return make_forward(stop)


@pytest.mark.parametrize(
    ("forward", "options", "cause"),
    [
        (clip_in_hook, {}, "recomputed gradient differs"),
        (make_chaining_forward(), {}, "gradient of a detached tensor"),
        (make_forward(lambda hidden: torch.vmap(torch.tanh)(hidden.detach())), {}, "torch.func"),
        (make_forward(), {"count": 0}, "never called backward"),
        (make_forward(), {"start": 4}, "start=4"),
        (make_forward(), {"iterations": 0}, "iterations"),
        (make_forward(), {"iterations": 9, "every": 8}, "iterations=9 exceeds every=8"),
        (make_forward(), {"tolerance": 5}, "tolerance"),
        (make_forward(), {"callback": 1}, "callback"),
    ],
)
def test_unreliable_recording_is_rejected(forward, options, cause):
    with pytest.raises(tv.InputError, match=cause):
        record_model(forward, **options)
    assert not torch.overrides._get_current_function_mode_stack()


def test_memory_limit_gives_iteration_count_that_fits(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 40_000)
    with pytest.raises(tv.InputError, match=r"set iterations to at most 1[0-5]\b"):
        record_model(make_forward(), count=16, iterations=16)


def test_discarded_no_grad_activations_matter_only_if_needed(monkeypatch):
    def validate_and_detach(hidden):
        with torch.no_grad():
            hidden.tanh().sum()
        return hidden.detach()

    monkeypatch.setattr(saved_tensors, "_CHECK_INTERVAL_BYTES", 0)
    monkeypatch.setattr(saved_tensors, "_MAX_SPECULATIVE_RATIO", 0)
    assert record_model(make_forward(validate_and_detach)).error > 0
    with pytest.raises(tv.InputError, match="do not fit in memory"):
        record_model(make_forward(torch.no_grad()(torch.tanh)))


def test_long_chain_of_gates_is_freed():
    weight, hidden = nn.Parameter(torch.ones(2)), torch.ones(2)
    with tv.record_training() as recording:
        for _ in range(20_000):
            hidden = (hidden * weight).detach()
        hidden = None
        weight.sum().backward()
    assert recording.result.cuts == ()


def test_written_page_escapes_source_and_matches_result(tmp_path):
    result = record_model(make_forward(lambda hidden: hidden.detach()))  # <b>text</b>
    page = result.write(tmp_path).read_text(encoding="utf-8")
    assert "&lt;b&gt;text" in page
    assert "<b>text" not in page
    stored = json.loads((tmp_path / "report.json").read_text())["results"]
    assert stored["overall"]["error"] == result.error == pytest.approx(result.records()[0]["error"])
    assert stored["lengths"] == result.records("lengths")
