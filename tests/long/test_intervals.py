"""Simulate the coverage of a measurement's confidence intervals."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.measurement.uncertainty import JackknifeAccumulator, estimate_norm_ratio

RUN_COUNT = 400
# Three standard errors below 95%.
MIN_COVERAGE = 0.95 - 3 * (0.95 * 0.05 / RUN_COUNT) ** 0.5


@pytest.mark.parametrize("batch_count", [3, 8, 40])
@pytest.mark.parametrize("size", [1, 30, 5000])
@pytest.mark.parametrize(
    ("noise", "bias", "heavy_tails"), [(0.1, 0.2, False), (0.5, 0, False), (0.5, 0.05, True)]
)
def test_coverage_on_known_means(batch_count, size, noise, bias, heavy_tails):
    rng, mean, covered_count = np.random.default_rng(0), np.ones(size) / size**0.5, 0
    for _ in range(RUN_COUNT):
        scale = rng.standard_t(3, (batch_count, 1)) if heavy_tails else 1
        shared, independent = noise * scale * rng.normal(size=(2, batch_count, size)) / size**0.5
        arguments = []
        for vectors in (bias * mean + 0.3 * (shared + independent), mean + shared):
            accumulator = JackknifeAccumulator(size)
            for vector in vectors:
                accumulator.add_vector(vector)
            arguments += [accumulator, np.linalg.norm(vectors.mean(axis=0))]
        _, low, high = estimate_norm_ratio(*arguments)
        covered_count += low <= bias <= (np.inf if high is None else high)
    assert covered_count / RUN_COUNT >= MIN_COVERAGE


def test_gru_bias_removes_noise_and_intervals_cover():
    rng, recipe = np.random.default_rng(0), tv.Recipe("gru", steps=12, hidden=6, forget_bias=1)
    params = recipe.params()

    def sample_batch(size):
        return tv.Case("gru", params, rng.normal(size=(12, size, 4)), rng.random((12, size, 2)))

    def measure_metrics(*cases):
        results = tv.measure(*cases, chunk=4).figures
        part, window = results.parts[0], results.curves.window[1]
        return results.asked, results.unseen, results.cuts, part, window

    expected_errors = [metrics.error for metrics in measure_metrics(sample_batch(40_000))]
    runs = [measure_metrics(*map(sample_batch, [1] * 8)) for _ in range(RUN_COUNT)]
    for expected, samples in zip(expected_errors, zip(*runs, strict=True), strict=True):
        bounded = [metrics for metrics in samples if metrics.high is not None]
        miss_count = sum(not metrics.low <= expected <= metrics.high for metrics in bounded)
        assert 1 - miss_count / RUN_COUNT >= MIN_COVERAGE
    requested = [run[0] for run in runs]
    assert np.mean([metrics.high is not None for metrics in requested]) > 0.5
    estimated = [(metrics.error, metrics.bias) for metrics in requested if metrics.bias is not None]
    median_error, median_bias = np.median(estimated, axis=0)
    assert abs(median_bias - expected_errors[0]) < abs(median_error - expected_errors[0]) / 2
