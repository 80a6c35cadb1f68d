"""The pytest entry point. It loads the rest of the plugin only if `--tbp-report` is given."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the `--tbp-report` option."""
    parser.getgroup("tbp-verify").addoption(
        "--tbp-report",
        metavar="DIR",
        help="write a page to DIR on what assert_aligned and assert_gradient saw",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Register the report plugins if the option is given and tests will run."""
    if (directory := config.getoption("tbp_report")) is not None and not config.option.collectonly:
        # pytest reads every attribute of this module, which would resolve a `lazy import`.
        from tbp_verify.testing.report_plugins import register_report_plugins

        register_report_plugins(config, directory)
