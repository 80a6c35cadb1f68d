"""The argument types that `tv.report` and `tv.replay` accept, and the naming of rules."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.io.series.reader import read_series
from tbp_verify.reporting.arguments import format_columns_option
from tbp_verify.reporting.rule_resolution import resolve_rules

SMALL_SETTINGS = {"steps": 5, "hidden": 2, "gain": 1.0, "forget_bias": 0.0}


@pytest.fixture
def csv_path(tmp_path):
    rows = (f"{index % 7}.5,{index % 5}.1,{index % 3}.2" for index in range(20))
    (path := tmp_path / "table.csv").write_text("\n".join(['a,b,"c, d"', *rows]))
    return path


@pytest.mark.parametrize(
    ("columns", "expected"),
    [(["c, d", "a"], ("c, d", "a")), (2, ("b",)), (range(1, 3), ("a", "b")), ("b,a", ("b", "a"))],
)
def test_columns_accepts_names_and_numbers(csv_path, columns, expected):
    assert read_series(csv_path, format_columns_option(columns)).columns == expected


def test_report_accepts_numpy_values_and_replay_accepts_any_report_path(csv_path, tmp_path):
    report = tv.report(
        "rnn",
        np.array(["tbp"]),
        out=tmp_path,
        data=csv_path,
        columns=np.array([3, 1]),
        settings={name: np.asarray(value)[()] for name, value in SMALL_SETTINGS.items()},
        **dict.fromkeys(["examples", "seed", "jobs"], np.int64(1)),
    )
    assert report.results.series.column_names == ["c, d", "a"]
    for argument in (report, report.path, tmp_path):
        assert tv.replay(argument, "series-1").passed
    with pytest.raises(tv.InputError, match="data must be"):
        tv.replay(report, "series-1", data=np.ones(3))
    with pytest.raises(tv.InputError, match="report must be"):
        tv.replay(report.results, 0)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        *(("columns", value) for value in ([], [1.5], True, [0])),
        *(("jobs", value) for value in (-1, "2")),
        ("out", None),
        ("settings", tv.Recipe()),
        ("scheduler", 8786),
    ],
)
def test_invalid_argument_raises_and_writes_nothing(csv_path, tmp_path, parameter, value):
    with pytest.raises(tv.InputError, match=parameter):
        tv.report(**{"out": tmp_path / "out", "data": csv_path, parameter: value})
    assert list(tmp_path.iterdir()) == [csv_path]


def apply_window(case, rng, k):
    return tv.gradient(case, f"window:{np.sum(k)}")


def make_closure(k):
    def apply_rule(case, rng):
        return apply_window(case, rng, k)

    apply_rule.__name__ = "tbp"  # collides with the built-in rule
    return apply_rule


@dataclass
class WindowRule:
    k: int

    def __call__(self, case, rng):
        return apply_window(case, rng, self.k)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([partial(apply_window, k=1)], ["apply_window"]),
        ([partial(apply_window, k=k) for k in (1, 4)], ["apply_window(k=1)", "apply_window(k=4)"]),
        ([make_closure(1), "tbp", make_closure(4), "TBP"], ["tbp(k=1)", "tbp", "tbp(k=4)"]),
        ([lambda case, rng, k=k: k for k in (1, 4)], ["<lambda>(k=1)", "<lambda>(k=4)"]),
        (
            [lambda case, rng: apply_window(case, rng, 1), lambda case, rng: 4],
            ["<lambda>(1)", "<lambda>(4)"],
        ),
        ([WindowRule(1), WindowRule(4)], ["WindowRule(k=1)", "WindowRule(k=4)"]),
        ([make_closure([1]), make_closure([4])], ["tbp() #1", "tbp() #2"]),
        ([apply_window, apply_window], ["apply_window"]),
    ],
)
def test_rule_names_are_unique(rules, expected):
    assert [rule.name for rule in resolve_rules(rules)] == expected


def test_replay_selects_among_rules_with_equal_function_names(tmp_path):
    rules = [partial(apply_window, k=k) for k in (1, [2], [3])]
    report = tv.report("rnn", rules, out=tmp_path, examples=1, settings=SMALL_SETTINGS)
    names = ["apply_window(k=1)", "apply_window #1", "apply_window #2"]
    assert list(report.results.by_rule) == names
    for rule, name in zip(rules, names, strict=True):
        for case_id in (0, "search"):
            replay = tv.replay(report, case_id, rule=rule)
            assert (replay.passed, replay.comparison.rule.name) == (True, name)
    assert not tv.replay(report, 0, rule=partial(apply_window, k=[4])).passed
