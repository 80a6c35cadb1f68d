from subprocess import CompletedProcess

import pytest

import tbp_verify as tv
from tbp_verify.cli import main


@pytest.fixture(scope="session")
def default_report(tmp_path_factory):
    """A small report with the default model and rule. Tests must not modify it."""
    return tv.report(examples=110, out=tmp_path_factory.mktemp("default_report"))


@pytest.fixture
def run_cli(capsys):
    """Run the command in this process, which is faster and lets a test inject a fault."""

    def run_in_process(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CompletedProcess(arguments, exit_info.value.code, *capsys.readouterr())

    return run_in_process
