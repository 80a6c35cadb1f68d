"""The generated data matches each task's specification."""

import re
from collections import Counter

import numpy as np
import pytest

from tbp_verify.audit.sequences import ORDER_SYMBOLS, REBER_SYMBOLS
from tbp_verify.audit.tasks import make_benchmark_tasks, make_recall_task
from tbp_verify.io.arrays import load_sunspots

TASKS = {task.name: task for task in make_benchmark_tasks(load_sunspots())}
TASKS["recall"] = make_recall_task("recall", 24)
# The grammar as a regular expression, independent of the generator's transition table.
EMBEDDED_REBER = re.compile(r"B([TP])B(TS*XS|(TS*XX|P)(T*VPX)*T*V(V|PS))E\1E")


def sample_batch(name, split="training", batch_size=2000):
    return TASKS[name].sample_batch(np.random.default_rng(0), batch_size, split)


def extract_marked_pairs(batch, half_length):
    """Return each sequence's two marked values and their steps, after checking the steps' range."""
    values, markers = batch.inputs.T
    steps = np.nonzero(markers == 1)[1].reshape(len(markers), 2)
    assert set(steps[:, 0]) == set(range(10))
    assert set(steps[:, 1]) == set(range(1, half_length))
    return np.take_along_axis(values, steps, axis=1), steps


def test_adding_matches_paper():
    batch, task = sample_batch("adding", batch_size=5000), TASKS["adding"]
    pairs, steps = extract_marked_pairs(batch, 50)
    np.testing.assert_allclose(batch.targets[-1, :, 0], 0.5 + pairs.sum(axis=1) / 4, atol=1e-15)
    is_first_marked, markers = steps[:, 0] == 0, batch.inputs[..., 1]
    assert not pairs[is_first_marked, 0].any()
    assert (markers[0, ~is_first_marked] == -1).all()
    assert ((markers[1:] == -1) == (batch.loss_mask[1:] == 1)).all()
    # The standard deviation of a sum of two uniform values, of which about one in 17 is zeroed.
    baseline_error = task.compute_error(task.baselines["constant answer"](batch), batch)
    assert baseline_error == pytest.approx((2 / 3 * 16 / 17) ** 0.5, rel=0.02)


def test_temporal_order_matches_paper():
    batch, symbol_steps = sample_batch("temporal order"), set()
    assert (batch.inputs.sum(axis=-1) == 1).all()
    sequences, labels = batch.inputs.argmax(axis=-1).T, batch.targets[-1].argmax(axis=-1)
    for codes, length, label in zip(sequences, batch.lengths, labels, strict=True):
        text = "".join(ORDER_SYMBOLS[code] for code in codes[:length])
        match = re.fullmatch("E[a-d]+([XY])[a-d]+([XY])[a-d]+B", text)
        assert match[1] + match[2] == ("XX", "XY", "YX", "YY")[label]
        symbol_steps |= {match.end(1), match.end(2)}
    assert symbol_steps == {*range(10, 21), *range(50, 61)}
    assert np.bincount(labels) == pytest.approx([500] * 4, rel=0.15)


def test_delayed_xor_label_is_xor_of_marked_bits():
    batch = sample_batch("delayed XOR", batch_size=5000)
    first, second = extract_marked_pairs(batch, 15)[0].T
    assert (batch.targets[-1].argmax(axis=-1) == (first != second)).all()
    assert np.mean(first != second) == pytest.approx(0.5, abs=0.04)


def test_recall_label_depends_only_on_first_step():
    batch = sample_batch("recall")
    (values, markers), labels = batch.inputs.transpose(2, 0, 1), batch.targets[-1, :, 1]
    assert markers.sum(axis=1).tolist() == [2000] + [0] * 24
    assert (values[0] == 2 * labels - 1).all()
    assert np.abs(np.corrcoef(labels, values[1:])[0, 1:]).max() < 0.1
    assert values[1:].std() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("name", "min_length", "max_length"),
    [
        ("adding", 100, 110),
        ("temporal order", 100, 110),
        ("delayed XOR", 30, 33),
        ("recall", 25, 25),
    ],
)
def test_loss_mask_selects_last_step(name, min_length, max_length):
    batch = sample_batch(name, batch_size=200)
    assert (batch.loss_mask.sum(axis=0) == 1).all()
    assert (batch.loss_mask.argmax(axis=0) + 1 == batch.lengths).all()
    assert set(batch.lengths) == set(range(min_length, max_length + 1))
    assert (batch.metric_mask == batch.loss_mask).all()


def test_reber_strings_match_grammar_and_score_repeated_symbol():
    batch, strings = sample_batch("embedded Reber"), []
    assert (batch.inputs[1:] == batch.targets[:-1]).all()
    for codes, loss_mask, metric_mask in zip(
        batch.targets.argmax(axis=-1).T, batch.loss_mask.T, batch.metric_mask.T, strict=True
    ):
        string = "B" + "".join(REBER_SYMBOLS[code] for code in codes[loss_mask > 0])
        assert EMBEDDED_REBER.fullmatch(string)
        assert np.flatnonzero(metric_mask).tolist() == [len(string) - 3]
        strings.append(string)
    # Each of the four shortest strings takes four binary choices, so its probability is 1/16.
    shortest_counts = Counter(string for string in strings if len(string) == 9)
    assert list(shortest_counts.values()) == pytest.approx([2000 / 16] * 4, rel=0.25)


def test_sunspot_splits_forecast_disjoint_years():
    task = make_benchmark_tasks(np.arange(1700.0, 2009)[:, None])[-1]  # each value is its year

    def sample_target_years(split):
        batch = task.sample_batch(np.random.default_rng(0), 4000, split)
        input_years, target_years = (
            (batch.inputs + 1) * 50,
            (batch.targets - 0.1) * task.error_scale,
        )
        np.testing.assert_allclose(target_years, input_years + 1)
        return np.rint(target_years[..., 0]).astype(int)

    assert set(sample_target_years("training").flat) == set(range(1701, 1921))
    assert sample_target_years("validation")[-1].tolist() == list(range(1921, 1956))
    assert sample_target_years("test")[-1].tolist() == list(range(1956, 2009))


def test_persistence_error_is_in_sunspot_units():
    task, batch = TASKS["sunspots"], sample_batch("sunspots", "test")
    error = task.compute_error(task.baselines["last year's value"](batch), batch)
    assert error == pytest.approx(np.sqrt(np.mean(np.diff(load_sunspots()[-54:, 0]) ** 2)))


def test_autoregression_is_fitted_to_training_years_only():
    years = np.arange(309.0)[:, None]
    series = 80 + sum(10 * np.sin(years * frequency) for frequency in (0.3, 0.7, 1.3, 2.1))
    series[221:225] += 50  # in the validation years, and before the test set's first input
    task = make_benchmark_tasks(series)[-1]
    batch = task.sample_batch(np.random.default_rng(0), 1, "test")
    assert task.compute_error(task.baselines["AR(9)"](batch), batch) < 1e-6


@pytest.mark.parametrize("name", TASKS)
def test_error_is_zero_for_targets_and_nan_for_overflow(name):
    batch = sample_batch(name, "test", 20)
    assert TASKS[name].compute_error(batch.targets, batch) == 0
    assert np.isnan(TASKS[name].compute_error(batch.targets + np.inf, batch))
