"""`watch` accepts a loss that separates by time step, and rejects any other."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
from frameworks.watch.readouts import COUPLED, COUPLED_LOSSES, PER_STEP, PER_STEP_LOSSES, UNIT_COUNT
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from tbp_verify import InputError
from tbp_verify.torch import measure, watch

LOSSES = {
    "square": lambda y: y.square().sum(),
    "l1": lambda y: (y - 0.1).abs().mean(),
    "weighted sum": lambda y: (y * torch.randn_like(y)).sum(),
}
CHUNK_LENGTH = 4


@pytest.fixture(autouse=True)
def _use_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def _reset_compiler():
    """A cached backward function keeps the buffer donation of the run that compiled it."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def flatten_gradients(layer):
    return torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])


def compute_gradient(layer, inputs, compute_loss, chunk_length):
    """Run a loop that detaches only the layer's state."""
    layer.zero_grad()
    state, outputs = None, []
    for chunk in inputs.split(chunk_length):
        output, state = layer(chunk, state)
        state = state.detach()
        outputs.append(output)
    torch.manual_seed(1)  # the same readout weights and dropout masks in every pass
    compute_loss(torch.cat(outputs)).backward()
    return flatten_gradients(layer)


def assert_error_matches_loop(compute_loss, step_count=14, **options):
    layer, inputs = nn.GRU(3, UNIT_COUNT), torch.randn(step_count, 2, 3)
    with watch(layer, **options) as recording:
        full = compute_gradient(layer, inputs, compute_loss, step_count)
    chunked = compute_gradient(layer, inputs, compute_loss, CHUNK_LENGTH)
    expected = ((chunked - full).norm() / full.norm()).item()
    assert measure(recording, chunk=CHUNK_LENGTH).error == pytest.approx(expected, abs=1e-9)


def assert_rejected(compute_loss, step_count=30, batch_size=2, dtype=None):
    layer = nn.GRU(3, UNIT_COUNT, dtype=dtype)
    with pytest.raises(InputError, match="cuts_layer_only"), watch(layer):
        compute_loss(layer(torch.randn(step_count, batch_size, 3, dtype=dtype))[0]).backward()


@pytest.mark.parametrize(("step_count", "batch_size"), [(6, 6), (30, 2)])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", COUPLED)
def test_coupled_readout_is_rejected(name, loss, step_count, batch_size):
    assert_rejected(lambda h: LOSSES[loss](COUPLED[name](h)), step_count, batch_size)


@pytest.mark.parametrize("name", COUPLED_LOSSES)
def test_coupled_loss_is_rejected(name):
    assert_rejected(COUPLED_LOSSES[name])


@pytest.mark.parametrize("name", COUPLED)
def test_cuts_layer_only_matches_loop(name):
    assert_error_matches_loop(lambda h: COUPLED[name](h).square().sum(), cuts_layer_only=True)


@pytest.mark.parametrize("step_count", [5, 30])
@pytest.mark.parametrize("name", PER_STEP)
def test_per_step_readout_matches_loop(name, step_count):
    assert_error_matches_loop(lambda h: PER_STEP[name](h).square().sum(), step_count)


@pytest.mark.parametrize("name", PER_STEP_LOSSES)
def test_per_step_loss_matches_loop(name):
    assert_error_matches_loop(PER_STEP_LOSSES[name])


@pytest.mark.parametrize("name", ["cumsum", "causal convolution", "cummax", "moving average"])
def test_rejected_linear_loss_differs_in_loop_that_cuts_history(name):
    """The second derivative is zero, yet the result of `cuts_layer_only` is wrong for this loop."""
    layer, inputs = nn.GRU(3, UNIT_COUNT), torch.randn(16, 2, 3)
    weights = torch.randn(16, 2, UNIT_COUNT)
    state, history = None, weights[:0]
    for chunk in inputs.split(CHUNK_LENGTH):
        output, state = layer(chunk, state)
        torch.manual_seed(1)
        terms = COUPLED[name](torch.cat([history, output]))
        (terms * weights[: len(terms)])[len(history) :].sum().backward()
        state, history = state.detach(), torch.cat([history, output.detach()])
    actual = flatten_gradients(layer)

    def compute_loss(output):
        return (COUPLED[name](output) * weights).sum()

    layer_only = compute_gradient(layer, inputs, compute_loss, CHUNK_LENGTH)
    assert (actual - layer_only).norm() > 0.1 * layer_only.norm()
    assert_rejected(compute_loss, 16)


def test_every_pair_of_steps_is_distinguished():
    for first, second in torch.combinations(torch.arange(8)).tolist():
        assert_rejected(lambda h, s=first, t=second: h[s].flatten() @ h[t].flatten(), 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_low_precision_separates_coupled_from_per_step(dtype):
    assert_rejected(lambda h: (h + 1e-3 * h.roll(1, 0)).abs().mean(), dtype=dtype)
    layer = nn.GRU(3, UNIT_COUNT, dtype=dtype)
    head = nn.Sequential(nn.LayerNorm(UNIT_COUNT), nn.Linear(UNIT_COUNT, 50), nn.GELU()).to(dtype)
    with watch(layer) as recording:
        logits = head(layer(torch.randn(100, 4, 3, dtype=dtype))[0])
        functional.cross_entropy(logits.flatten(0, 1), torch.randint(50, (400,))).backward()
    assert recording.case.steps == 100


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
def test_time_axis_follows_input_layout(form, batch_first):
    layer = nn.LSTM(3, UNIT_COUNT, 2, batch_first=batch_first)
    inputs = torch.randn((5, 3) if form == "unbatched" else (5, 5, 3))
    time_axis = int(batch_first and form == "batched")
    if form == "packed":
        inputs = pack_padded_sequence(inputs, [2, 5, 3, 5, 1], enforce_sorted=False)

    def run_backward(axis):
        output, (hidden, cell) = layer(inputs)
        output = pad_packed_sequence(output)[0] if form == "packed" else output
        (output.cumsum(axis).sin().sum() + (hidden * cell).sum(-1).sin().sum()).backward()

    with watch(layer) as recording:
        run_backward(1 - time_axis)
    assert recording.gradient()["weight_hh_l0"] == pytest.approx(layer.weight_hh_l0.grad.numpy())
    with pytest.raises(InputError, match="Cumsum"), watch(layer):
        run_backward(time_axis)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.usefixtures("_reset_compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_compiled_readout_is_tested(backend):
    head = nn.Sequential(nn.Linear(UNIT_COUNT, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3))
    head = torch.compile(head, backend=backend)
    assert_error_matches_loop(lambda h: head(h).square().sum())
    assert_rejected(lambda h: torch.compile(COUPLED["cumsum"], backend=backend)(h).sum())


@pytest.mark.usefixtures("_reset_compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_donated_buffers_are_rejected_and_preserve_gradients():
    layer, inputs = nn.GRU(3, UNIT_COUNT), torch.randn(9, 2, 3)
    head = nn.Sequential(nn.Linear(UNIT_COUNT, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3))
    compiled = torch.compile(head)

    def run_backward():
        # This pass does not reach the layer, so it compiles the backward with donated buffers.
        compiled(torch.randn(9, 2, UNIT_COUNT, requires_grad=True).clone()).sum().backward()
        return compute_gradient(layer, inputs, lambda h: compiled(h).square().sum(), 9)

    with pytest.raises(InputError, match="donated"), watch(layer):
        run_backward()
    actual = flatten_gradients(layer)
    with torch.compiler.set_stance("force_eager"), watch(layer):
        torch.testing.assert_close(actual, run_backward())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_probes_preserve_gradients_hooks_and_random_state(use_reentrant):
    def run_training(context):
        torch.manual_seed(1)
        layer, events = nn.GRU(3, 4), []
        head = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())
        with context(layer):
            output = checkpoint(head, layer(torch.randn(9, 2, 3))[0], use_reentrant=use_reentrant)
            output.retain_grad()
            output.register_hook(lambda gradient: events.append(gradient.tolist()))
            functional.mse_loss(output, torch.ones_like(output)).backward()
        gradients = [x.grad.tolist() for x in (output, *layer.parameters(), *head.parameters())]
        return gradients, events, torch.rand(1).item()

    @contextmanager
    def watch_layer(layer):
        raises_error = pytest.raises(InputError, match="use_reentrant")
        with raises_error if use_reentrant else nullcontext(), watch(layer):
            yield

    assert run_training(watch_layer) == run_training(nullcontext)


def test_backward_in_another_thread_is_rejected():
    layer = nn.GRU(3, 4)

    def run_backward_in_thread():
        thread = threading.Thread(target=layer(torch.randn(5, 2, 3))[0].sum().backward)
        thread.start()
        thread.join()

    with pytest.raises(InputError, match="thread"), watch(layer):
        run_backward_in_thread()


def test_upper_layer_matches_loop_that_cuts_both():
    lower, upper, inputs = nn.GRU(3, 4), nn.GRU(4, 4), torch.randn(24, 2, 3)

    def run_loop(chunk_length):
        upper.zero_grad()
        lower_state = upper_state = None
        for chunk in inputs.split(chunk_length):
            output, lower_state = lower(chunk, lower_state)
            output, upper_state = upper(output, upper_state)
            output.sin().sum().backward()
            lower_state, upper_state = lower_state.detach(), upper_state.detach()
        return flatten_gradients(upper)

    with watch(upper) as recording:
        full = run_loop(24)
    expected = (run_loop(4) - full).norm() / full.norm()
    assert measure(recording, chunk=4).error == pytest.approx(expected.item())
