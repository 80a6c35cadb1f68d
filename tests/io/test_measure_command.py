"""`tbp-verify measure`, run as a user runs it."""

import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
from commands import assert_input_error_exit, read_files, read_results, run_command

from tbp_verify import InputError
from tbp_verify.io.checkpoints import read_tensors

NAME = "<script>[a](b)|$x$\x1b[2J"


def test_names_are_escaped_and_output_stays_in_directory(state_dict, tmp_path):
    np.savez(tmp_path / "w.npz", **state_dict(prefix="<img>."), **{f"{NAME}.weight": np.eye(4)})
    np.save(tmp_path / "x.npy", np.ones((9, 3)))
    np.save(tmp_path / "y.npy", np.ones((9, 4)))
    before, home = read_files(tmp_path), {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    options = ["w.npz", "--data=x.npy", "--targets=y.npy", "--out=out"]
    process = run_command("measure", *options, cwd=tmp_path, env=os.environ | home)
    assert process.returncode == 0, process.stderr

    written = {path.as_posix(): text for path, text in read_files(tmp_path).items()}
    assert written.keys() - set(map(str, before)) == {
        "out/.tbp-verify-measure.json",
        *(f"out/report.{suffix}" for suffix in ("html", "md", "json")),
        *(f"out/figures/report-lengths.{suffix}" for suffix in ("svg", "csv")),
    }
    assert read_results(tmp_path / "out")["source"]["readout"] == NAME
    assert "\\x1b[2J" in process.stdout
    assert b"&lt;script&gt;" in written["out/report.html"]
    assert b"<script>[a]" not in written["out/report.html"]
    assert b"<img>" not in written["out/report.html"]
    assert rb"\<script\>\[a\](b)\|" in written["out/report.md"]
    assert b"\x1b" not in b"".join([process.stdout.encode(), written["out/report.md"]])


def test_random_signal_is_seeded_and_error_keeps_previous_output(state_dict, tmp_path):
    np.savez(tmp_path / "w.npz", **state_dict())
    np.save(tmp_path / "x.npy", np.ones((9, 3)))
    curves = []
    for seed in (1, 0, 0):
        process = run_command("measure", "w.npz", "--data=x.npy", f"--seed={seed}", cwd=tmp_path)
        assert "random" in process.stdout
        curves.append(read_results(tmp_path / "tbp-measure")["curves"])
    assert curves[0] != curves[1] == curves[2]

    before = read_files(tmp_path)
    assert_input_error_exit(
        run_command("measure", "w.npz", "--data=w.npz", cwd=tmp_path), "must contain one array"
    )
    assert read_files(tmp_path) == before


def test_pytorch_file_is_parsed_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
        archive.writestr("w/data.pkl", pickle.dumps({"epoch": 3}))
    with pytest.raises(InputError, match="no tensors"):
        read_tensors(tmp_path / "w.pt")


USER_CODE = """
import autograd.numpy as np
import tbp_verify as tv

def step(p, h, x):
    h = p["decay"] * h + p["gain"] * x
    return h, h.sum()

def batches():
    for scale in (1, 2, 3):
        params = {"decay": np.full(1, 0.5), "gain": np.ones(1)}
        yield tv.unroll(step, params, np.zeros(1), (scale * np.ones((20, 1)),))

def broken():
    return 1 / 0
"""


def test_fail_above_sets_exit_code(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    failed = run_command(
        "measure", "mine.py:batches", "--chunk=4", "--fail-above=0.05", cwd=tmp_path
    )
    stored = read_results(tmp_path / "tbp-measure")
    assert (failed.returncode, stored["data"]["batches"]) == (1, 3), failed.stderr
    assert "FAIL" in failed.stdout
    limit = f"--fail-above={stored['asked']['error'] * 1.01}"
    assert (
        run_command("measure", "mine.py:batches", "--chunk=4", limit, cwd=tmp_path).returncode == 0
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mine.py:broken", "ZeroDivisionError"),
        ("mine.py:MINE", "has no MINE"),
        ("mine.py:batches --last", "--last is for a weight file"),
        ("mine.py:batches --fail-above 0.1", "--chunk"),
        ("mine.py:batches --fail-above 0.1 --chunk 20", "could not fail"),
        ("w.npz", "needs --data"),
    ],
)
def test_invalid_arguments_exit_with_error(tmp_path, arguments, cause):
    (tmp_path / "mine.py").write_text(USER_CODE)
    assert_input_error_exit(run_command("measure", *arguments.split(), cwd=tmp_path), cause)
