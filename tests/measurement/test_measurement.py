"""`measure` against the reference implementation and against closed forms."""

import base64
import html
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify.core import limits
from tbp_verify.core.formatting import format_percent
from tbp_verify.core.resource_usage import measure_peak_bytes
from tbp_verify.io.sources import WatchSource
from tbp_verify.io.weight_layout import RecurrentWeights
from tbp_verify.measurement.api import Measurement
from tbp_verify.measurement.inputs import create_layer_input


def create_case(layers, signal, seed=1):
    inputs = np.random.default_rng(seed).normal(size=(*signal.shape[:2], layers.input_size))
    return tv.Case(layers.build_model(), layers.to_blocks(), inputs, signals={"h": signal})


def measure_layers(layers, *signals, chunk=None, tolerance=0.05, longest=64):
    cases = [create_case(layers, signal) for signal in signals]
    inputs = create_layer_input(layers, cases, WatchSource(drift=0.0))
    return Measurement(inputs, chunk=chunk, tolerance=tolerance, longest=longest)


def sample_layers(gate_count=4):
    rng, row_count = np.random.default_rng(0), 4 * gate_count
    shapes = {"weight_ih_l0": (row_count, 3), "weight_hh_l0": (row_count, 4)}
    shapes |= dict.fromkeys(["bias_ih_l0", "bias_hh_l0"], row_count)
    return RecurrentWeights({name: rng.normal(0, 0.5, x) for name, x in shapes.items()}, "tanh")


def create_leaky_unit(decay):
    """Return one linear unit, whose gradient component at lag k has weight decay**k."""
    weights = {"weight_ih_l0": [[0]], "weight_hh_l0": [[decay]], "bias_ih_l0": [1]}
    frozen = ["weight_ih_l0", "weight_hh_l0"]
    return RecurrentWeights(weights | {"bias_hh_l0": [0]}, "relu", frozen)


def create_final_signal(steps, padding=0):
    return (np.arange(steps + padding) == steps - 1).reshape(-1, 1, 1)


@pytest.mark.parametrize("gate_count", [1, 3, 4])
def test_errors_match_reference_in_pytorch_layout(gate_count):
    layers, rng = sample_layers(gate_count), np.random.default_rng(2)
    signals = [rng.normal(size=(7, 2, 4)), rng.normal(size=(3, 1, 4))]
    results = measure_layers(layers, *signals, chunk=2).results

    def compute_gradients(rule):
        blocks = (tv.reference_gradient(create_case(layers, signal), rule) for signal in signals)
        return np.array(
            [np.concatenate([*layers.to_torch_layout(x).values()], None) for x in blocks]
        )

    full, norm = compute_gradients("full").mean(0), np.linalg.norm
    errors = {row["rule"]: row["error"] for row in results["rules"]}
    for kind, curve in results["curves"].items():
        errors |= {f"{kind}:{point['length']}": point["error"] for point in curve}
    assert len(errors) >= 21
    for rule, error in errors.items():
        expected = norm(compute_gradients(rule).mean(0) - full) / norm(full)
        assert error == pytest.approx(expected, abs=1e-12)
    deviation = compute_gradients("full").std(0, ddof=1)
    assert results["noise"] == pytest.approx(norm(deviation) / norm(full))


@given(
    steps=st.integers(1, 70),
    padding=st.integers(0, 9),
    decay=st.floats(0.1, 1),
    chunk=st.integers(1, 80),
    tolerance=st.floats(0.01, 0.9),
)
def test_recommendation_matches_closed_form(steps, padding, decay, chunk, tolerance):
    lag_weights = decay ** np.arange(steps)

    def compute_chunk_error(length):
        return lag_weights[(steps - 1) % length + 1 :].sum() / lag_weights.sum()

    def compute_averaged_error(length):
        return lag_weights @ np.minimum(1, np.arange(steps) / length) / lag_weights.sum()

    result = measure_layers(
        create_leaky_unit(decay),
        create_final_signal(steps, padding),
        chunk=chunk,
        tolerance=tolerance,
    )
    figures = result.figures
    assert result.error == pytest.approx(compute_chunk_error(chunk), abs=1e-12)
    unseen = lag_weights[chunk:].sum() / lag_weights.sum()
    assert figures.unseen.error == pytest.approx(unseen, abs=1e-12 + figures.unseen.doubt)
    assert figures.unseen.error + figures.cuts.error == pytest.approx(result.error, abs=1e-12)
    for point in figures.curves.shifted:
        assert point.error == pytest.approx(
            compute_averaged_error(point.length), abs=1e-12 + point.doubt
        )

    def meets_tolerance(length, slack=0.0):
        return (
            length == steps
            or max(compute_chunk_error(length), compute_averaged_error(length)) <= tolerance + slack
        )

    assert meets_tolerance(result.chunk, 1e-12)
    shorter = [point.length for point in figures.curves.chunk if point.length < result.chunk]
    assert not any(meets_tolerance(length, -tolerance / 10) for length in shorter)
    assert (result.remedy == "full") == (result.figures.remedies[0].steps_kept == steps)


@pytest.mark.parametrize(
    ("decay", "signal", "chunk", "remedy", "phrases"),
    [
        (0.5, np.ones((96, 1, 1)), 16, "tbptt:3,6", ["2 parameters", "5.26%", "tbptt:3,6"]),
        (0.5, np.ones((96, 1, 1)), 24, "tbptt:3,6", ["within your tolerance", "tbptt:3,6"]),
        (1, create_final_signal(16), 4, "full", ["75%", "whole sequence", "16 steps"]),
        (0.5, create_final_signal(17), 32, "tbptt:3,6", ["never cut", "unknown"]),
        (0.5, create_final_signal(1), None, "full", ["never cut", "whole sequence", "1 step"]),
    ],
)
def test_headline_reports_error_and_recommendation(decay, signal, chunk, remedy, phrases):
    result = measure_layers(create_leaky_unit(decay), signal, chunk=chunk)
    assert result.remedy == remedy
    assert [phrase for phrase in phrases if phrase not in result.headline] == []


def test_recommendation_is_stable_across_sequence_lengths():
    layers = create_leaky_unit(0.5)
    results = [measure_layers(layers, create_final_signal(steps)) for steps in range(118, 148)]
    assert {result.remedy for result in results} <= {"tbptt:3,6", "tbptt:4,8"}
    chunks = [result.chunk for result in results]
    assert 24 == min(chunks) < max(chunks) <= 28


def test_chunk_passing_only_unshifted_is_not_recommended():
    result = measure_layers(create_leaky_unit(0.5), create_final_signal(128), chunk=8)
    assert result.error < 0.05 < result.figures.shift_averaged.error
    assert result.chunk == 24
    assert "where the cuts fall" in result.headline


def test_recommendation_meets_tolerance_at_reported_cost():
    case = tv.Recipe("lstm", steps=150, forget_bias=1).case()
    result = tv.measure(case, chunk=10)
    overlap, plain = result.figures.remedies
    for remedy in (overlap, plain):
        assert remedy.error == pytest.approx(tv.compare(case, remedy.rule).error)
        assert remedy.error <= 0.05
    assert tv.compare(case, f"shifted:{result.chunk}").error <= 0.05
    assert result.remedy == f"tbptt:{overlap.stride},{2 * overlap.stride}"
    assert (overlap.time, overlap.memory) == (2, 2 * overlap.stride / 10)
    assert overlap.time * overlap.memory < plain.time * plain.memory == result.chunk / 10


def test_remainder_bound_counts_toward_tolerance():
    result = measure_layers(
        create_leaky_unit(0.995), create_final_signal(600), chunk=300, longest=8
    )
    assert result.chunk == 600
    assert result.figures.unseen.doubt > 0.995**300
    upper_bound = result.figures.unseen.error + result.figures.unseen.doubt
    assert f"up to {format_percent(upper_bound, digits=3)}" in repr(result)


def test_user_factors_scale_error():
    case = tv.Recipe("gru", steps=12).case()
    factors = {name: np.abs(block) for name, block in case.params.items()}
    comparison = tv.compare(case, "chunk:3")
    truncated, full = (
        np.concatenate([factors[name] * gradient[name] for name in comparison.counted], None)
        for gradient in (comparison.truncated, comparison.full)
    )
    scaled = tv.measure(case, chunk=3, optimizer=factors).figures.scaled
    assert scaled.error == pytest.approx(np.linalg.norm(truncated - full) / np.linalg.norm(full))
    with pytest.raises(tv.InputError, match="no factors for"):
        tv.measure(case, optimizer={})


def test_records_return_table_rows():
    result = tv.measure(tv.Recipe("gru", steps=12).case(), chunk=3)
    (row,) = [r for r in result.records() if (r["kind"], r["length"]) == ("chunk", 3)]
    assert row["error"] == result.error
    assert sum(part["share"] for part in result.records("parts")) == pytest.approx(1)
    with pytest.raises(tv.InputError, match="gates"):
        result.records("gates")


@pytest.mark.parametrize("batch_count", [1, 2])
def test_memory_is_constant_in_batch_and_lag_count(batch_count):
    case = tv.Recipe("rnn", steps=64, hidden=200).case()

    def measure_peak(count, longest):
        return measure_peak_bytes(lambda: tv.measure(*[case] * count, chunk=4, longest=longest))

    measure_peak(1, 4)
    increased_peak = measure_peak(1, 64) if batch_count == 1 else measure_peak(6, 4)
    assert increased_peak < 1.15 * measure_peak(batch_count, 4)


def test_window_is_none_beyond_longest():
    assert measure_layers(create_leaky_unit(0.5), create_final_signal(40), longest=4).window is None
    assert measure_layers(create_leaky_unit(0.5), create_final_signal(40), longest=5).window == 5


@pytest.mark.parametrize(
    ("scales", "bias", "phrase"),
    [
        ((1, 1.01), 1 / 17, "single update"),
        ((2, 5), 1 / 17, "110 batches"),
        ((-2, 3), None, "unknown"),
    ],
)
def test_summary_compares_bias_with_noise(scales, bias, phrase):
    signals = [scale * create_final_signal(8) for scale in scales]
    result = measure_layers(create_leaky_unit(0.5), *signals, chunk=4)
    noise = np.std(scales, ddof=1) / np.mean(scales)
    assert (result.figures.noise, result.figures.asked.bias) == pytest.approx((noise, bias))
    assert format_percent(noise, digits=3) in repr(result)
    assert phrase in repr(result)


@pytest.mark.parametrize(
    ("decay", "signal", "options", "cause"),
    [
        (0.5, np.zeros((4, 1, 1)), {}, "zero everywhere"),
        (0, np.reshape([1, -1], (2, 1, 1)), {}, "gradient is zero"),
        (1e30, np.ones((40, 1, 1)), {}, "overflows"),
        (0.5, create_final_signal(4), {"tolerance": 5}, "5% is 0.05"),
        (0.5, create_final_signal(4), {"tolerance": np.nan}, "between 0 and 1"),
        (0.5, create_final_signal(4), {"chunk": 0}, "chunk must be"),
        (0.5, create_final_signal(4), {"longest": 2.5}, "longest must be"),
    ],
)
def test_invalid_input_raises(decay, signal, options, cause):
    with pytest.raises(tv.InputError, match=cause):
        measure_layers(create_leaky_unit(decay), signal, **options)


def test_operation_limit_applies_to_all_batches_together(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 1e6)
    layers, signal = sample_layers(), np.ones((4, 1, 4))
    assert measure_layers(layers, signal).chunk <= 4
    with pytest.raises(tv.InputError, match="multiply-adds"):
        measure_layers(layers, *[signal] * 100)


@pytest.mark.parametrize("batch_count", [2, 3])
def test_bias_is_none_when_noise_dominates(batch_count):
    # Each batch has the same large loss at step 0, and a truncated loss of alternating sign.
    signals = [
        100 * create_final_signal(1, 7) + sign * create_final_signal(8)
        for sign in (1, -1, 1)[:batch_count]
    ]
    result = measure_layers(create_leaky_unit(0.5), *signals, chunk=4)
    assert result.results["asked"]["bias"] is None
    assert [row["bias"] for row in result.records("parts")] == [None, None]
    rows = [line.split() for line in str(result).splitlines() if line.startswith(("4 ", "layer"))]
    assert ["unknown" in row for row in rows] == [True] * 3


def test_bias_is_none_with_significant_remainder():
    signals = [scale * create_final_signal(600) for scale in (1, 1.01)]
    result = measure_layers(create_leaky_unit(0.995), *signals, chunk=300, longest=8)
    assert result.figures.unseen.bias is None
    assert result.figures.asked.bias == pytest.approx(result.error)


def test_notebook_html_and_written_report(tmp_path):
    result = measure_layers(
        create_leaky_unit(0.5), create_final_signal(9), 2 * create_final_signal(5)
    )
    (image,) = re.findall(r'base64,([^"]+)', result._repr_html_())
    assert b"<svg" in base64.b64decode(image)
    assert result.headline in html.unescape(result.write(tmp_path).read_text(encoding="utf-8"))
    assert json.loads((tmp_path / "report.json").read_text())["results"] == result.results
