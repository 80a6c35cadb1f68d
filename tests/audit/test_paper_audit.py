"""The 1997 paper's training protocol, and the verdicts on its sequence counts."""

import re
from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.audit import paper_protocol
from tbp_verify.audit.instrumentation import compute_outputs
from tbp_verify.audit.page.paper_audit import build_paper_page, describe_outlier
from tbp_verify.audit.paper_audit import (
    PaperAudit,
    PaperPlan,
    Replication,
    RuleRuns,
    SequenceCounts,
    Slowdown,
)
from tbp_verify.audit.paper_protocol import ProtocolRun, StoppingCriterion, initialize_params
from tbp_verify.audit.sequences import sample_adding
from tbp_verify.audit.sgd import run_sgd
from tbp_verify.rendering import plots

ADDING, TEMPORAL_ORDER = paper_protocol.EXPERIMENTS
MAX_SEQUENCES = 400_000
ALL_CENSORED = [None] * 5


@pytest.mark.parametrize(
    ("experiment", "weight_count", "input_biases"),
    [(ADDING, 93, [-3, -6]), (TEMPORAL_ORDER, 156, [-2, -4])],
)
def test_initial_params_match_paper(experiment, weight_count, input_biases):
    params = initialize_params(experiment, np.random.default_rng(0))
    assert sum(block.size for block in params.values()) == weight_count
    assert params.pop("input.bias").tolist() == input_biases
    assert 0.09 < max(np.abs(block).max() for block in params.values()) < 0.1


@pytest.mark.parametrize(
    ("error_run_lengths", "expected_counts"),
    [
        ([(0.005, 4000)], (2000, 2000, 2000)),
        # The mean is low from the start, but the last incorrect sequence is number 2,500.
        ([(0, 1500), (0.04, 1), (0, 998), (0.5, 1), (0, 3500)], (2000, 4500, 4500)),
        # The mean of the last 2,000 falls below 0.01 once 1,334 of them are 0.
        ([(0.03, 3000), (0, 3000)], (4334, 2000, 4334)),
        ([(0.05, 4000)], (None, None, None)),
    ],
)
def test_stopping_criterion_records_first_sequence_count(error_run_lengths, expected_counts):
    criterion = StoppingCriterion(ADDING)
    for errors in np.repeat(*zip(*error_run_lengths, strict=True)).reshape(-1, 2000):
        criterion.record_errors(errors)
    conditions = ("low_error", "all_right", "stopped")
    assert tuple(map(criterion.first_met.get, conditions)) == expected_counts


@pytest.mark.parametrize("rule", ["tbp", "full", "window:8"])
def test_protocol_matches_reference_sgd_with_mid_batch_stop(rule, monkeypatch):
    monkeypatch.setattr(paper_protocol, "STOPPING_WINDOW", 3)
    monkeypatch.setattr(paper_protocol, "TEST_SET_SIZE", 4)
    seed = 23  # the first of its first four sequences has the largest error
    experiment = replace(ADDING, sample_batch=partial(sample_adding, 20))
    weights_rng, training_rng, test_rng = np.random.default_rng(seed).spawn(3)
    params = initialize_params(experiment, weights_rng)

    def iter_sequences(rng, batch_size):
        """Yield each sequence's error and case at the current `params`."""
        batch = experiment.sample_batch(rng, batch_size)
        for index, length in enumerate(batch.lengths):
            inputs, targets = batch.inputs[:length, index], batch.targets[:length, index]
            case = tv.Case("lstm-1997", params, inputs, targets, mask="last")
            yield abs(compute_outputs(case)[-1, 0, 0] - targets[-1, 0]), case

    training_errors = []
    for _ in range(2):
        for error, case in iter_sequences(training_rng, 3):
            if len(training_errors) < 4:
                training_errors.append(error)
                gradient = tv.reference_gradient(case, rule)
                params = {name: params[name] - 0.5 * gradient[name] for name in params}
    assert training_errors[0] > max(training_errors[1:])
    test_errors = [error for error, _ in iter_sequences(test_rng, 4)]

    # Only the first sequence is incorrect, so training stops after the fourth.
    tolerance = (training_errors[0] + max(training_errors[1:])) / 2
    experiment = replace(experiment, tolerance=tolerance, mean_error_threshold=1)
    run = paper_protocol.run_protocol(experiment, rule, seed, max_sequences=30)
    assert (run.low_error_after, run.stopped_after) == (3, 4)
    assert run.curve[0] == pytest.approx(np.mean(training_errors[:3]), rel=1e-12)
    assert run.test_error == pytest.approx(np.mean(test_errors), rel=1e-12)
    assert run.wrong == sum(error >= tolerance for error in test_errors)


@pytest.mark.parametrize("length", [0, 6])
def test_sgd_rejects_length_outside_inputs(length):
    params = initialize_params(ADDING, np.random.default_rng(0))
    inputs, targets = np.zeros((5, 1, 2)), np.zeros((1, 1))
    with pytest.raises(ValueError, match=f"lengths ranges from {length}"):
        run_sgd("lstm-1997", params, "tbp", 0.5, inputs, np.array([length]), targets)


def make_rule_runs(stop_counts, wrong=0):
    """Return runs that reach a low error after half of their `stop_counts`."""
    runs = [
        ProtocolRun(0, count and count // 2, count, count, wrong, wrong // 3, 0.0, [])
        for count in stop_counts
    ]
    return RuleRuns.from_runs(runs, MAX_SEQUENCES)


def make_replication(experiment, tbp_counts, full_counts=ALL_CENSORED):
    rules = {
        "tbp": make_rule_runs(tbp_counts),
        "full": make_rule_runs(full_counts),
        "window:8": make_rule_runs([None] * len(tbp_counts), wrong=2100),
    }
    return Replication.from_rules(experiment.published, MAX_SEQUENCES, rules)


@pytest.mark.parametrize(
    ("stop_counts", "expected"),
    [
        ([38_000] * 5, True),
        ([147_000] * 5, True),
        ([36_000] * 5, False),
        ([149_000] * 5, False),
        ([74_000] * 3 + [None] * 2, False),
        ([74_000] * 4 + [None], None),  # the mean has only a lower bound, of 139,200
    ],
)
def test_reproduction_requires_mean_within_factor_of_two(stop_counts, expected):
    assert make_replication(ADDING, stop_counts).reproduced is expected


@pytest.mark.parametrize(
    ("tbp_counts", "full_counts", "expected"),  # (ratio, seeds_slower, p, slower)
    [
        ([*range(2, 15, 2)], [*range(1, 14, 2)], (8 / 7, 7, 2 / 128, True)),
        ([*range(2, 13, 2)], [*range(1, 12, 2)], (7 / 6, 6, 2 / 64, None)),
        ([*range(1, 8)], [*range(8, 14), None], (4 / 11, 0, 2 / 128, False)),
        ([2, 3, 6, 7, 10, 11], [1, 4, 5, 8, 9, 12], (1, 3, 1, None)),
        ([None] * 7, [*range(1, 8)], (None, 7, 2 / 128, True)),
        (ALL_CENSORED, ALL_CENSORED, (None, 0, 1, None)),
    ],
)
def test_slowdown_ratio_and_significance(tbp_counts, full_counts, expected):
    tbp = SequenceCounts.from_counts(tbp_counts, MAX_SEQUENCES)
    full = SequenceCounts.from_counts(full_counts, MAX_SEQUENCES)
    assert astuple(Slowdown.from_counts(tbp, full)) == pytest.approx(expected)


def test_low_error_counts_decide_slowdown_when_no_run_stops():
    rules = {
        rule: RuleRuns.from_runs(
            [ProtocolRun(0, count, None, None, 8, 6, 0, [])] * 7, MAX_SEQUENCES
        )
        for rule, count in {"tbp": 9, "full": 7}.items()
    }
    task = Replication.from_rules(ADDING.published, MAX_SEQUENCES, rules)
    assert (task.price_of_stopping.slower, task.slower) == (None, True)
    assert task.rules["tbp"].saturated_fraction == 0.75


def test_page_reports_counts_and_verdicts(monkeypatch):
    monkeypatch.setattr(plots, "render_figure", lambda *_, **__: None)
    tasks = {
        "adding": make_replication(ADDING, [300_000] * 6 + [None] * 4, [100_000] * 10),
        "temporal order": make_replication(TEMPORAL_ORDER, [30_000] * 10, [50_000] * 10),
    }
    document = build_paper_page(PaperAudit(PaperPlan(), tasks))
    verdict_pattern = r"(slowed|sped|not reproduced|is reproduced).*? (adding|temporal)"
    assert re.findall(verdict_pattern, document.headline) == [
        ("slowed", "adding"),
        ("sped", "temporal"),
        ("not reproduced", "adding"),
        ("is reproduced", "temporal"),
    ]
    assert re.findall(r"\d\.\d+", document.headline) == ["3.00", "0.60"]
    replication, slowdown, *_ = (
        re.findall(r"(?:more than )?\d+,000|(?<=ratio of )\d\.\d+", str(paragraph))
        for paragraph in document.lead
    )
    assert replication == ["400,000", "more than 340,000", "74,000"]
    assert slowdown == ["300,000", "100,000", "3.00", "150,000", "50,000", "3.00"]
    assert document.sections[0].blocks[1].rows[1:] == [
        ["tbp", "6 of 10", "more than 340,000", "300,000", "150,000", "300,000", "0.0"],
        ["full", "10 of 10", "100,000", "100,000", "50,000", "100,000", "0.0"],
        ["window:8", "0 of 10", *["more than 400,000"] * 4, "2,100.0"],
    ]


@pytest.mark.parametrize(
    ("counts", "expected_numbers"),
    [([100, 900, 200], ["900", "150"]), ([100, 300, 200], []), ([9, 90, None], [])],
)
def test_outlier_is_reported_with_mean_of_other_runs(counts, expected_numbers):
    description = describe_outlier(SequenceCounts.from_counts(counts, 1000))
    assert re.findall(r"\d+", description) == expected_numbers
