"""`bias` on rules whose bias and noise are known. Its error rates are simulated in tests/long."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.comparison.sampling import VectorAccumulator
from tbp_verify.core.formatting import format_percent
from tbp_verify.core.resource_usage import measure_peak_bytes

CASE = tv.Recipe("gru", steps=6, hidden=4).case()
FULL_GRADIENT = tv.gradient(CASE)


def make_noisy_rule(noise, factors=None, gradient=FULL_GRADIENT):
    """Return a rule that scales each block by its factor and adds relative normal noise."""

    def draw_gradient(case, rng):
        return {
            name: (factors or {}).get(name, 1) * block
            + noise * np.linalg.norm(block) / block.size**0.5 * rng.normal(size=block.shape)
            for name, block in gradient.items()
        }

    return draw_gradient


def test_unbiased_rule_bound_decreases_with_draws():
    few, many = (tv.bias(CASE, make_noisy_rule(2), draws=draws) for draws in (100, 900))
    assert not few.detected
    assert not many.detected
    assert many.noise == pytest.approx(2, rel=0.03)
    assert many.size < 0.05 < many.bound < few.bound / 2
    assert (many.status, many.draws, many.against.name) == ("bounded", 900, "full")
    assert format_percent(many.bound) in repr(many).splitlines()[0]


def test_bias_below_noise_detected_and_estimated():
    result = tv.bias(CASE, make_noisy_rule(2, dict.fromkeys(FULL_GRADIENT, 1.25)))
    assert result.detected
    assert result.size == pytest.approx(0.25, abs=0.04)
    assert result.bound > 0.25


@pytest.mark.parametrize("block", ["reset.bias", "readout.bias"])
def test_bias_detected_in_small_block_and_readout(block):
    result = tv.bias(CASE, make_noisy_rule(1, {block: 0}))
    assert [name for name, estimate in result.blocks.items() if estimate.detected] == [block]
    assert result.detected
    assert result.size < 0.05
    assert result.status == "biased"
    assert block in repr(result).splitlines()[0]


def test_deterministic_rule_bias_equals_relative_error():
    result = tv.bias(CASE, "window:2", draws=20)
    assert (result.detected, result.noise) == (True, 0)
    assert result.size == pytest.approx(tv.compare(CASE, "window:2").error, rel=1e-12)


def test_function_ignoring_rng_has_zero_noise_and_hint():
    def draw_unseeded(case, rng):
        return tv.gradient(case, "artbp:2")

    result = tv.bias(CASE, draw_unseeded, draws=20)
    assert result.status == "biased"
    assert "must draw from its rng" in repr(result)
    assert {(row["block"], row["noise"]) for row in result.records()} == {
        (n, 0) for n in FULL_GRADIENT
    }


def test_float32_rounding_not_detected():
    float32_gradient = {name: block.astype(np.float32) for name, block in FULL_GRADIENT.items()}
    assert not tv.bias(CASE, lambda case, rng: float32_gradient, draws=50).detected


def test_artbp_unbiased_and_detach_biased():
    assert not tv.bias(CASE, "artbp:3").detected
    assert tv.bias(CASE, "detach:0.5").detected
    assert tv.bias(CASE, "artbp:8", against="window:1").detected


def test_named_rule_uses_exact_mean():
    """The longest path occurs once in 2³⁹ draws here, so most samples lie far from the mean."""
    case = tv.Recipe("lstm", steps=40, hidden=2, inputs=2, forget_bias=5.0, mask="last").case()
    for seed in range(8):
        result = tv.bias(case, "artbp:2", seed=seed)
        assert (result.status, result.size, result.bound) == ("bounded", 0, 0)


def test_heavy_tailed_function_is_undecided_and_has_no_bound():
    def draw_artbp(case, rng):
        return tv.gradient(case, "artbp:2", seed=rng.integers(2**32))

    case = tv.Recipe("lstm", steps=40, hidden=2, inputs=2, forget_bias=5.0, mask="last").case()
    result = tv.bias(case, draw_artbp)
    assert (result.status, result.detected, result.bound) == ("undecided", False, None)
    assert {(row["detected"], row["bound"]) for row in result.records()} == {(False, None)}


@pytest.mark.parametrize("common_factor", [0.0, 0.5, 1.0])
def test_function_that_uses_rng_without_varying_is_undecided(common_factor):
    def draw_gradient(case, rng):
        factor = common_factor + 1e9 * (rng.random() < 0.5e-9)
        return {name: factor * block for name, block in FULL_GRADIENT.items()}

    result = tv.bias(CASE, draw_gradient)
    assert (result.status, result.detected, result.bound) == ("undecided", False, None)


def test_two_noisy_draws_undecided():
    assert tv.bias(CASE, make_noisy_rule(1), draws=2).status == "undecided"


def test_named_rule_bias_detected_with_two_draws():
    case = tv.Recipe("rnn", steps=2).case()  # its only edge is kept with probability 0.99
    result = tv.bias(case, "detach:0.01", draws=2)
    assert result.detected
    assert result.bound == result.size == pytest.approx(tv.compare(case, "tbp").error / 100)


def test_random_reference_resampled_each_draw():
    def draw_detach(case, rng):
        return tv.gradient(case, "detach:0.5", seed=rng.integers(2**32))

    assert not tv.bias(CASE, draw_detach, against="detach:0.5", draws=200).detected
    assert tv.bias(CASE, draw_detach, against="detach:0.05", draws=200).detected


def test_seed_determines_result():
    rule = make_noisy_rule(1)
    first, repeated, other = (tv.bias(CASE, rule, draws=20, seed=seed) for seed in (3, 3, 4))
    assert first == repeated != other


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_bias_scale_invariant(scale):
    def scale_rule(rule):
        return lambda case, rng: {name: scale * g for name, g in rule(case, rng).items()}

    expected = tv.bias(CASE, make_noisy_rule(1), draws=200)
    result = tv.bias(
        CASE, scale_rule(make_noisy_rule(1)), against=scale_rule(make_noisy_rule(0)), draws=200
    )
    assert result.status == "bounded"
    assert (result.bound, result.noise) == pytest.approx((expected.bound, expected.noise))


def test_zero_reference_has_undefined_metrics():
    result = tv.bias(CASE.replace(mask=np.zeros(6)), lambda case, rng: FULL_GRADIENT, draws=20)
    assert (result.detected, result.size, result.bound, result.noise) == (True, None, None, None)


def test_overflow_raises():
    with pytest.raises(tv.InputError, match="overflows"):
        tv.bias(tv.Recipe("relu-rnn", steps=400, gain=50.0).case(), "artbp:4", draws=3)


@pytest.mark.parametrize("draws", [1, 2.5, 10**14])
def test_invalid_draw_count_raises(draws):
    with pytest.raises(tv.InputError, match="draws"):
        tv.bias(CASE, "artbp:4", draws=draws)


def test_memory_independent_of_draw_count():
    case = tv.Recipe("rnn", steps=2, hidden=200).case()
    gradient = tv.gradient(case)
    gradient_bytes = sum(block.nbytes for block in gradient.values())
    peak_bytes = measure_peak_bytes(lambda: tv.bias(case, lambda case, rng: gradient, draws=200))
    assert peak_bytes < 12 * gradient_bytes


def test_accumulator_matches_batch_statistics():
    vectors = np.random.default_rng(0).normal(0.3, 1, (50, 7))
    accumulator = VectorAccumulator([3, 0, 4], len(vectors))
    for vector in vectors:
        accumulator.add_vector(vector.copy())
    for blocks, part in (([0, 1, 2], vectors), ([2], vectors[:, 3:])):
        result, products = accumulator.estimate_mean_norm(blocks, 0.01, 0.01, 1e-9), part @ part.T
        assert result.estimate**2 == pytest.approx(products[np.triu_indices(50, 1)].mean())
        assert result.noise**2 == pytest.approx(part.var(axis=0, ddof=1).sum())
    assert accumulator.estimate_mean_norm([1], 0.01, 0.01, 1e-9) == (0, 0, 0, 0)
