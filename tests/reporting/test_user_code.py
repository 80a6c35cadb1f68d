"""Reports on models and rules that the user defines."""

import numpy as np
import pytest
from commands import assert_input_error_exit, read_results, run_command

import tbp_verify as tv
from reports import (
    find_line,
    parse_percentages,
    parse_table,
    read_figure_csv,
    read_replay_commands,
    read_report_text,
)

USER_MODULE = """
from pathlib import Path

import numpy as np

import tbp_verify as tv

Path("import-marker").touch()


def update_state(keep, new, h):
    return (keep * h + (1 - keep) * new,)


keep = tv.Gate("keep", "sigmoid", ["x", "bias"], forgets=True)
gates = [keep, tv.Gate("new", "tanh", ["x", "h"])]
readout = tv.Gate("readout", "identity", ["h"])
model = tv.Model("lstm", [tv.Stage(gates, ["h"], update_state, ["h"])], readout, fixed=["new.x"])


def add_noise(case, rng):
    full = tv.gradient(case)
    return {name: block * (1 + 0.3 * np.random.normal()) for name, block in full.items()}
"""
SMALL_SETTINGS = {"steps": 5, "hidden": 2, "gain": 1.0, "forget_bias": 0.0}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with the user's module, and a report on it in `out`."""
    path = tmp_path_factory.mktemp("project")
    (path / "user_module.py").write_text(USER_MODULE)
    rules = ("--rule", "user_module.py:add_noise", "--rule", "detach:0.5", "--rule", "shifted:2")
    options = ("--set", "steps=6", "--set", "hidden=3", "--examples", 8, "--jobs", 2)
    model = ("--model", "user_module.py:model")
    process = run_command("report", *model, *rules, *options, "--out", "out", cwd=path)
    assert process.returncode == 0, process.stderr
    (path / "import-marker").unlink()
    return path


def test_replay_imports_no_code_unless_passed(run_cli, project, monkeypatch):
    monkeypatch.chdir(project)
    replay = ("replay", "out/report.json", 0)
    assert_input_error_exit(run_cli(*replay), "--rule FILE.py:NAME")
    assert_input_error_exit(run_cli(*replay, "--rule", "shifted:2"), "--model FILE.py")
    assert not (project / "import-marker").exists()
    assert_input_error_exit(run_cli(*replay, "--rule", "shifted:2", "--model", "gru"), "not 'gru'")
    assert_input_error_exit(run_cli(*replay, "--rule", "tbp"), "no rule 'tbp'")


def test_replay_commands_reproduce_worker_results(run_cli, project, monkeypatch):
    monkeypatch.chdir(project)
    commands = read_replay_commands(project / "out")
    rules = {command[-1] for command in commands}
    assert rules == {"user_module.py:add_noise", "detach:0.5", "shifted:2"}
    for command in commands:
        process = run_cli(*command)
        assert process.returncode == 0, process.stdout + process.stderr


def test_rules_share_cases_and_exclude_fixed_blocks(project):
    stored, text = read_results(project / "out"), read_report_text(project / "out")
    for other in stored["others"]:
        assert other["generated"]["fingerprints"] == stored["generated"]["fingerprints"]
    assert set(stored["generated"]["recipes"]["steps"]) == {6}
    blocks = stored["random"]["regimes"]["ordinary"]["by_block"]
    assert list(blocks) == ["keep.x", "keep.bias", "new.h"]
    summary_table = parse_table(text, "rule", "error, ordinary")
    baseline_table = parse_table(text, "rule", "ms")
    assert list(summary_table) == ["add_noise", "detach:0.5", "shifted:2"]
    for rule, row in summary_table.items():
        assert row["error, ordinary"] == baseline_table[rule]["error, ordinary"]


def test_bias_is_separated_from_noise(project):
    stored, text = read_results(project / "out"), read_report_text(project / "out")
    unbiased, biased = stored["bias"]["ordinary"], stored["others"][0]["bias"]["ordinary"]
    assert (unbiased["detected"], biased["detected"]) == (0, biased["cases"])
    assert unbiased["noise"][1] == pytest.approx(0.3, rel=0.15)
    assert stored["others"][1]["bias"] == {}
    bound = parse_percentages(find_line(text, "cannot rule out"))[0]
    assert bound == pytest.approx(unbiased["bound"][1], rel=0.05)


def test_custom_rule_is_reported_as_unchecked_and_not_decomposed(project):
    stored, text = read_results(project / "out"), read_report_text(project / "out")
    assert list(stored["routes"]) == ["reference, full"]
    assert "reference" in stored["others"][0]["routes"]
    assert "(add_noise) was not cross-checked" in text
    worst_rows = read_figure_csv(project / "out", "worst")
    statuses = {row["cross-check"] for row in worst_rows if row["rule"] == "add_noise"}
    assert statuses == {"full gradient only"}
    assert "Where the missing gradient went" not in text


def test_readout_only_error_is_not_lossless(tmp_path):
    def negate_readout(case, rng):
        gradient = tv.gradient(case)
        return {name: -block if "readout" in name else block for name, block in gradient.items()}

    report = tv.report("rnn", negate_readout, out=tmp_path, examples=4, settings=SMALL_SETTINGS)
    assert parse_percentages(find_line(report.summary, "negate_readout gradient")) == [0, 2]
    assert report.results.generated.lossless == 0


def test_case_factory_is_searched_shrunk_and_replayed(tmp_path):
    def make_case(recipe):
        sizes = {"steps": min(recipe.steps, 12), "hidden": min(recipe.hidden, 4)}
        return tv.Recipe("rnn", **sizes, seed=recipe.seed).case()

    def compute_gradient(case, rng):
        gradient = tv.gradient(case, "tbp")
        return gradient | {"h.x": gradient["h.x"] * (np.nan if case.steps == 1 else 1)}

    compute_gradient.__name__ = "tbp"  # collides with the built-in rule
    report = tv.report(make_case, compute_gradient, examples=30, out=tmp_path)
    generated = report.results.generated
    assert (report.results.rule, report.results.series) == ("tbp()", None)
    assert list(report.results.random.axes) == ["steps", "hidden"]
    assert generated.summary.overflow == generated.recipes["steps"].count(1) > 0
    worst = {case.id: case for case in report.results.worst}
    assert worst["shrunk"].recipe.steps <= worst["search"].recipe.steps
    assert 1 - worst["shrunk"].cosine >= (1 - worst["search"].cosine) / 2
    json_path = tmp_path / "report.json"
    assert tv.replay(json_path, "shrunk", model=make_case, rule=compute_gradient).passed

    def make_case(recipe):
        return tv.Recipe("rnn", seed=recipe.seed + 1).case()

    with pytest.raises(tv.InputError, match="different case"):
        tv.replay(json_path, "shrunk", model=make_case, rule=compute_gradient)


def test_unseeded_import_time_draw_raises_with_workers(tmp_path):
    (tmp_path / "unseeded_rule.py").write_text(
        "import random\n"
        "scale = random.random()\n"
        "def scale_params(case, rng):\n"
        "    return {name: scale * block for name, block in case.params.items()}\n"
    )
    with pytest.raises(tv.InputError, match=r"'scale_params'.*worker process"):
        tv.report("rnn", f"{tmp_path}/unseeded_rule.py:scale_params", out=tmp_path / "out", jobs=2)


def draw_unseeded_gradient(case, rng):
    unseeded_rng = np.random.default_rng()
    return {name: unseeded_rng.normal(size=block.shape) for name, block in case.params.items()}


def make_unseeded_case(recipe):
    return tv.Recipe(seed=np.random.default_rng().integers(10**9)).case()


def require_squared_loss(case, rng):
    assert case.loss == "squared"
    return tv.gradient(case)


@pytest.mark.parametrize(
    ("model", "rule", "pattern"),
    [
        ("rnn", draw_unseeded_gradient, "rng argument"),
        ("rnn", lambda case: None, r"called with \(case, rng\)"),
        ("rnn", lambda case, rng: {}, "dict"),
        ("rnn", require_squared_loss, r"loss='cross-entropy'.*AssertionError.*--set"),
        ("rnn", [], r"rule=\[\]"),
        (lambda recipe: 3, "full", "expected a case"),
        (lambda recipe: 1 / 0, "full", "ZeroDivisionError"),
        (make_unseeded_case, "full", "recipe.seed"),
        (tv.stack("lstm", readout=False), "tbp", "no readout"),
        ({}, "tbp", "model must be"),
    ],
)
def test_invalid_user_code_raises_and_writes_nothing(tmp_path, model, rule, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        tv.report(model, rule, out=tmp_path / "out", examples=20, settings=SMALL_SETTINGS)
    assert not list(tmp_path.iterdir())


def test_undecided_bias_has_no_bound(tmp_path):
    def draw_heavy_tailed(case, rng):
        factor = 1 + rng.standard_cauchy() ** 3
        return {name: factor * block for name, block in tv.gradient(case).items()}

    tv.report("rnn", draw_heavy_tailed, out=tmp_path, examples=4, settings=SMALL_SETTINGS)
    bias = read_results(tmp_path)["bias"]["ordinary"]
    assert (bias["detected"], bias["undecided"]) == (0, bias["cases"])
    assert bias["bound"] == [None] * 3
    assert "cannot decide" in read_report_text(tmp_path)
