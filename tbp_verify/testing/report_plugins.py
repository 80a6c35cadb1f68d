"""The pytest plugins that collect each test's assertions and write the report at the end."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest
from cattrs.preconf.json import make_converter

from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.core.listeners import Observation, listeners
from tbp_verify.rendering.output import OutputDirectory, open_output_directory
from tbp_verify.testing import FIGURE_NAMES
from tbp_verify.testing.suite_results import AssertionSummary, SuiteResults, summarize_observations
lazy from tbp_verify.testing.suite_page import build_document

_JSON_CONVERTER = make_converter()
# Set on a test's teardown report, as JSON text so that xdist transfers it from a worker.
_SUMMARIES_ATTRIBUTE = "tbp_verify_claims"


def register_report_plugins(config: pytest.Config, directory: str) -> None:
    """Register the collector and, except in an xdist worker, a writer for `directory`."""
    exit_stack = ExitStack()
    config.add_cleanup(exit_stack.close)
    if not hasattr(config, "workerinput"):
        path = config.invocation_params.dir / Path(directory).expanduser()
        try:
            output = exit_stack.enter_context(open_output_directory(path, "pytest", FIGURE_NAMES))
        except InputError as error:
            raise pytest.UsageError(escape_unprintable(f"--tbp-report: {error}")) from None
        config.pluginmanager.register(ReportWriter(output))
    config.pluginmanager.register(collector := ObservationCollector())
    listeners.append(collector.observations.append)
    exit_stack.callback(listeners.remove, collector.observations.append)


class ObservationCollector:
    """Attaches a summary of each test's assertions to its report, in the process that runs it."""

    def __init__(self) -> None:
        self.observations: list[Observation] = []

    def pytest_runtest_logstart(self) -> None:
        self.observations.clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and self.observations:
            summaries = summarize_observations(item.nodeid, self.observations)
            setattr(report, _SUMMARIES_ATTRIBUTE, _JSON_CONVERTER.dumps(summaries))
        return report


class ReportWriter:
    """Gathers the summaries and writes the report, in the controller process."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._output_directory = output_directory
        self._summaries: dict[str, list[AssertionSummary]] = {}
        self._outcomes: dict[str, str] = {}
        self._terminal_lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._outcomes.get(report.nodeid, "passed") == "passed" or report.failed:
            is_xfail = report.skipped and hasattr(report, "wasxfail")
            self._outcomes[report.nodeid] = "failed as expected" if is_xfail else report.outcome
        if text := getattr(report, _SUMMARIES_ATTRIBUTE, None):
            self._summaries[report.nodeid] = _JSON_CONVERTER.loads(text, list[AssertionSummary])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._outcomes:  # keep the previous report, as after a mistyped test path
            self._terminal_lines = ["No test ran, so no page was written."]
            return
        tests = sorted(self._summaries)
        other_outcomes = [
            outcome for test, outcome in self._outcomes.items() if test not in self._summaries
        ]
        suite = SuiteResults(
            [summary for test in tests for summary in self._summaries[test]],
            {test: self._outcomes[test] for test in tests},
            other_failures=other_outcomes.count("failed"),
            finished=session.exitstatus != pytest.ExitCode.INTERRUPTED
            and len(self._outcomes) >= session.testscollected,
        )
        with pytest.MonkeyPatch.context() as patch:
            # This call imports matplotlib, and a notebook exports a backend that may be missing.
            patch.setenv("MPLBACKEND", "agg")
            document = build_document(suite)
        try:
            page_path = self._output_directory.write_page(document, suite, {})
            self._terminal_lines = [document.headline, f"Open {page_path}"]
        except (InputError, OSError) as error:
            self._terminal_lines = [f"The page could not be written: {error}"]
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("tbp-verify")
        for line in self._terminal_lines:
            terminalreporter.line(escape_unprintable(line))
