"""`watch` against PyTorch's own gradients."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tbp_verify as tv
from tbp_verify.torch import watch

LAYER_FACTORIES = {
    "lstm": nn.LSTM,
    "projected": lambda d, h, **options: nn.LSTM(d, h + 1, proj_size=h, **options),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def to_state_list(state):
    return list(state) if isinstance(state, tuple) else [state]


def to_hx(parts):
    return None if parts is None else tuple(parts) if len(parts) == 2 else parts[0]


def pop_gradients(module):
    gradients = {
        name: np.zeros(p.shape) if p.grad is None else p.grad.double().numpy().copy()
        for name, p in module.named_parameters()
    }
    module.zero_grad()
    return gradients


def assert_close(actual, expected, tolerance=1e-10):
    assert [(name, g.shape) for name, g in actual.items()] == [
        (name, g.shape) for name, g in expected.items()
    ]
    actual, expected = (
        np.concatenate([g.ravel() for g in blocks.values()]) for blocks in (actual, expected)
    )
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def run_chunks(module, x, initial, chunk):
    """Run one (T, D) sequence, and detach the state between chunks as a training loop does."""
    outputs, state = [], initial
    for chunk_input in x.split(chunk):
        output, final = module(chunk_input, to_hx(state and [part.detach() for part in state]))
        outputs.append(output)
        state = to_state_list(final)
    return torch.cat(outputs), state


@settings(max_examples=300)
@given(
    kind=st.sampled_from(list(LAYER_FACTORIES)),
    sizes=st.tuples(*[st.integers(1, 4)] * 3),
    layer_count=st.integers(1, 3),
    step_count=st.integers(1, 9),
    chunk=st.integers(1, 5),
    form=st.sampled_from(["batched", "unbatched", "packed", "sorted"]),
    flags=st.tuples(*[st.booleans()] * 4),
    loss_terms=st.sets(st.sampled_from(["output", "h", "last state"]), min_size=1),
    seed=st.integers(0, 2**31),
)
def test_full_and_chunk_gradients_match_pytorch(
    kind, sizes, layer_count, step_count, chunk, form, flags, loss_terms, seed
):
    torch.manual_seed(seed)
    (features, hidden, batch), (bias, batch_first, has_state, by_keyword) = sizes, flags
    module = LAYER_FACTORIES[kind](
        features, hidden, num_layers=layer_count, bias=bias, batch_first=batch_first
    )
    module.double()
    batch = 1 if form == "unbatched" else batch
    x = torch.randn(step_count, batch, features, dtype=torch.float64)
    packed = form in ("packed", "sorted")
    lengths = (
        torch.randint(1, step_count + 1, (batch,)).tolist() if packed else [step_count] * batch
    )
    lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
    widths = [hidden, module.hidden_size][: 1 + isinstance(module, nn.LSTM)]
    initial = [torch.randn(layer_count, batch, n, dtype=torch.float64) for n in widths]

    def get_initial_state(sequences):
        return [part[:, sequences] for part in initial] if has_state else None

    def compute_sequence_loss(b, output, final):
        terms = {"output": output, "h": final[0], "last state": final[-1]}
        return sum(((b + 1) * terms[name].cumsum(0) + 1).sin().sum() for name in sorted(loss_terms))

    if packed:
        module_input = pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted")
    else:
        module_input = x[:, 0] if form == "unbatched" else x.transpose(0, 1) if batch_first else x
    hx = to_hx(get_initial_state(0 if form == "unbatched" else slice(None)))
    with watch(module, cuts_layer_only=True) as seen:
        output, final = (
            module(hx=hx, input=module_input) if by_keyword else module(module_input, hx)
        )
        final = to_state_list(final)
        if packed:
            output = pad_packed_sequence(output)[0]
        elif form == "unbatched":
            output, final = output[:, None], [part[:, None] for part in final]
        elif batch_first:
            output = output.transpose(0, 1)
        sum(
            compute_sequence_loss(b, output[:length, b], [part[:, b] for part in final])
            for b, length in enumerate(lengths)
        ).backward()
    assert_close(seen.gradient("full"), pop_gradients(module))

    for b, length in enumerate(lengths):
        output, final = run_chunks(module, x[:length, b], get_initial_state(b), chunk)
        compute_sequence_loss(b, output, final).backward()
    assert_close(seen.gradient(f"chunk:{chunk}"), pop_gradients(module))


@pytest.fixture
def lstm():
    return nn.LSTM(3, 4, num_layers=2, batch_first=True).double()


@pytest.fixture
def x():
    return torch.randn(2, 12, 3, dtype=torch.float64)


def compute_loss(module, x):
    return module(x)[0].sin().sum()


def test_recorded_case_supports_other_analyses(lstm, x):
    with watch(lstm) as seen:
        compute_loss(lstm, x).backward()
    assert tv.horizon(seen.case).chunk_error(4) == pytest.approx(
        tv.compare(seen.case, "chunk:4").error
    )
    assert sum(tv.attribute(seen.case, "chunk:4").by_edge.values()) == pytest.approx(1)
    assert "lstm-x2, T=12, B=2" in repr(seen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_watch_preserves_gradients_and_hooks(dtype):
    def run_training(is_watched):
        torch.manual_seed(1)
        embed, gru = nn.Embedding(5, 3, dtype=dtype), nn.GRU(3, 4, batch_first=True, dtype=dtype)
        events = []
        gru.register_forward_hook(lambda module, args, result: events.append(result[0].stride()))
        gru.weight_hh_l0.register_hook(lambda gradient: events.append(gradient.sum().item()))
        attributes = set(vars(gru))

        def run_step():
            compute_loss(gru, embed(torch.randint(5, (2, 6)))).backward()

        run_step()
        if is_watched:
            with watch(gru):
                run_step()
        else:
            run_step()
        run_step()
        assert set(vars(gru)) == attributes
        gradients = [p.grad.tolist() for p in (*embed.parameters(), *gru.parameters())]
        return events, gradients, torch.rand(1).item()

    assert run_training(is_watched=True) == run_training(is_watched=False)


def test_in_place_changes_of_outputs(lstm, x):
    with watch(lstm) as seen:
        output, (h, c) = lstm(x)
        output[:, :3] *= 2
        output.relu_()
        h[0].zero_()
        (output.sin().sum() + h.sum() + c.mul_(3).sum()).backward()
    assert_close(seen.gradient(), pop_gradients(lstm))


def test_recording_ignores_later_changes_and_passes(lstm, x):
    state = [torch.randn(2, 2, 4, dtype=torch.float64) for _ in "hc"]
    with watch(lstm) as seen:
        compute_loss(lambda x: lstm(x, state), x).backward()
        torch.optim.SGD(lstm.parameters(), lr=1).step()
        for tensor in (x, *state):
            tensor.zero_()
    expected = pop_gradients(lstm)
    compute_loss(lstm, x).backward()
    assert_close(seen.gradient(), expected)

    lstm.zero_grad()
    with watch(lstm) as seen:
        output = lstm(x)[0]
        output.sum().backward(retain_graph=True)
    expected = pop_gradients(lstm)
    output.sin().sum().backward()
    assert_close(seen.gradient(), expected)


def test_hooks_modifying_values_and_cotangents(lstm, x):
    lstm.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    lstm.register_forward_hook(lambda module, args, result: (result[0] ** 2, result[1]))
    with watch(lstm) as seen:
        output, (h, _) = lstm(x)
        h.register_hook(lambda gradient: gradient.clamp(max=0.1))
        (output.sum() + h.sum()).backward()
    assert_close(seen.gradient(), pop_gradients(lstm))


def test_watch_records_direct_forward_but_not_module_copy(lstm, x):
    with watch(lstm) as seen:
        clone = copy.deepcopy(lstm)
        (compute_loss(lstm.forward, x) + 2 * compute_loss(clone, x)).backward()
    assert_close(seen.gradient(), pop_gradients(lstm))
    assert_close({name: 2 * g for name, g in seen.gradient().items()}, pop_gradients(clone))


def test_grad_scaler_scales_recorded_gradient(lstm, x):
    with watch(lstm) as seen:
        torch.amp.GradScaler("cpu").scale(compute_loss(lstm, x)).backward()
    assert_close(seen.gradient(), pop_gradients(lstm))


def test_gradient_includes_frozen_parameters(lstm, x):
    compute_loss(lstm, x).backward()
    expected = pop_gradients(lstm)
    lstm.weight_hh_l0.requires_grad_(False)
    with watch(lstm) as seen:
        compute_loss(lstm, x).backward()
    assert_close(seen.gradient(), expected)
    assert lstm.weight_hh_l0.grad is None


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lower_precision(kind, dtype):
    module, x = (
        LAYER_FACTORIES[kind](8, 32, num_layers=2, dtype=dtype),
        torch.randn(60, 4, 8, dtype=dtype),
    )
    with watch(module) as seen:
        compute_loss(module, x).backward()
    assert_close(seen.gradient(), pop_gradients(module), 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_autocast(kind):
    module = kind(8, 32)
    with watch(module) as seen:
        with torch.autocast("cpu", torch.bfloat16):
            loss = compute_loss(module, torch.randn(60, 4, 8))
        loss.backward()
    assert_close(seen.gradient(), pop_gradients(module), 16 * torch.finfo(torch.bfloat16).eps)


def test_dropout_in_eval_mode_is_accepted(x):
    module = nn.GRU(3, 4, num_layers=2, dropout=0.5).double().eval()
    with watch(module) as seen:
        compute_loss(module, x).backward()
    assert_close(seen.gradient(), pop_gradients(module))


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copy_module",
    [
        copy.copy,
        copy.deepcopy,
        lambda module: copy.deepcopy(nn.Sequential(module))[0],
        lambda module: pickle.loads(pickle.dumps(module)),
        save_and_load,
    ],
)
def test_copy_made_in_block_is_plain_module(copy_module):
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    attributes = set(vars(lstm))
    with watch(lstm):
        clone = copy_module(lstm)
        clone(x)
        lstm(x)[0].sum().backward()
    assert set(vars(clone)) == attributes
    with watch(clone) as seen:
        clone(x)[0].sum().backward()
    assert "T=5" in repr(seen)
