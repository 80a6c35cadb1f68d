"""Reports on a user's time series, and the sampling of its windows."""

from dataclasses import replace

import numpy as np
import pytest
from commands import assert_input_error_exit, read_results

import tbp_verify as tv
from reports import find_line, parse_percentages, read_replay_commands, read_report_text
from tbp_verify.io.series.reader import Series, read_series, standardize_columns
from tbp_verify.reporting.analysis.window_sampler import WindowSampler

FILE_NAME = "<b>$x$ [a](b) `c`.csv"  # needs escaping in HTML, Markdown and the shell


def test_user_series_is_primary_input_and_replays_from_any_directory(
    run_cli, tmp_path, monkeypatch
):
    rows = [f"2020-01-{index + 1:02},{np.sin(index)},{index % 3}" for index in range(28)]
    rows[20] = "2020-01-21,,1"
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data" / FILE_NAME).write_text("\n".join(["day,level,rain", *rows]))
    monkeypatch.chdir(tmp_path)
    options = ("--model", "rnn", "--examples", 1, "--jobs", 1, "--out", "my reports/a")
    process = run_cli("report", *options, "--data", f"data/{FILE_NAME}", "--columns", "level")
    assert process.returncode == 0, process.stderr

    output_directory = tmp_path / "my reports/a"
    json_path = output_directory / "report.json"
    series, text = read_results(output_directory)["series"], read_report_text(output_directory)
    assert (series["rows"], series["missing_rows"], series["steps"]) == (28, 1, 19)
    assert (series["column_names"], series["unused_columns"]) == (["level"], ["day", "rain"])
    assert all(f"“{name}”" in find_line(text, "Your series.") for name in ("level", "day", "rain"))
    assert "steps=19, hidden=8, inputs=1, outputs=1" in text
    random_sizes = find_line(text, "For comparison")
    assert all(size in random_sizes for size in ("40 steps", "4 inputs", "2 outputs"))
    assert "sunspot" not in text
    assert "&lt;b&gt;$x$" in (output_directory / "report.html").read_text(encoding="utf-8")
    assert str(tmp_path) not in json_path.read_text()
    values = np.sin(np.delete(np.arange(28), 20))
    window = ((values - values.mean()) / values.std())[:20, None]
    errors = []
    for seed in range(15):
        params = tv.Recipe("rnn", inputs=1, outputs=1, seed=seed).params()
        errors.append(tv.compare(tv.Case("rnn", params, window[:-1], window[1:])).error)
    headline = find_line(text, f"On {FILE_NAME}")
    assert parse_percentages(headline)[0] == pytest.approx(np.median(errors), abs=0.0051)

    for command in read_replay_commands(output_directory):
        assert run_cli(*command).returncode == 0
    for directory in (output_directory, tmp_path.parent):
        monkeypatch.chdir(directory)
        assert run_cli("replay", json_path, "SERIES-1").returncode == 0
    moved_path = path.rename(tmp_path / "moved.csv")
    assert_input_error_exit(run_cli("replay", json_path, "series-1"), "cannot find")
    assert run_cli("replay", json_path, "series-1", "--data", moved_path).returncode == 0
    moved_path.write_text(moved_path.read_text().replace(",0.0,", ",0.5,"))
    process = run_cli("replay", json_path, "series-1", "--data", moved_path)
    assert_input_error_exit(process, "not the report's series")


@pytest.mark.parametrize("missing_rows", [[], [0, 40, 41, 299], list(range(14, 300, 15))])
def test_windows_cover_series_and_avoid_missing_rows(missing_rows):
    values = np.arange(300.0)[:, None]
    complete_sampler = WindowSampler(Series(values.copy(), ("1",)))
    values[missing_rows] = np.nan
    sampler = WindowSampler(Series(values, ("1",)))
    windows = np.array([sampler.sample_window(10, seed)[:, 0] for seed in range(300)])
    np.testing.assert_array_equal(windows, windows[:, :1] + np.arange(11))
    assert np.histogram(windows[:, 0], np.linspace(0, 290, 4))[0].min() > 70
    assert len(sampler.sample_window(1000, 0)) == (14 if len(missing_rows) > 4 else 257)
    for seed, window in enumerate(windows):
        original = complete_sampler.sample_window(10, seed)[:, 0]
        assert original[0] == window[0] or np.isin(original, missing_rows).any()


def test_windows_avoid_time_gaps():
    sampler = WindowSampler(Series(np.arange(30.0)[:, None], ("1",), gaps=(12,)))
    expected_starts = [0, 1, *range(12, 20)]
    assert sampler.get_valid_starts(10).tolist() == expected_starts
    assert {sampler.sample_window(10, seed)[0, 0] for seed in range(200)} == set(expected_starts)


@pytest.mark.parametrize("ignores_gaps", [False, True], ids=["current", "0.2.0"])
def test_report_lists_gaps_and_skipped_lines_and_replays(tmp_path, monkeypatch, ignores_gaps):
    rows = [f"{1900 + index + 50 * (index > 9)},{np.sin(index)}" for index in reversed(range(24))]
    (path := tmp_path / "a.csv").write_text("\n".join(["Levels", "year,level", *rows, "Mean,0.1"]))
    with monkeypatch.context() as patch:
        if ignores_gaps:
            legacy_series = replace(read_series(path), gaps=())
            patch.setattr("tbp_verify.reporting.api.read_series", lambda *_: legacy_series)
        report = tv.report("rnn", out=tmp_path / "out", data=path, examples=1)
    series = report.results.series
    assert (series.gaps, series.steps) == ((0, 23) if ignores_gaps else (1, 13))
    assert (series.skipped_lines, series.time_columns) == ([1, 27], ["year"])
    assert "lines 1 and 27" in report.summary
    assert tv.replay(report, "series-1").matches_report


@pytest.mark.parametrize("outlier", [-9999, 777])
def test_first_release_report_with_unmasked_outlier_replays(tmp_path, monkeypatch, outlier):
    values = np.sin(np.arange(30))
    values[7] = outlier
    np.save(path := tmp_path / "series.npy", values)
    legacy_series = Series(standardize_columns(values[:, None], "series"), ("1",))
    settings = {"steps": 5, "hidden": 2, "gain": 1.0, "forget_bias": 0.0}
    with monkeypatch.context() as patch:
        patch.setattr("tbp_verify.reporting.api.read_series", lambda *_: legacy_series)
        report = tv.report("rnn", out=tmp_path, data=path, settings=settings, examples=1)
    assert tv.replay(report, "series-1").passed
