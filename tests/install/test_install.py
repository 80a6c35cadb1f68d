import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from commands import OWN_SUITE, RUNS, prepare_run

ROOT = Path(__file__).parents[2]


def build_wheel(directory):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", directory, ROOT], check=True
    )
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_commands_run_in_fresh_virtual_environment(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_installed(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, encoding="utf-8")

    run_installed("pip", "install", source(tmp_path))
    for kind in RUNS:
        arguments, page = prepare_run(tmp_path, kind)
        assert str(page.relative_to(tmp_path)) in run_installed("tbp-verify", *arguments)
        assert "<img " in page.read_text(encoding="utf-8")
    run_installed(
        "tbp-verify", "replay", prepare_run(tmp_path, "report")[1].with_suffix(".json"), "0"
    )

    run_installed("pip", "install", "pytest")  # which finds the plugin by its entry point
    (tmp_path / "test_mine.py").write_text(OWN_SUITE)
    run_installed("pytest", "test_mine.py", "--tbp-report=suite")
    assert "test_window_is_aligned" in (tmp_path / "suite" / "report.html").read_text(
        encoding="utf-8"
    )

    package = Path(
        run_installed("python", "-c", "import tbp_verify; print(tbp_verify.__file__)").strip()
    ).parent
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
