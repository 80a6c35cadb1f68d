"""Error rates of `bias` at its default of 400 draws. Run with -s to print the counts."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients import linearize_case

RUN_COUNT = 200
CASE = tv.Recipe("rnn", steps=4, hidden=8).case()  # its cell has 104 weights
FULL_GRADIENT = tv.gradient(CASE)

# Each has mean 0, and variance 1 if it has a variance.
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "Student, 3 degrees": lambda rng, shape: rng.standard_t(3, shape) / math.sqrt(3),
    "Student, 2 degrees": lambda rng, shape: rng.standard_t(2, shape),
    "lognormal, sigma 2": lambda rng, shape: (
        (rng.lognormal(-2, 2, shape) - 1) / math.sqrt(math.e**4 - 1)
    ),
    "Pareto, index 1.5": lambda rng, shape: rng.pareto(1.5, shape) - 2,
    "one draw in 50": lambda rng, shape: (50 * (rng.random(shape) < 1 / 50) - 1) / 7,
}
parametrize_distribution = pytest.mark.parametrize("distribution", DISTRIBUTIONS)
parametrize_noise_axis = pytest.mark.parametrize(
    "noise_axis", ["along the gradient", "in each weight"]
)


def make_noisy_rule(distribution, noise_axis, bias=0.0):
    """Return a rule with mean (1 + bias) × gradient, and relative noise 1 if it has a variance."""
    rms_by_block = {
        name: np.linalg.norm(block) / block.size**0.5 for name, block in FULL_GRADIENT.items()
    }

    def draw_scaled_gradient(case, rng):
        factor = 1 + bias + DISTRIBUTIONS[distribution](rng, ())
        return {name: factor * block for name, block in FULL_GRADIENT.items()}

    def draw_elementwise_noise(case, rng):
        return {
            name: (1 + bias) * block
            + rms_by_block[name] * DISTRIBUTIONS[distribution](rng, block.shape)
            for name, block in FULL_GRADIENT.items()
        }

    return draw_elementwise_noise if noise_axis == "in each weight" else draw_scaled_gradient


def make_artbp_function(case, length):
    """Return ARTBP as a custom rule, so that `bias` does not know its exact mean."""
    linearization, rule = linearize_case(case), parse_rule(f"artbp:{length}")
    return lambda case, rng: linearization.run_backward_passes([rule.draw_sample(rng, case.steps)])[
        0
    ]


def simulate_runs(case, rule, run_count=RUN_COUNT):
    return [tv.bias(case, rule, seed=seed) for seed in range(run_count)]


def count_incorrect(label, results, true_bias=0.0):
    """Count the false positives, or the bounds below a nonzero `true_bias`."""
    decided = [result for result in results if result.status != "undecided"]
    incorrect_count = sum(r.bound < true_bias if true_bias else r.detected for r in decided)
    print(f"\n{label}: {incorrect_count} wrong, {len(results) - len(decided)} undecided")
    return incorrect_count


@parametrize_distribution
@parametrize_noise_axis
@pytest.mark.parametrize("true_bias", [0.0, 0.2])
def test_false_positive_and_coverage_rates(distribution, noise_axis, true_bias):
    """The bias has the sign of the rare draws, so a sample without them underestimates it."""
    results = simulate_runs(CASE, make_noisy_rule(distribution, noise_axis, true_bias))
    assert (
        count_incorrect(f"{distribution}, {noise_axis}, bias {true_bias}", results, true_bias)
        <= RUN_COUNT / 100
    )


@pytest.mark.parametrize("length", [2, 4, 16])
@pytest.mark.parametrize(("forget_bias", "mask"), [(0.0, "every"), (5.0, "every"), (5.0, "last")])
def test_false_positive_rate_on_artbp(length, forget_bias, mask):
    """With short truncations and a long memory, most of the mean lies in rare draws."""
    case = tv.Recipe("lstm", steps=40, hidden=5, forget_bias=forget_bias, mask=mask).case()
    results = simulate_runs(case, make_artbp_function(case, length))
    assert count_incorrect(f"artbp:{length}, {forget_bias=}, {mask=}", results) <= RUN_COUNT / 100


def test_false_positive_rate_on_uoro():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "uoro.py"))
    assert count_incorrect("UORO", simulate_runs(example["case"], example["sample_uoro"], 100)) <= 1


def make_compensated_rule(period, noise):
    """Most draws are half the gradient, and one in `period` restores the mean."""

    def draw_gradient(case, rng):
        factor = 0.5 + 0.5 * period * (rng.random() < 1 / period) + noise * rng.normal()
        return {name: factor * block for name, block in FULL_GRADIENT.items()}

    return draw_gradient


@pytest.mark.parametrize(
    ("period", "noise"), [(10, 0.1), (50, 0.1), (80, 0.1), (200, 0), (1000, 0), (10**5, 0)]
)
def test_false_positive_rate_on_rare_compensating_draws(period, noise):
    results = simulate_runs(CASE, make_compensated_rule(period, noise))
    assert count_incorrect(f"compensated, {period=}, {noise=}", results) <= RUN_COUNT / 100


def test_unsampled_mode_violates_tail_assumption():
    """A sample without the rare draw has the distribution of a biased rule's sample."""
    results = simulate_runs(CASE, make_compensated_rule(1000, 0.1))
    false_positive_rate = (
        count_incorrect("compensated, period=1000, noise=0.1", results) / RUN_COUNT
    )
    assert false_positive_rate == pytest.approx(0.999**400, abs=0.1)


@pytest.mark.parametrize(
    ("distribution", "noise_axis", "true_bias", "min_power"),
    [
        ("normal", "in each weight", 0.07, 0.9),
        ("normal", "along the gradient", 0.3, 0.75),
        ("Student, 3 degrees", "in each weight", 0.15, 0.9),
        ("Student, 3 degrees", "along the gradient", 0.6, 0.15),
    ],
)
def test_power(distribution, noise_axis, true_bias, min_power):
    results = simulate_runs(CASE, make_noisy_rule(distribution, noise_axis, true_bias), 100)
    power = np.mean([result.detected for result in results])
    print(f"\n{distribution}, {noise_axis}: a bias of {true_bias} is detected in {power:.0%}")
    assert power >= min_power
