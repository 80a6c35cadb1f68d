"""Each claim's verdict for given measurements, and the numbers that its section reports."""

import math
import re
from statistics import fmean

import pytest

from tbp_verify.audit.closed_gates import ClosedGates, ShiftedGate
from tbp_verify.audit.cotangent_decay import (
    CotangentDecay,
    CotangentNorms,
    FullCotangentNorms,
    LstmDecay,
)
from tbp_verify.audit.degradation import Degradation
from tbp_verify.audit.long_lags import LongLags
from tbp_verify.audit.online_learning import Drift, OnlineLearning
from tbp_verify.audit.page import (
    closed_gates,
    cotangent_decay,
    degradation,
    long_lags,
    online_learning,
    resource_usage,
    upper_layer,
)
from tbp_verify.audit.page.claim import Claim
from tbp_verify.audit.page.notes_audit import format_headline
from tbp_verify.audit.resource_usage import Cost, NetworkCosts, ResourceUsage
from tbp_verify.audit.training_comparison import RelativeImprovement, RuleResult, TrainingComparison
from tbp_verify.audit.upper_layer import GainPoint, UpperLayer
from tbp_verify.audit.verdicts import Spread, Verdict, compute_p_value
from tbp_verify.comparison.divergence import Divergence
from tbp_verify.comparison.summaries import Summary
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Table

# The test errors of five runs, on a task whose baseline error is 0.5 and whose goal is 0.1.
ALL_LEARN, NONE_LEARN, ALL_DIVERGE = [0.0] * 5, [0.5] * 5, [None] * 5
MOST_LEARN = [0.0, 0.0, 0.0, 0.5, 0.5]
HALF = Spread.from_values([0.5])


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr(plots, "render_figure", lambda *_, **__: None)


def make_summary(error):
    """Summarize three cases with this gradient error, or with an overflow if it is None."""
    divergence = Divergence("overflow") if error is None else Divergence("ok", error, 1.0, 1.0, 1.0)
    return Summary.from_divergences([divergence] * 3)


def make_rule_result(test_errors, gradient_error):
    return RuleResult(
        rate=0.03,
        rates_tried=[0.01, 0.03, 0.1],
        errors=test_errors,
        error=Spread.from_values(test_errors),
        mean_error=fmean(0.5 if error is None else error for error in test_errors),
        diverged=test_errors.count(None),
        diverged_in_tuning=0,
        learned=sum(error is not None and error <= 0.1 for error in test_errors),
        updates_to_goal=HALF,
        curve=[],
        alignment=[make_summary(0.0), make_summary(gradient_error)],
        openness={"input": Spread.from_values([0.06])},
        widest={"input": HALF},
    )


def make_task(full=ALL_LEARN, tbp=ALL_LEARN, window=NONE_LEARN, gradient_error=0.3, rule="tbp"):
    test_errors = {"full": full, rule: tbp, "window:8": window}
    rules = {name: make_rule_result(errors, gradient_error) for name, errors in test_errors.items()}
    baselines = {"constant answer": HALF}
    return TrainingComparison("cross-entropy", 8, 5, -3, 0.2, [0, 1], baselines, rules)


def get_verdict_rows(claim):
    return next(block for block in claim.evidence if isinstance(block, Table)).rows


def get_findings(claim):
    return [row[1] for row in get_verdict_rows(claim)]


def split_summary(claim):
    """Return the summary's clause on where the claim holds, and that on where it fails."""
    matches = (re.search(rf"It {verb} (.*?)\.( |$)", claim.summary) for verb in ("holds", "fails"))
    return [match[1] if match else "" for match in matches]


def extract_numbers(text):
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text.replace(",0", "0"))]


@pytest.mark.parametrize(
    ("findings", "outcome"),
    [
        ([True, None], "holds"),
        ([True, False], "holds only when"),
        ([False, None], "fails"),
        ([None], "inconclusive"),
    ],
)
def test_verdict_outcome_follows_findings(findings, outcome):
    verdict = Verdict.from_findings(dict(zip("ab", findings, strict=False)))
    assert verdict.outcome == outcome
    assert [verdict.get_finding(name) for name in "ab"[: len(findings)]] == findings


@pytest.mark.parametrize(
    ("test_errors", "finding"),
    [
        ({"tbp": [0.04] * 5}, True),
        ({"tbp": [0.06] * 5}, False),
        ({"tbp": ALL_DIVERGE}, False),
        ({"tbp": MOST_LEARN}, None),  # two failures raise the mean, but are not significant
        ({"full": NONE_LEARN}, None),
        ({"window": MOST_LEARN}, None),
        ({"tbp": NONE_LEARN, "window": ALL_LEARN}, None),
    ],
)
def test_degradation_is_decided_only_on_discriminative_tasks(test_errors, finding):
    results = Degradation.from_tasks({"adding": make_task(**test_errors)})
    assert results.verdict.get_finding("adding") is finding


def test_improvement_is_relative_to_baseline():
    improvement = make_task([0.1] * 5, [0.2] * 5).compare_with_full("tbp")
    assert improvement == RelativeImprovement(pytest.approx(0.75), pytest.approx(1 / 32), False)
    assert make_task(tbp=ALL_DIVERGE).compare_with_full("tbp").kept == 0


def test_degradation_section_reports_each_task():
    tasks = {
        "adding": make_task(tbp=[0.3] * 5),
        "temporal order": make_task(tbp=[0.02] * 5),
        "sunspots": make_task(tbp=[0.08] * 5, window=MOST_LEARN),
    }
    claim = degradation.build_claim(Degradation.from_tasks(tasks))
    holds, fails = ([name for name in tasks if name in clause] for clause in split_summary(claim))
    assert (holds, fails) == (["temporal order"], ["adding"])
    percentages = re.findall(r"(\d+)% on (\w+)", claim.summary)
    assert percentages == [("40", "adding"), ("96", "temporal"), ("84", "sunspots")]
    assert [row[:6] for row in get_verdict_rows(claim)] == [
        ["adding", "fails", "5 of 5", "0 of 5", "0 of 5", "40%"],
        ["temporal order", "holds", "5 of 5", "0 of 5", "5 of 5", "96%"],
        ["sunspots", "not decided", "5 of 5", "3 of 5", "5 of 5", "84%"],
    ]


def test_long_lags_section_reports_each_initialization_and_lag():
    tasks = {
        "open start, lag 6": make_task(window=ALL_LEARN),
        "open start, lag 24": make_task(tbp=MOST_LEARN),
        "ordinary start, lag 6": make_task(tbp=NONE_LEARN),
        "ordinary start, lag 24": make_task(full=NONE_LEARN, tbp=ALL_DIVERGE),
    }
    claim = long_lags.build_claim(LongLags.from_tasks(tasks), (6, 24))
    holds, fails = split_summary(claim)
    assert (extract_numbers(holds), extract_numbers(fails)) == ([24], [6])
    assert ("wide" in holds, "wide" in fails) == (True, False)
    assert extract_numbers(claim.summary.partition("not decided")[2]) == [24, 0, 5, 0, 5, 5]
    assert get_findings(claim) == ["not decided", "holds", "fails", "not decided"]


def test_closed_gates_section_reports_random_and_trained_networks():
    sweeps = {
        gate: [
            ShiftedGate(**vars(make_summary(error)), shift=0, openness=HALF, widest=HALF, norm=HALF)
            for error in (closed_error, 0.5)
        ]
        for gate, closed_error in {"input": 0.09, "forget": 0.11, "output": None}.items()
    }
    tasks = {"adding": make_task(gradient_error=0.35), "sunspots": make_task(gradient_error=0.02)}
    claim = closed_gates.build_claim(ClosedGates.from_measurements(sweeps, tasks), 3)
    holds, fails = split_summary(claim)
    assert [name for name in sweeps | tasks if name in holds] == ["input", "sunspots"]
    assert [name for name in sweeps | tasks if name in fails] == ["forget", "adding"]
    assert (extract_numbers(holds), extract_numbers(fails)) == ([9, 2], [11, 35])
    assert [row[1:3] for row in get_verdict_rows(claim)] == [
        ["holds", "9%"],
        ["fails", "11%"],
        ["not decided", "undefined"],
        ["fails", "35%"],
        ["holds", "2%"],
    ]


def test_cotangent_decay_section_reports_each_forget_bias():
    full = FullCotangentNorms([Spread.from_values([40])], exploded=3)
    lstm = []
    for forget_bias, final_norm in {0: 0.09, 2: 0.11, 4: math.inf, 6: 0.8}.items():
        tbp = CotangentNorms([Spread.from_values([1]), Spread.from_values([final_norm])])
        lstm.append(LstmDecay(forget_bias, HALF, 0.5, tbp, full))
    claim = cotangent_decay.build_claim(CotangentDecay.from_networks(lstm, []), 3)
    assert list(map(extract_numbers, split_summary(claim))) == [[2, 6], [0]]
    assert extract_numbers(claim.summary)[-4:] == [0.8, 6, 0.09, 0]
    assert get_findings(claim) == ["fails", "holds", "not decided", "holds"]


@pytest.mark.parametrize(
    ("seconds", "peak_bytes", "row"),
    [
        ([19, 19], [5, 5], ["holds", "5%", "holds", "1.90 times"]),
        ([21, 21], [5, 5], ["holds", "5%", "fails", "2.10 times"]),
        ([10, 10], [101, 101], ["fails", "101%", "holds", "1.00 times"]),
        ([20, 40], [5, 11], ["fails", "11%", "fails", "3.00 times"]),
    ],
)
def test_resource_usage_section_reports_memory_and_time(seconds, peak_bytes, row):
    traces, bptt = Cost(seconds, peak_bytes), Cost([10, 10], [1, 100])
    size = NetworkCosts(16, 1, traces=traces, sweep=Cost([1, 1], [1, 1]), bptt=bptt)
    claim = resource_usage.build_claim(ResourceUsage.from_costs([4, 16], [size]))
    assert get_verdict_rows(claim)[0][1:] == row
    holds, _ = split_summary(claim)
    assert ["memory" in holds, "time" in holds] == [row[0] == "holds", row[2] == "holds"]


def test_upper_layer_claim_holds_above_shared_tolerance():
    errors = {1: 0.09, 2: 0.11, 4: None, 8: 0.7}
    sweep = [GainPoint(gain, make_summary(errors[gain]), make_summary(0.5)) for gain in errors]
    task = make_task(tbp=MOST_LEARN, rule="cut:z.z")
    claim = upper_layer.build_claim(UpperLayer.from_measurements(sweep, task), 3)
    assert list(map(extract_numbers, split_summary(claim))) == [[2, 8, 11, 70], [1, 9]]
    assert extract_numbers(claim.summary)[-4:] == [3, 5, 5, 5]
    assert get_findings(claim) == ["fails", "holds", "not decided", "holds"]


@pytest.mark.parametrize(
    ("errors", "safe_rate", "crossover_rate"),
    [
        ([0.01, 0.09, 0.31], 0.1, 1),
        ([0.01, 0.2, 0.09], 0.01, None),
        ([0.4, 0.5, None], None, 0.01),
    ],
)
def test_online_learning_safe_and_crossover_rates(errors, safe_rate, crossover_rate):
    drifts = [
        Drift(**vars(make_summary(error)), rate=rate)
        for rate, error in zip((0.01, 0.1, 1), errors, strict=True)
    ]
    result = OnlineLearning(50, make_summary(0.3), drifts)
    assert (result.max_safe_rate, result.crossover_rate) == (safe_rate, crossover_rate)
    expected_numbers = [10, safe_rate, 50, 30] if safe_rate else [10, 50, 30]
    assert extract_numbers(str(online_learning.build_summary([result]))) == expected_numbers


def test_headline_counts_outcomes():
    claim_findings = [{"a": True}] * 2 + [{"a": True, "b": False}] * 3 + [{"a": False}]
    claims = [
        Claim("", Verdict.from_findings(findings), "", "", "", []) for findings in claim_findings
    ]
    counts = re.findall(r"(\d) (hold only|hold|fail)", format_headline(claims))
    assert counts == [("2", "hold"), ("3", "hold only"), ("1", "fail")]
    assert re.search("3 claims holds only", format_headline(claims[2:5]))


def test_spread_counts_and_excludes_non_finite_values():
    spread = Spread.from_values([1, 2, 3, None, math.inf, math.nan])
    assert spread == Spread(1.5, 2, 2.5, undefined=3)


@pytest.mark.parametrize(
    ("higher", "lower", "p_value"),
    [
        ([4, 5, 6], [1, 2, 3], 1 / 8),
        ([2, 20, 200], [1, 10, 100], 1 / 8),  # the seeds differ far more than the rules
        ([1, 5, 6], [2, 3, 4], 2 / 8),
        ([1, 2, 3], [4, 5, 6], 1),
        ([0, 0, 0], [0, 0, 0], 1),
        ([0, 0, None], [0, 0, 0], 1 / 2),
    ],
)
def test_p_value_is_exact(higher, lower, p_value):
    assert compute_p_value(higher, lower) == pytest.approx(p_value)
