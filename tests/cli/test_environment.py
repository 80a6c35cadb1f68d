"""A command works on a pipe, in a notebook and on any console, and an error never exits 1."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import click
import psutil
import pytest
from commands import assert_input_error_exit, prepare_run, run_command

from tbp_verify.cli import command_group, main

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs signals and terminals")


def make_command(body):
    """Return the arguments of a process that runs `main` on a command with this body."""
    script = (
        "import click, os, time\nfrom tbp_verify.cli import command_group as commands, main\n"
        "from tbp_verify.core.progress import track_progress\n"
        f"@commands.command()\ndef trial():\n    {body}\nmain(['trial'])"
    )
    return [sys.executable, "-c", script]


@pytest.mark.parametrize(
    "error", [KeyError("W"), SystemExit(1), EOFError(), AssertionError("two\nlines"), MemoryError()]
)
def test_exception_prints_one_line_and_exits_2(monkeypatch, capsys, error):
    def raise_error():
        raise error

    monkeypatch.setitem(
        command_group.commands, "trial", click.Command("trial", callback=raise_error)
    )
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["trial"])
    assert len(capsys.readouterr().err.splitlines()) == 1
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["--traceback", "trial"])
    assert "in raise_error" in capsys.readouterr().err


def test_main_runs_on_any_thread_and_restores_process_state():
    def get_process_state():
        return dict(os.environ), signal.getsignal(signal.SIGTERM), sys.stdout.errors

    before = get_process_state()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(main, ["--version"]).exception().code == 0
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert get_process_state() == before


def test_command_ignores_notebook_backend_and_writes_only_to_out(tmp_path):
    arguments, page = prepare_run(tmp_path, "measure")
    before = set(tmp_path.iterdir())
    environment = {name: v for name, v in os.environ.items() if not name.startswith("XDG_")}
    environment |= {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "MPLBACKEND": "not_installed"}
    completed = run_command(*arguments, cwd=tmp_path, env=environment)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert set(tmp_path.iterdir()) - before == {page.parent}


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_unencodable_characters_fall_back_to_ascii(encoding):
    command = make_command("click.echo(" + ascii("‖g‖ → −3 é 数") + ")")
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert output.decode(encoding).strip() == r"|g| -> -3 é \u6570"


@posix_only
def test_broken_pipe_exits_141():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    completed = subprocess.run(
        make_command("click.echo('a')"), stdout=write_fd, stderr=subprocess.PIPE
    )
    os.close(write_fd)
    assert (completed.returncode, completed.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_exits_2():
    with open("/dev/full", "w") as full:
        command = make_command("click.echo('a')")
        completed = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert_input_error_exit(completed, "No space")


@posix_only
def test_progress_bar_appears_only_on_terminal():
    import termios

    command = make_command("[time.sleep(0.3) for _ in track_progress(range(3), '[red]slow work')]")
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    controller_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    subprocess.run(command, stderr=terminal_fd, check=True, env=os.environ | {"TERM": "xterm"})
    os.set_blocking(controller_fd, False)
    assert b"[red]slow work" in os.read(controller_fd, 10_000)
    os.close(controller_fd), os.close(terminal_fd)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@posix_only
@pytest.mark.parametrize(
    ("event", "code", "message"),
    [("Ctrl-C", 130, "interrupted"), ("a worker is killed", 2, "worker process was killed")],
)
def test_aborted_run_prints_one_line_and_cleans_up(tmp_path, event, code, message):
    body = f"""import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    from pathlib import Path
    from tbp_verify.cli.options import prepare_output_directory
    from tbp_verify.io.workers import start_workers
    directory = Path({str(tmp_path / "out")!r})
    with prepare_output_directory(directory, "report", ()), start_workers(2) as mapper:
        mapper(lambda _: os.write(1, b"%d\\n" % os.getpid()) and time.sleep(99), range(50), "")"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(make_command(body), start_new_session=True, **pipes) as process:
        workers = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
        processes = [process, *process.children()]
        if event == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole process group
        else:
            workers[0].kill()
        stderr = process.stderr.read()
    assert (process.returncode, stderr.count("\n")) == (code, 1), stderr
    assert message in stderr
    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not list(tmp_path.iterdir())


def test_help_loads_no_numerical_library():
    code = "import sys, tbp_verify.cli; print({'numpy', 'torch', 'hypothesis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert all(
        name in run_command("--help").stdout for name in ("report", "replay", "audit", "measure")
    )
