"""Measure a published model: the LSTM of Silero's voice detector, on its own features."""

from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from commands import read_results, run_command
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from tbp_verify.torch import measure, watch

FILE = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
WEIGHTS = {name: tensor.double() for name, tensor in load_file(FILE).items()}
CELL = {name.removeprefix("lstm_cell."): w for name, w in WEIGHTS.items() if "lstm" in name}
STEPS, FRAME, CONTEXT, RATE = 96, 512, 64, 16_000


def apply_convolution(x, name, **options):
    return functional.conv1d(x, WEIGHTS[f"{name}.weight"], WEIGHTS.get(f"{name}.bias"), **options)


@pytest.fixture(scope="module")
def audio_features():
    """The LSTM's input for two hummed tunes with pauses, and whether each frame is voiced."""
    time = np.arange(CONTEXT + STEPS * FRAME) / RATE
    phase = 2 * np.pi * (np.array([[120], [210]]) * time + 3 * np.sin(5 * time))
    voiced = np.sin(np.array([[4], [7]]) * time) > 0
    audio = 0.1 * voiced * sum(np.sin(k * phase) / k for k in range(1, 20))
    audio += np.random.default_rng(0).normal(0, 0.003, audio.shape)

    frames = torch.tensor(audio).unfold(1, CONTEXT + FRAME, FRAME).transpose(0, 1)
    x = functional.pad(frames.reshape(2 * STEPS, 1, -1), (0, CONTEXT), "reflect")
    x = torch.hypot(*apply_convolution(x, "stft_conv", stride=128).chunk(2, dim=1))
    for n, stride in enumerate([1, 2, 2, 1], 1):
        x = apply_convolution(x, f"conv{n}", stride=stride, padding=1).relu()
    return x.reshape(STEPS, 2, -1), torch.tensor(voiced[:, CONTEXT::FRAME].T).double()


def compute_loss(output, voiced):
    logits = apply_convolution(output.double().relu().reshape(2 * STEPS, -1, 1), "final_conv")
    return functional.binary_cross_entropy_with_logits(logits.reshape(STEPS, 2), voiced)


def compute_cell_gradients(x, voiced, chunk):
    """Return the gradients with respect to the weights and the outputs, using `nn.LSTMCell`."""
    cell, state, outputs = nn.LSTMCell(128, 128).double(), None, []
    cell.load_state_dict(CELL)
    for t, frame in enumerate(x):
        state = cell(frame, state)
        outputs.append(state[0])
        if (t + 1) % chunk == 0:
            state = tuple(part.detach() for part in state)
    output = torch.stack(outputs)
    *gradient, signal = torch.autograd.grad(
        compute_loss(output, voiced), [*cell.parameters(), output]
    )
    return torch.cat([g.ravel() for g in gradient]).numpy(), signal.numpy()


def record_pass(x, voiced, dtype):
    lstm = nn.LSTM(128, 128, dtype=dtype)
    lstm.load_state_dict({f"{name}_l0": w for name, w in CELL.items()})
    with watch(lstm) as recording:
        compute_loss(lstm(x.to(dtype))[0], voiced).backward()
    return recording


def compute_relative_error(gradient, reference):
    return np.linalg.norm(gradient - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("chunk", [8, 32, STEPS])
def test_watch_matches_pytorch_gradient(audio_features, chunk):
    gradient = record_pass(*audio_features, torch.float64).gradient(f"chunk:{chunk}")
    assert (
        compute_relative_error(
            np.concatenate([g.ravel() for g in gradient.values()]),
            compute_cell_gradients(*audio_features, chunk)[0],
        )
        < 1e-10
    )


def test_file_and_float32_module_match_pytorch_errors(audio_features, tmp_path):
    full, signal = compute_cell_gradients(*audio_features, STEPS)
    np.save(tmp_path / "x.npy", audio_features[0])
    np.save(tmp_path / "signal.npy", signal)
    process = run_command(
        "measure", FILE, "--data=x.npy", "--signal=signal.npy", "--time-first", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    from_file = read_results(tmp_path / "tbp-measure")["curves"]["chunk"]
    from_module = measure(record_pass(*audio_features, torch.float32), longest=1).results["curves"][
        "chunk"
    ]
    for point, rounded in zip(from_file, from_module, strict=True):
        expected = compute_relative_error(
            compute_cell_gradients(*audio_features, point["length"])[0], full
        )
        assert point["error"] == pytest.approx(expected, abs=1e-10)
        assert rounded["error"] == pytest.approx(expected, abs=1e-4)
