"""The numbers and names on the page, compared with values computed independently."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tbp_verify as tv
from reports import find_line, parse_percentages, parse_table, read_figure_csv, read_report_text
from tbp_verify.core.rules import RULE_SYNTAXES, parse_rule
from tbp_verify.reporting.analysis.cross_checks import summarize_cross_checks
from tbp_verify.reporting.page.context import PageContext
from tbp_verify.reporting.page.rule_diagram import plot_rule_diagram
from tbp_verify.reporting.page.summary import build_summary
from tbp_verify.reporting.results.cross_checks import CrossCheck
from tbp_verify.reporting.results.run_info import Options, RunInfo

REGIMES = {"ordinary": {}, "long memory": {"forget_bias": 3.0}}
REGIME_DRAWS, SWEEP_DRAWS = 20, 4  # for the 110 examples of `default_report`


def approx_percentage(value):
    """Match a value that the page rounds to a whole percent, or to two digits below 10%."""
    return pytest.approx(value, rel=0.05) if abs(value) < 0.1 else pytest.approx(value, abs=0.0051)


def make_cases(regime="ordinary", count=REGIME_DRAWS, **fields):
    return [tv.Recipe(seed=seed, **REGIMES[regime] | fields).case() for seed in range(count)]


def compute_median_error(rule, regime="ordinary", **options):
    return np.median([tv.compare(case, rule).error for case in make_cases(regime, **options)])


def format_summary(results):
    run = RunInfo(Options("tbp-lstm", "tbp", 3, 0, 1, None), seconds=1.0, costs=None)
    return "\n".join(map(str, build_summary(PageContext(results, run))))


@pytest.fixture(scope="module")
def page_text(default_report):
    return read_report_text(default_report.path.parent)


def test_headline_tables_and_map_show_same_error(page_text, default_report):
    expected = [approx_percentage(compute_median_error("tbp", regime)) for regime in REGIMES]
    assert parse_percentages(find_line(page_text, "gradient is off")) == expected
    regime_rows = parse_table(page_text, "setting", "error").values()
    assert [parse_percentages(row["error"])[0] for row in regime_rows] == expected
    rule_row = parse_table(page_text, "rule", "error, ordinary")["tbp"]
    assert [parse_percentages(rule_row[f"error, {regime}"])[0] for regime in REGIMES] == expected
    results = default_report.results.random
    map_point = results.map[results.axes["forget_bias"].index(0)][results.axes["gain"].index(1)]
    assert map_point == results.regimes["ordinary"].all


def test_baseline_table_shows_median_errors(page_text):
    for rule, row in parse_table(page_text, "rule", "error, ordinary").items():
        expected = approx_percentage(compute_median_error(rule))
        assert parse_percentages(row["error, ordinary"]) == [expected]


def test_summary_shows_uphill_counts(page_text):
    expected = [sum(tv.compare(case).cosine < 0 for case in make_cases(name)) for name in REGIMES]
    counts = re.findall(rf"(\d+) of {REGIME_DRAWS}", find_line(page_text, "How much."))
    assert list(map(int, counts)) == expected


def test_summary_names_link_with_largest_share_and_error_after_restoring(page_text):
    attributions = [tv.attribute(case).by_edge for case in make_cases(count=SWEEP_DRAWS)]
    shares = {link: np.mean([row[link] for row in attributions]) for link in attributions[0]}
    top_link = max(shares, key=shares.get)
    gate = f"{top_link.removesuffix('.h')} gate"
    finding = find_line(page_text, "Where.")
    assert parse_percentages(finding) == [approx_percentage(shares[top_link])]
    assert gate in finding
    assert f"{SWEEP_DRAWS} cases" in finding

    advice = find_line(page_text, "Let the gradient through")
    assert gate in advice
    rule = re.search(r"cut:\S+", advice)[0]
    assert set(rule.removeprefix("cut:").split("+")) == shares.keys() - {top_link}
    expected = [approx_percentage(compute_median_error(rule, regime)) for regime in REGIMES]
    assert parse_percentages(advice) == expected


@pytest.mark.parametrize(("anchor", "max_error"), [("as accurate", None), ("use a window", 0.05)])
def test_recommended_window_is_minimal(page_text, anchor, max_error):
    max_error = max_error or compute_median_error("tbp")
    length = int(re.search(r"of (\d+)", find_line(page_text, anchor))[1])
    assert compute_median_error(f"window:{length}") <= max_error
    assert compute_median_error(f"window:{length - 1}") > max_error


def test_block_section_names_gates_with_extreme_errors(page_text):
    comparisons = [tv.compare(case) for case in make_cases()]
    errors = {}
    for gate in ("input", "forget", "cell", "output"):
        blocks = [f"{gate}.{source}" for source in ("h", "x", "bias")]
        errors[gate] = np.median([comparison.over(*blocks).error for comparison in comparisons])
    finding = find_line(page_text, "error is largest")
    gates = re.findall(r"(\w+) gate", finding)
    assert gates == [max(errors, key=errors.get), min(errors, key=errors.get)]
    assert parse_percentages(finding)[:2] == [approx_percentage(errors[gate]) for gate in gates]


def test_sweep_section_shows_endpoints_and_minimum_cosine(page_text, default_report):
    errors = [compute_median_error("tbp", count=SWEEP_DRAWS, gain=gain) for gain in (0.1, 4.0)]
    trend = find_line(page_text, "Recurrent gain:")
    assert parse_percentages(trend) == list(map(approx_percentage, errors))
    gain, bias = map(float, re.search(r"gain (\S+) and forget bias (\S+)\. ", page_text).groups())
    cases = make_cases(count=SWEEP_DRAWS, gain=gain, forget_bias=bias)
    expected = min(
        point.cosine.median for row in default_report.results.random.map for point in row
    )
    assert np.median([tv.compare(case).cosine for case in cases]) == pytest.approx(expected)


def test_map_csv_holds_plotted_values(default_report):
    results = default_report.results.random
    rows = read_figure_csv(default_report.path.parent, "map")
    actual = {
        (float(row["x"]), float(row["y"])): float(row["value"])
        for row in rows
        if row["panel"] == "Median error"
    }
    expected = {
        (gain, bias): point.error.median
        for bias, points in zip(results.axes["forget_bias"], results.map, strict=True)
        for gain, point in zip(results.axes["gain"], points, strict=True)
    }
    assert actual == pytest.approx(expected)


def test_lag_section_shows_crossover_lag(page_text):
    kept, dropped = [], []
    for case in make_cases(count=SWEEP_DRAWS):
        split, comparison = tv.split_by_lag(case), tv.compare(case)
        norm = np.sqrt(sum(np.sum(comparison.full[block] ** 2) for block in comparison.counted))
        kept.append(split.kept / norm)
        dropped.append(split.dropped / norm)
    expected = np.argmax(np.median(dropped, axis=0) > np.median(kept, axis=0))
    assert int(re.search(r"lag of (\d+)", page_text)[1]) == expected


def test_generated_cases_are_counted_ranked_and_listed(page_text, default_report):
    generated = default_report.results.generated
    comparisons = [tv.compare(generated.get_recipe(index).case()) for index in range(110)]
    valid = {index: result for index, result in enumerate(comparisons) if result.status == "ok"}
    uphill, lossless = re.search(r"uphill in (\w+) and loses nothing in (\d+)", page_text).groups()
    assert int(uphill.replace("none", "0")) == sum(result.cosine < 0 for result in valid.values())
    assert int(lossless) == sum(result.error < 1e-12 for result in valid.values()) > 0

    worst = parse_table(page_text, "ID", "how it was found")
    cosines = {case_id: float(row["cosine"]) for case_id, row in worst.items()}
    assert list(cosines.values()) == sorted(cosines.values())
    min_cosine = min(cosine for case_id, cosine in cosines.items() if "series" not in case_id)
    assert float(re.search(r"lowest cosine .* is (\S+)\.", page_text)[1]) == min_cosine
    by_cosine = sorted(valid, key=lambda index: valid[index].cosine)
    for index, rank in zip(by_cosine, (": worst", "second worst", "third worst"), strict=False):
        assert f"{rank} by cosine" in worst[str(index)]["how it was found"]

    rows = read_figure_csv(default_report.path.parent, "cases")
    by_error = sorted(valid, key=lambda index: -valid[index].error)
    assert [int(row["ID"]) for row in rows[: len(valid)]] == by_error
    for row in rows:
        assert int(row["seed"]) == generated.get_recipe(int(row["ID"])).seed
        assert row["command"].endswith(f"report.json {row['ID']}")


def test_minimal_case_lists_every_nonzero_block(tmp_path):
    results = tv.report("rnn", "window:1", examples=70, seed=44, out=tmp_path).results
    (arguments,) = (case.numbers for case in results.worst if case.numbers)
    case = tv.Case(**vars(arguments))
    rows = parse_table(read_report_text(tmp_path), "block", "weights")
    expected = {f"{rule} gradient": tv.gradient(case, rule) for rule in ("full", "window:1")}
    assert any(expected["full gradient"][block].any() for block in ("readout.h", "readout.bias"))
    for column, blocks in (expected | {"weights": case.params}).items():
        for name, block in blocks.items():
            actual = np.array(rows[name][column].split(","), float) if name in rows else 0
            np.testing.assert_allclose(block.ravel(), actual, rtol=1e-3)


def test_summary_shows_maximum_cross_check_difference(default_report):
    checks = {
        str(index): {"traces": CrossCheck("agree", "cell.h", difference, 1e-7)}
        for index, difference in enumerate([8.8e-11, 3.1e-9, 2e-10])
    }
    results = replace(default_report.results, routes=summarize_cross_checks(checks))
    finding = find_line(format_summary(results), "Check of the arithmetic")
    assert re.findall(r"\S+e-\d+", finding) == ["3.1e-09"]
    assert "3 cases" in finding


def test_summary_names_all_links_tied_for_largest_share(default_report):
    causes = default_report.results.causes
    shares = {"cell.h": [0.401], "input.h": [0.4], "forget.h": [0.2]}
    regimes = {name: replace(regime, blame=shares) for name, regime in causes.regimes.items()}
    results = replace(default_report.results, causes=replace(causes, regimes=regimes))
    finding = find_line(format_summary(results), "Where.")
    assert re.findall(r"(\w+) gate", finding) == ["cell", "input"]


def test_exact_rule_has_no_advice_or_attribution(tmp_path):
    report = tv.report("RNN", "Full", examples=1, out=tmp_path, settings={"steps": 4, "hidden": 2})
    text = read_report_text(tmp_path)
    assert parse_percentages(find_line(text, "full gradient is off")) == [0, 0]
    assert "What you can do" not in text
    assert "share," not in text
    assert {case.id for case in report.results.worst}.isdisjoint({"uphill", "shrunk"})


def test_summary_shows_layerwise_error_when_tbp_is_exact(tmp_path):
    def make_layer(index, source):
        keep = tv.Gate(f"keep{index}", "sigmoid", [source])
        new = tv.Gate(f"new{index}", "identity", [source])
        states = [f"h{index}"]
        return tv.Stage([keep, new], states, lambda keep, new, h: (keep * h + new,), states)

    layers = [make_layer(0, "x"), make_layer(1, "h0")]
    model = tv.Model("two", layers, tv.Gate("out", "identity", ["h1"]))
    summary = tv.report(model, examples=1, out=tmp_path, settings={"steps": 9, "hidden": 2}).summary
    cases = (tv.Recipe(model, steps=9, hidden=2, seed=seed).case() for seed in range(15))
    error = np.median([tv.compare(case, "layerwise").error for case in cases])
    assert parse_percentages(find_line(summary, "gradient is off")) == [0]
    assert parse_percentages(find_line(summary, "layerwise")) == [pytest.approx(error, abs=0.0051)]


def test_rule_definitions_are_distinct():
    arguments = {"K1,K2": "2,4", "A+B": "c", "P": "0.5", "K": "3", "N": "2", "": ""}
    syntaxes = (syntax.partition(":") for syntax in RULE_SYNTAXES)
    names = [family + colon + arguments[placeholder] for family, colon, placeholder in syntaxes]
    rules = map(parse_rule, [*names, lambda case, rng: None])
    assert len({rule.describe(tv.MODELS["lstm"].links) for rule in rules}) == len(names) + 1


@pytest.mark.parametrize("name", ["window:3", "chunk:3", "tbptt:2,5", "window:12", "tbp", "cut:c"])
def test_rule_diagram_matches_reach_of_last_loss(name):
    rule = parse_rule(name)
    rows = plot_rule_diagram(rule, tv.MODELS["lstm"].links).csv_rows
    statuses = [row["gradient"] for row in reversed(rows) if row["link"].startswith("c,")]
    reach = next((lag for lag, status in enumerate(statuses) if status != "passes"), len(statuses))
    case = tv.Recipe("lstm", steps=len(statuses) + 1, mask="last", gain=0.0).case()
    assert np.count_nonzero(tv.split_by_lag(case, rule).kept) == reach + 1
