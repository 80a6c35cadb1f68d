"""The options and exit codes of `tbp-verify report`."""

import os
import sys

import numpy as np
import pytest
from commands import assert_input_error_exit, read_results, run_command

import tbp_verify as tv
from tbp_verify import agreement


@pytest.mark.parametrize("model", tv.MODELS)
def test_help_lists_built_in_model(run_cli, model):
    assert model in run_cli("report", "--help").stdout.replace("-\n", "-").replace(" ", "")


def test_failed_cross_check_exits_1(run_cli, monkeypatch, tmp_path):
    def compute_faulty_gradient(case):
        gradient = tv.trace_gradient(case)
        return gradient | {"forget.x": gradient["forget.x"] * (1 + 1e-7)}

    monkeypatch.setattr(agreement, "trace_gradient", compute_faulty_gradient)
    process = run_cli("report", "--examples", 5, "--jobs", 1, "--out", tmp_path)
    assert process.returncode == 1
    assert process.stdout.startswith("Verification failed")
    failed_ids = read_results(tmp_path)["routes"]["traces"]["disagree"]
    assert run_cli("replay", tmp_path / "report.json", failed_ids[0]).returncode == 1


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--model", "lsmt", "'lsmt'"),
        ("--rule", "window:0", "window:0"),
        ("--rule", "cut:z.z", "z.z"),
        ("--rule", "window:500", "window:500 exceeds"),
        ("--examples", 0, "--examples"),
        ("--examples", "many", "--examples"),
        ("--examples", 10**9, "examples=1,000,000,000"),
        ("--rule", "absent.py:mine", "absent.py"),
        ("--set", "hidden", "FIELD=VALUE"),
        ("--set", "color=red", "'color'"),
        ("--set", "hidden=many", "hidden"),
        ("--set", "initial_state=no", "initial_state"),
        ("--columns", "level", "--data"),
        ("--jobs", -1, "--jobs"),
        ("--seed", -1, "--seed"),
        ("--data", "absent.npy", "No such file"),
        ("--data", ".", "directory"),
    ],
)
def test_invalid_option_exits_2_and_creates_no_directory(run_cli, tmp_path, option, value, message):
    assert_input_error_exit(
        run_cli("report", option, value, "--out", tmp_path / "a" / "b"), message
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_series_exceeding_memory_limit_exits_2(tmp_path):
    import resource

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)

    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.int8, (10**9,))  # a sparse file
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = run_command(
        "report", "--data", "big.npy", cwd=tmp_path, preexec_fn=limit_memory, env=env
    )
    assert_input_error_exit(process, "GB of memory")
