"""`measure` against the gradients that PyTorch computes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import read_results, run_command
from safetensors.torch import save_model
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import tbp_verify as tv
from tbp_verify import InputError
from tbp_verify.torch import measure, watch


def detach_state(state):
    return state.detach() if torch.is_tensor(state) else tuple(part.detach() for part in state)


def run_chunks(module, x, length):
    outputs, state = [], None
    for chunk_input in x.split(length):
        output, state = module(chunk_input, state)
        outputs.append(output)
        state = detach_state(state)
    return torch.cat(outputs)


def run_windows(module, x, length):
    """Compute each step's output in a separate run over the last `length` steps."""
    starts = [max(0, stop - length) for stop in range(1, len(x) + 1)]
    states = {start: detach_state(module(x[:start])[1]) if start else None for start in starts}
    return torch.stack([module(x[s : t + 1], states[s])[0][-1] for t, s in enumerate(starts)])


def compute_gradient(module, loss):
    trainable = [p for p in module.parameters() if p.requires_grad]
    return torch.cat([g.ravel() for g in torch.autograd.grad(loss, trainable)])


def approx_error(truncated, full):
    return pytest.approx(((truncated - full).norm() / full.norm()).item(), abs=1e-10)


def record_pass(module, x):
    with watch(module) as seen:
        module(x)[0].sin().mean().backward()
    return seen


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: nn.LSTM(2, 5, 2, proj_size=3),
        lambda: nn.GRU(2, 4, 2),
        lambda: nn.RNN(2, 4, nonlinearity="relu"),
    ],
)
def test_errors_match_pytorch_for_ragged_batches_with_frozen_parameter(create_module):
    module = create_module().double()
    module.weight_ih_l0.requires_grad_(False)
    batches = [torch.randn(*shape, 2, dtype=torch.float64) for shape in [(14, 2), (5, 3), (11, 1)]]
    actual = measure(*(record_pass(module, x) for x in batches), chunk=5).results

    def compute_gradients(run_truncated, length):
        losses = (run_truncated(module, x, length).sin().mean() for x in batches)
        return torch.stack([compute_gradient(module, loss) for loss in losses])

    full_gradients = compute_gradients(run_chunks, 14)
    full = full_gradients.mean(0)
    for kind, run_truncated in (("chunk", run_chunks), ("window", run_windows)):
        errors = {point["length"]: point["error"] for point in actual["curves"][kind]}
        assert list(errors) == [1, 2, 3, 4, 5, 6, 8, 12, 14]
        for length, error in errors.items():
            assert error == approx_error(compute_gradients(run_truncated, length).mean(0), full)
    assert actual["norm"] == pytest.approx(full.norm().item())
    assert actual["noise"] == pytest.approx((full_gradients.std(0).norm() / full.norm()).item())
    assert actual["network"]["parameters"] == len(full)


def test_gate_errors_match_weight_rows():
    module, x = nn.GRU(2, 4, 2).double(), torch.randn(12, 3, 2, dtype=torch.float64)
    parts = measure(record_pass(module, x), chunk=3).results["parts"]
    assert [part["gate"] for part in parts] == [None, "reset", "update", "new"] * 2

    def compute_gate_gradient(part, length):
        gate_rows = {"reset": slice(4), "update": slice(4, 8), "new": slice(8, 12), None: slice(12)}
        loss = run_chunks(module, x, length).sin().mean()
        gradients = torch.autograd.grad(loss, module.all_weights[part["layer"]])
        return torch.cat([g[gate_rows[part["gate"]]].ravel() for g in gradients])

    for part in parts:
        truncated, full = compute_gate_gradient(part, 3), compute_gate_gradient(part, 12)
        assert part["error"] == approx_error(truncated, full)
    assert sum(part["share"] for part in parts if part["gate"]) == pytest.approx(1)


@pytest.mark.parametrize("is_tied", [False, True])
def test_recommended_chunk_meets_tolerance_in_every_tensor(is_tied):
    layers = {"embed": nn.Embedding(200, 8), "lstm": nn.LSTM(8, 8), "head": nn.Linear(8, 200)}
    model = nn.ModuleDict(layers).double()
    for layer in (model.embed, model.head):
        nn.init.uniform_(layer.weight, -0.03, 0.03)
    if is_tied:
        model.head.weight = model.embed.weight
    words = torch.multinomial(1 / torch.arange(1.0, 201), 97 * 4, True).reshape(97, 4)

    def compute_loss(outputs, targets):
        logits = model.head(outputs).flatten(0, -2)
        return nn.functional.cross_entropy(logits, targets.ravel(), reduction="sum")

    def run_step(model, hidden, word, target):
        outputs, hidden = model.lstm(model.embed(word)[None], hidden)
        return hidden, compute_loss(outputs, target)

    def compute_gradients(length):
        loss = compute_loss(run_chunks(model.lstm, model.embed(words[:-1]), length), words[1:])
        return torch.autograd.grad(loss, list(model.parameters()))

    def compute_worst_error(length):
        pairs = zip(compute_gradients(length), compute_gradients(96), strict=True)
        return max(((actual - full).norm() / full.norm()).item() for actual, full in pairs)

    result = measure(tv.unroll(run_step, model, None, (words[:-1], words[1:])), longest=16)
    assert result.figures.curves.chunk[0].error < 0.05 < 0.3 < compute_worst_error(1)
    assert result.figures.remedies[-1].worst_error == pytest.approx(
        compute_worst_error(result.chunk)
    )
    assert compute_worst_error(result.chunk) <= 0.05
    assert result.figures.remedies[0].deciding_part.startswith(("lstm.", "embed"))


def test_mostly_short_packed_sequences_add_caveat():
    module = nn.GRU(2, 4)
    packed = pack_sequence([torch.randn(n, 2) for n in (4, 90, 5)], enforce_sorted=False)
    with watch(module) as seen:
        module(packed)[0].data.sum().backward()
    result = measure(seen)
    assert (result.figures.data.sequences, result.figures.data.steps) == (3, 90)
    assert result.figures.data.median_steps == 5
    assert "up to 90 steps" in repr(result)
    assert "once or never" in repr(result)


def test_invalid_recordings_raise():
    module, x = nn.GRU(2, 4), torch.randn(6, 2, 2)
    before = record_pass(module, x)
    torch.optim.SGD(module.parameters(), lr=1e-3).step()
    with pytest.raises(InputError, match="no optimizer step"):
        measure(before, record_pass(module, x))
    with pytest.raises(InputError, match=r"measure\(\*batches\)"):
        measure([before])
    with pytest.raises(InputError, match="every parameter is frozen"):
        measure(record_pass(module.requires_grad_(False), x.requires_grad_()))


def test_nested_checkpoint_errors_match_pytorch(tmp_path):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 5, 2), "head": nn.Linear(5, 4)}).double()
    x, labels = torch.randn(10, 6, 3, dtype=torch.float64), torch.randint(4, (10, 6))

    def compute_loss(length):
        logits = model.head(run_chunks(model.rnn, x, length))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.ravel())

    optimizer = torch.optim.Adam(model.parameters())
    compute_loss(10).backward()
    optimizer.step()
    checkpoint = {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(checkpoint, tmp_path / "last.pt")
    np.save(tmp_path / "x.npy", x.transpose(0, 1))
    np.save(tmp_path / "y.npy", labels.T)
    options = "--data x.npy --targets y.npy --loss cross-entropy --batch-first --batch-size 2"
    process = run_command("measure", "last.pt", *options.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    actual = read_results(tmp_path / "tbp-measure")
    assert (actual["source"]["layer"], actual["source"]["readout"]) == ("model.rnn", "model.head")
    full = compute_gradient(model.rnn, compute_loss(10))
    for point in actual["curves"]["chunk"]:
        truncated = compute_gradient(model.rnn, compute_loss(point["length"]))
        assert point["error"] == approx_error(truncated, full)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_tied_readout_with_padded_labels_matches_pytorch(tmp_path, name):
    parts = {"embed": nn.Embedding(7, 4), "rnn": nn.GRU(4, 4), "head": nn.Linear(4, 7)}
    model = nn.ModuleDict(parts).double()
    model.head.weight = model.embed.weight
    save_model(model, tmp_path / "w.safetensors")
    torch.save(model.state_dict(), tmp_path / "w.pt")
    padding = torch.arange(12)[:, None] >= torch.tensor([12, 5, 9])
    x = model.embed(torch.randint(1, 7, (12, 3)).masked_fill(padding, 0)).detach()
    labels = torch.randint(7, (12, 3)).masked_fill(padding, -100)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", labels)
    options = "--data x.npy --targets y.npy --loss cross-entropy --time-first --chunk 4"
    process = run_command("measure", name, *options.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr

    def compute_chunked_gradient(length):
        logits = model.head(run_chunks(model.rnn, x, length))
        loss = nn.functional.cross_entropy(logits.movedim(2, 1), labels)
        return compute_gradient(model.rnn, loss)

    actual = read_results(tmp_path / "tbp-measure")
    truncated, full = compute_chunked_gradient(4), compute_chunked_gradient(12)
    assert actual["asked"]["error"] == approx_error(truncated, full)
    assert actual["data"]["median_steps"] == 9


def test_measure_does_not_import_pytorch():
    modules = "tbp_verify.cli, tbp_verify.io.inputs, tbp_verify.measurement.api"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
