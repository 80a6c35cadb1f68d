"""Run `tbp-verify` in a subprocess, as a user does."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

COMMAND = str(Path(sys.executable).with_name("tbp-verify"))


def run_command(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)


def map_serially(function, items, label):
    """Map `function` over `items` in this process."""
    return [function(item) for item in items]


def read_results(directory, stem="report"):
    return json.loads((directory / f"{stem}.json").read_text())["results"]


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def assert_input_error_exit(process, cause):
    assert process.returncode == 2, process.stderr
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert cause in process.stderr


OWN_CODE = """
import autograd.numpy as np
import tbp_verify as tv

def step(params, h, x):
    h = np.tanh(x @ params["=input"] + h @ params["$<i>$"])
    return h, np.sum(h**2)

def network(recipe):
    rng = np.random.default_rng(recipe.seed)
    params = {"=input": rng.normal(size=(2, 3)), "$<i>$": recipe.gain * rng.normal(size=(3, 3))}
    return tv.unroll(step, params, np.zeros(3), (rng.normal(size=(recipe.steps, 2)),))

def cases():
    return network(tv.Recipe(steps=20))

def _signs(case, rng):
    return {name: np.sign(block) for name, block in tv.gradient(case, "window:2").items()}
"""
OWN_SUITE = """
import pytest
import tbp_verify as tv

@pytest.mark.parametrize("seed", range(5), ids="<i>{}".format)
def test_window_is_aligned(seed):
    tv.assert_aligned(tv.Recipe(steps=6, seed=seed).case(), "window:5", cosine=0.5)

@pytest.mark.xfail
def test_short_window_is_exact():
    tv.assert_aligned(tv.Recipe(steps=6).case(), "window:1", error=1e-9)
"""
# A small run for each kind of page. Its file and directory names need quoting.
RUNS = {
    "report": "report --examples 20",
    "report on a series": "report --examples 5 --model gru-x2 --data '<i>my $series.csv'",
    "report on own code": "report --examples 5 --set steps=6 --model 'my code.py:network' "
    "--rule 'my code.py:_signs' --rule window:2",
    "audit": "audit --quick",
    "audit of the paper": "audit --quick --paper",
    "measure": "measure weights.npz --data inputs.npy",
    "measure of own code": "measure 'my code.py:cases' --chunk 4",
}


def prepare_run(directory, kind):
    """Write a user's files in `directory`. Return the command's arguments and its page's path."""
    rng = np.random.default_rng(0)
    shapes = {"weight_ih_l0": (16, 3), "weight_hh_l0": (16, 4)}
    weights = {f"<i>lstm.{name}": rng.normal(size=shape) for name, shape in shapes.items()}
    np.savez(directory / "weights.npz", **weights)
    np.save(directory / "inputs.npy", rng.normal(size=(30, 3)))
    np.savetxt(
        directory / "<i>my $series.csv", np.sin(np.arange(200) / 7), header="<i>", comments=""
    )
    (directory / "my code.py").write_text(OWN_CODE)
    arguments, out = shlex.split(RUNS[kind]), f"it's the {kind}"
    stem = "audit" if arguments[0] == "audit" else "report"
    return [*arguments, "--out", out], directory / out / f"{stem}.html"
