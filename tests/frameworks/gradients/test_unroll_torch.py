"""Unrolled PyTorch models against plain training loops."""

import copy

import numpy as np
import pytest
import torch
from frameworks.gradients.torch_loops import (
    WordModel,
    assert_gradients_close,
    assert_matches_loop,
    compute_loop_gradient,
    gru_step,
    word_step,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tbp_verify as tv

pytestmark = pytest.mark.usefixtures("torch_float64")


def test_dropout_with_tied_frozen_and_unused_weights(words):
    assert_matches_loop(word_step, WordModel(), None, words)


def test_growing_state_with_counter_and_in_place_reset(xs):
    def run_step(cell, state, x, done):
        state["h"][done] = 0
        h = cell(x, state["h"]) + sum(state["past"]) / (state["t"] + 1)
        return {"h": h * 1, "past": [*state["past"], h], "t": state["t"] + 1}, h.square().sum()

    cell, done = nn.GRUCell(3, 4), torch.rand(10, 2) < 0.3
    start = {"h": torch.zeros(2, 4), "past": [], "t": 0}
    case = tv.unroll(run_step, cell, start, (xs, done))
    assert_gradients_close(
        tv.gradient(case, "chunk:4"),
        compute_loop_gradient(run_step, cell, copy.deepcopy(start), (xs, done), 4),
    )
    assert set(tv.attribute(case, "cut:past").by_edge) == {f"past.{n}" for n in range(10)}


@pytest.mark.parametrize("as_function", [False, True])
def test_learned_initial_state_and_embedded_inputs(xs, as_function):
    model = nn.ModuleDict({"cell": nn.GRUCell(3, 4), "embed": nn.Linear(3, 3)})
    model.h0 = nn.Parameter(torch.randn(4))

    def run_step(model, h, x):
        return gru_step(model.cell, h, x)

    def make_state(model):
        return model.h0.expand(2, 4)

    case = tv.unroll(
        run_step, model, make_state if as_function else make_state(model), (model.embed(xs),)
    )
    assert_gradients_close(
        tv.gradient(case, "chunk:3"),
        compute_loop_gradient(run_step, model, make_state(model), (model.embed(xs),), 3),
    )
    assert_gradients_close(tv.gradient(case, "window:10"), tv.gradient(case, "tbptt:1,11"))
    assert not tv.gradient(case, "cut:h")["h0"].any()
    assert sum(tv.attribute(case, "cut:h").by_edge.values()) == pytest.approx(1, abs=1e-10)


def test_complex_weights_with_own_generator(xs):
    model, generator = nn.Linear(3, 4, dtype=torch.complex128), torch.Generator().manual_seed(1)
    model.poles = nn.Parameter(0.5 * torch.randn(4, dtype=torch.complex128))

    def run_step(model, h, x):
        h = model.poles * h + model(x.cdouble()) * torch.rand(4, generator=generator)
        return h, h.real.square().sum()

    case = tv.unroll(run_step, model, 0, (xs,))
    generator.manual_seed(1)
    actual = tv.gradient(case, "chunk:3")
    assert sum(tv.attribute(case, "chunk:3").by_edge.values()) == pytest.approx(1, abs=1e-10)
    assert_gradients_close(actual, compute_loop_gradient(run_step, model, 0, (xs,), 3))


def test_tensor_dict_with_captured_module(xs):
    cell, norm = nn.GRUCell(3, 4), nn.BatchNorm1d(3)

    def run_step(p, h, x):
        h = torch.func.functional_call(cell, p, (norm(x), h))
        return h, h.square().sum()

    actual = tv.gradient(tv.unroll(run_step, cell.state_dict(), None, xs), "chunk:3")
    assert norm.num_batches_tracked == 0
    assert_gradients_close(
        actual, compute_loop_gradient(lambda c, h, x: gru_step(c, h, norm(x)), cell, None, (xs,), 3)
    )


def test_batch_first_segments_match_single_steps():
    lstm, xs = nn.LSTM(3, 4, batch_first=True), torch.randn(2, 22, 3)

    def run_segment(lstm, state, xs):
        out, state = lstm(xs, state)
        return state, out.square().sum()

    segmented = tv.unroll(run_segment, lstm, None, (xs,), time_axis=1, every=4)
    steps = tv.unroll(
        lambda m, s, x: run_segment(m, s, x[:, None]), lstm, None, (xs,), time_axis=-2
    )
    for rule in ("full", "chunk:8", "tbptt:8,12", "chunk:23"):
        assert_gradients_close(tv.gradient(segmented, rule), tv.gradient(steps, rule))
    assert_gradients_close(tv.gradient(segmented, "window:8"), tv.gradient(steps, "tbptt:4,8"))
    assert tv.horizon(segmented).error(8) == pytest.approx(tv.compare(steps, "tbptt:4,8").error)
    np.testing.assert_allclose(*(tv.attribute(c, "chunk:8").by_step for c in (segmented, steps)))
    with pytest.raises(tv.InputError, match="multiples of 4"):
        tv.gradient(segmented, "chunk:6")


def test_counter_dependent_step_is_not_batched(xs):
    def run_step(cell, state, x):
        h = torch.tanh(cell(x) + state["h"] * (1 + state["t"] % 3) / 4)
        return {"h": h, "t": state["t"] + 1}, h.sum()

    assert_matches_loop(run_step, nn.Linear(3, 4), {"h": torch.zeros(2, 4), "t": 0}, (xs,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_error_below_rounding_floor_is_reported(dtype):
    cell, xs = nn.GRUCell(3, 8, dtype=dtype), torch.randn(60, 2, 3, dtype=dtype)
    case = tv.unroll(gru_step, cell, None, (xs,))
    small, large = tv.compare(case, "window:59"), tv.compare(case, "window:1")
    assert small.error < small.rounding_floor < 20 * torch.finfo(dtype).eps
    assert "rounding floor" in str(small)
    assert "rounding floor" not in str(large)


def test_default_device_is_unused(xs):
    cell, start = nn.GRUCell(3, 4), torch.zeros(2, 4)
    expected = tv.measure(tv.unroll(gru_step, cell, start, (xs,)), chunk=3).error
    with torch.device("meta"):
        case = tv.unroll(gru_step, cell, start, (xs,))
        assert tv.measure(case, chunk=3).error == expected
        assert tv.attribute(case, "chunk:3").status == "ok"


def test_measurement_metrics_match_autograd():
    model, texts = WordModel().eval(), torch.randint(11, (3, 2, 10, 3))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def compute_mean_gradient(chunk):
        actual = [
            compute_loop_gradient(word_step, model, None, text.unbind(), chunk) for text in texts
        ]
        return {name: np.mean([each[name] for each in actual], axis=0) for name in trained}

    factors = {name: torch.rand_like(p).numpy() for name, p in trained.items()}
    cases = [tv.unroll(word_step, model, None, text.unbind()) for text in texts]
    actual, full, cut = (
        tv.measure(*cases, chunk=3, optimizer=factors),
        compute_mean_gradient(10),
        compute_mean_gradient(3),
    )

    def compute_expected_error(prefix="", factors=None):
        names = [name for name in trained if name.startswith(prefix)]
        a, b = (
            np.concatenate([g[n] * (factors[n] if factors else 1) for n in names], None)
            for g in (cut, full)
        )
        return pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), abs=1e-9) if b.any() else 0

    assert (actual.error, actual.figures.scaled.error) == (
        compute_expected_error(),
        compute_expected_error("", factors),
    )
    assert [part.name for part in actual.figures.parts] == [
        "unused",
        "embed",
        "lstm",
        "norm",
        "head",
    ]
    for part in actual.figures.parts:
        assert part.error == compute_expected_error(part.name)
    assert actual.figures.parts[2].scaled_error == compute_expected_error("lstm", factors)


def test_attribution_of_log_space_scan(xs):
    def run_step(linear, h, x):
        terms = torch.stack([h.log() - 0.3, linear(x)])
        h = terms.logcumsumexp(0)[-1].exp()
        return h, (h - 2).square().sum()

    assert_matches_loop(run_step, nn.Linear(3, 4), torch.ones(2, 4), (xs,))


def test_unroll_in_inference_mode(xs):
    cell = nn.GRUCell(3, 4)
    with torch.inference_mode():
        actual = tv.gradient(tv.unroll(gru_step, cell, torch.zeros(2, 4), (xs * 1,)))
    assert_gradients_close(actual, compute_loop_gradient(gru_step, cell, None, (xs,)))


def test_attribute_through_fused_attention():
    def run_step(layer, h, x):
        query = layer(h + x)
        h = torch.tanh(h + nn.functional.scaled_dot_product_attention(query, query, query))
        return h, (h - 1).square().mean()

    arguments = run_step, nn.Linear(8, 8), torch.zeros(2, 2, 5, 8), torch.randn(8, 2, 2, 5, 8)
    actual = tv.attribute(tv.unroll(*arguments), "chunk:3").by_step
    with sdpa_kernel(SDPBackend.MATH):
        np.testing.assert_allclose(actual, tv.attribute(tv.unroll(*arguments), "chunk:3").by_step)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, on any state
def test_compiled_module(xs):
    cell, start = nn.GRUCell(3, 4), torch.zeros(xs.shape[1], 4)
    case = tv.unroll(gru_step, torch.compile(cell, backend="aot_eager"), start, (xs,))
    actual = {name.split(".")[1]: block for name, block in tv.gradient(case, "chunk:3").items()}
    assert_gradients_close(actual, compute_loop_gradient(gru_step, cell, start, (xs,), 3))
    assert tv.attribute(case, "chunk:3").by_edge == pytest.approx({"h": 1})
