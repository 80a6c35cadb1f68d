"""Loading stored reports and replaying their cases."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import assert_input_error_exit

from tbp_verify.reporting.results.serialization import CONVERTER, load_report

DATA = Path(__file__).parents[1] / "data"
FIRST_RELEASE_REPORTS = [DATA / "report-format-1.json", DATA / "on-a-series/report.json"]


def contains_json(document, subset):
    """Return whether every key and value of `subset` is in `document`."""
    if isinstance(subset, dict):
        return all(key in document and contains_json(document[key], subset[key]) for key in subset)
    if isinstance(subset, list):
        return len(document) == len(subset) and all(
            map(contains_json, document, subset, strict=True)
        )
    return document == subset


def collect_key_paths(document, depth=7):
    """Return the paths of all keys down to `depth`, following the first item of each list."""
    if isinstance(document, list) and document:
        return collect_key_paths(document[0], depth)
    if not isinstance(document, dict) or not depth:
        return set()
    return {
        (key, *suffix)
        for key, value in document.items()
        for suffix in {(), *collect_key_paths(value, depth - 1)}
    }


@pytest.fixture
def json_path(default_report):
    return default_report.path.with_suffix(".json")


@pytest.fixture
def write_modified_report(json_path, tmp_path):
    def write_copy(modify, source=json_path):
        document = json.loads(source.read_text())
        modify(document)
        (tmp_path / "report.json").write_text(json.dumps(document))
        return tmp_path / "report.json"

    return write_copy


@pytest.fixture
def different_bit_generator(default_report, monkeypatch):
    """Change NumPy's random stream after `default_report` has been generated."""
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed: np.random.Generator(np.random.SFC64(seed))
    )


@pytest.mark.parametrize("path", FIRST_RELEASE_REPORTS)
def test_first_release_report_round_trips(path):
    round_tripped = json.loads(CONVERTER.dumps(load_report(path)[0]))
    assert contains_json(round_tripped, json.loads(path.read_text())["results"])


def test_new_report_round_trips_and_keeps_first_release_keys(default_report, json_path):
    assert load_report(json_path)[0] == default_report.results
    expected_keys = collect_key_paths(json.loads(FIRST_RELEASE_REPORTS[0].read_text()))
    assert expected_keys <= collect_key_paths(json.loads(json_path.read_text()))


@pytest.mark.parametrize("path", [*FIRST_RELEASE_REPORTS, DATA.parents[1] / "reports/report.json"])
def test_stored_worst_cases_replay(run_cli, path):
    for case in json.loads(path.read_text())["results"]["worst"]:
        process = run_cli("replay", path, case["id"])
        assert process.returncode == 0, process.stdout + process.stderr
        assert all(name in process.stdout for name in ("engine", "reference"))


def test_generated_case_replays(run_cli, default_report, json_path):
    process = run_cli("replay", json_path, 29)
    assert process.returncode == 0
    assert f"{default_report.results.generated.each.error[29]:.12g}" in process.stdout


def test_mismatched_error_exits_1(run_cli, write_modified_report, default_report):
    path = write_modified_report(lambda report: report["results"]["worst"][-1].update(error=123.0))
    process = run_cli("replay", path, default_report.results.worst[-1].id)
    assert process.returncode == 1
    assert "not with the report" in process.stdout


@pytest.mark.usefixtures("different_bit_generator")
@pytest.mark.parametrize("case_id", ["7", "search", "series-1"])
def test_fingerprint_mismatch_exits_2(run_cli, json_path, case_id):
    assert_input_error_exit(run_cli("replay", json_path, case_id), "different case")


@pytest.mark.usefixtures("different_bit_generator")
def test_mismatch_without_fingerprint_on_other_numpy_exits_2(run_cli, write_modified_report):
    path = write_modified_report(
        lambda report: report["run"]["versions"].update(numpy="1.0"), FIRST_RELEASE_REPORTS[0]
    )
    assert_input_error_exit(run_cli("replay", path, "search"), "NumPy 1.0")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda report: report.update(format=2), "upgrade"),
        (lambda report: report.pop("results"), "damaged"),
        (lambda report: report["run"].pop("options"), "damaged"),
        (lambda report: report["results"].pop("generated"), "damaged"),
        (lambda report: report["results"].update(worst=[], generated=7), "damaged"),
        (lambda report: report["results"]["generated"]["each"].update(error=[]), "damaged"),
        (lambda report: report["results"]["generated"]["recipes"].update(color=[1]), "damaged"),
        (lambda report: report["results"].update(model="own.py:cell"), "unknown model"),
        (lambda report: report["results"].update(rule="own.py:rule"), "'own.py:rule'"),
        (lambda report: report["run"].update(command="tbp-verify audit"), "tbp-verify report"),
    ],
)
def test_damaged_report_exits_2(run_cli, write_modified_report, modify, message):
    assert_input_error_exit(run_cli("replay", write_modified_report(modify), 0), message)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"format": 1, "res', b"\xff\xfe\x00", b"[" * 100_000], ids=len
)
def test_non_report_file_exits_2(run_cli, tmp_path, content):
    (tmp_path / "report.json").write_bytes(content)
    assert_input_error_exit(run_cli("replay", tmp_path / "report.json", 0), "damaged")


def test_unknown_id_or_missing_file_exits_2(run_cli, json_path):
    assert_input_error_exit(run_cli("replay", json_path, 110), "0 to 109")
    assert_input_error_exit(
        run_cli("replay", json_path.with_name("absent.json"), 0), "No such file"
    )
