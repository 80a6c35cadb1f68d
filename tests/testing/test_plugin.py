"""`pytest --tbp-report`, on a small suite in a subprocess."""

import json
import os
import subprocess
import sys

import pytest

SUITE = """
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tbp_verify as tv

def scale_gradient(case, rng):
    gradient = tv.gradient(case)
    return gradient | {"h.h": (1 + case.steps / 100) * gradient["h.h"]}

def create_case(steps, hidden=2):
    return tv.Recipe("rnn", steps=steps, hidden=hidden).case()

@pytest.mark.parametrize("name", ["<b>bold</b>"])
def test_loose(name):
    for steps in range(2, 7):
        tv.assert_aligned(create_case(steps, hidden=steps % 2 + 1), scale_gradient, error=0.1)
    with pytest.raises(AssertionError):
        tv.assert_aligned(create_case(2).replace(mask=[0, 0]), scale_gradient, error=0.1)

@settings(deadline=None, database=None, derandomize=True)
@given(st.integers(2, 40))
def test_strict(steps):
    tv.assert_aligned(create_case(steps), scale_gradient, error=0.075)

def test_checked():
    def compute_loss(w, xs):
        return np.sum((xs @ w) ** 2) / 2, xs.T @ (xs @ w)

    tv.assert_gradient(compute_loss, np.ones(2), (np.arange(6.0).reshape(3, 2),))

def test_unrelated():
    assert False
"""


def run_pytest(directory, *options, suite=SUITE):
    (directory / "test_suite.py").write_text(suite)
    # Explicit plugins keep the result independent of the other installed packages.
    plugins = "-p", "tbp_verify.testing.plugin", "-p", "xdist.plugin"
    return subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *options],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


def read_results(directory):
    return json.loads((directory / "out" / "report.json").read_text())["results"]


@pytest.fixture(scope="module")
def serial_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    process = run_pytest(directory, "--tbp-report", "out")
    assert process.returncode == 1, process.stdout + process.stderr
    assert str(directory / "out" / "report.html") in process.stdout
    return directory


def test_results_summarize_each_test(serial_directory):
    checked, loose, strict = read_results(serial_directory)["claims"]
    assert (loose["passed"], loose["failed"], loose["inconclusive"]) == (5, 0, 1)
    assert (loose["sizes"]["steps"], loose["sizes"]["units"]) == ([2, 3, 4, 5, 6], [1, 2])
    assert next(iter(loose["blocks"])) == "h.h"
    assert list(loose["blocks"]["h.h"].values()) == pytest.approx([0.02, 0.03, 0.04, 0.05, 0.06])
    assert 0 < loose["error"]["most"] < 0.06
    assert 0.99 < loose["cosine"]["least"] < 1
    assert "tv.Recipe('rnn', steps=6, hidden=1).case()" in loose["worst"]["message"]
    assert "is zero" in loose["last_inconclusive"]["message"]

    assert strict["last_failure"]["sizes"]["steps"] == 8 < strict["worst"]["sizes"]["steps"]
    assert (checked["assertion"], checked["sizes"]["steps"]) == ("assert_gradient", [3])


def test_page_counts_failures_and_escapes_names(serial_directory):
    page = (serial_directory / "out" / "report.html").read_text(encoding="utf-8")
    results = read_results(serial_directory)
    assert sorted(results["outcomes"].values()) == ["failed", "passed", "passed"]
    assert (results["other_failures"], results["finished"]) == (1, True)
    assert all(count in page for count in ("3 tests", "1 test failed", "1 other test"))
    assert "<b>bold" not in page
    assert "&lt;b&gt;bold" in page


def test_xdist_results_match_serial_results(serial_directory, tmp_path):
    run_pytest(tmp_path, "--tbp-report", "out", "--numprocesses", "2")
    assert read_results(tmp_path) == read_results(serial_directory)


def test_plugin_is_inactive_without_option(tmp_path):
    suite = """
import sys

def test_imports():
    modules = {name for name in sys.modules if name.startswith("tbp_verify")}
    assert modules == {"tbp_verify", "tbp_verify.testing", "tbp_verify.testing.plugin"}
    assert "numpy" not in sys.modules
"""
    process = run_pytest(tmp_path, "-p", "no:cacheprovider", suite=suite)
    assert process.returncode == 0, process.stdout
    assert {path.name for path in tmp_path.iterdir()} <= {"test_suite.py", "__pycache__"}


def test_existing_user_file_is_usage_error(tmp_path):
    (tmp_path / "report.html").write_text("user content")
    process = run_pytest(tmp_path, "--tbp-report", ".")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "report.html" in process.stderr
    assert (tmp_path / "report.html").read_text() == "user content"


def test_incomplete_run_is_reported(tmp_path):
    suite = "def test_first():\n    assert False\n\ndef test_second():\n    pass\n"
    process = run_pytest(tmp_path, "--tbp-report", "out", "--exitfirst", suite=suite)
    assert "No test called" in process.stdout
    results = read_results(tmp_path)
    assert (results["claims"], results["finished"]) == ([], False)
    assert "stopped early" in (tmp_path / "out" / "report.md").read_text(encoding="utf-8")


def test_run_without_tests_preserves_previous_report(serial_directory):
    expected = read_results(serial_directory)
    assert (
        "No test ran" in run_pytest(serial_directory, "--tbp-report", "out", "-k", "nothing").stdout
    )
    assert read_results(serial_directory) == expected
