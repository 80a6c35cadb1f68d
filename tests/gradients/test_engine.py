"""The compiled engine: numerical edge cases, matrix sizes, threads, caching and memory limits."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify import Gate, Model, Stage
from tbp_verify.agreement import TOLERANCE, agreement
from tbp_verify.audit.sgd import run_sgd
from tbp_verify.gradients.engine import kernel
from tbp_verify.gradients.engine.layout import (
    BATCH,
    INPUTS,
    Layout,
    Slot,
    compute_allocation,
    make_sizes,
)
from tbp_verify.gradients.engine.schedule import Schedule, Workspace
from tbp_verify.models.activations import sigmoid


def run_instruction(opcode, a, b=0.0, argument=0):
    """Execute one instruction, and return its output slot and its second operand."""
    layout, schedule = Layout({name: Slot(INPUTS, BATCH) for name in ("out", "a", "b")}), Schedule()
    out, left, right = layout.blocks.values()
    schedule.emit_assign(out, opcode, left, right, argument)
    workspace = Workspace(compute_allocation(layout, make_sizes(1, 1, (len(a),))))
    workspace[left][:], workspace[right][:] = a, b
    workspace.run_forward(schedule)
    return workspace[out], workspace[right]


SPECIAL_VALUES = [0.0, 5e-324, 1e-200, 0.3, 0.5, 1.0, 2.5, 8.0, 711.0, 1e300, np.inf]
SPECIAL_VALUES += [-x for x in SPECIAL_VALUES] + [np.nan]


@pytest.mark.parametrize("name", kernel.UFUNC_NAMES)
@np.errstate(all="ignore")
def test_ufunc_matches_numpy_on_special_values(name):
    operands, ufunc = np.array(list(product(SPECIAL_VALUES, SPECIAL_VALUES))).T, getattr(np, name)
    actual, _ = run_instruction(kernel.UFUNC, *operands, kernel.UFUNC_NAMES.index(name))
    np.testing.assert_allclose(actual, ufunc(*operands[: ufunc.nin]), rtol=1e-14, atol=1e-320)


@np.errstate(all="ignore")
def test_activations_and_derivatives_have_full_precision():
    sizes = np.concatenate([np.geomspace(1e-300, 1, 999), np.linspace(0, 760, 9999)])
    z = np.concatenate([sizes, -sizes, SPECIAL_VALUES])
    for opcode, expected in (
        (kernel.SIGMOID, (sigmoid(z), sigmoid(z) * sigmoid(-z))),
        (kernel.TANH, (np.tanh(z), 4 * sigmoid(2 * z) * sigmoid(-2 * z))),
    ):
        np.testing.assert_allclose(run_instruction(opcode, z), expected, rtol=2e-15, atol=1e-322)


def assert_equals_reference(case, rule):
    actual = agreement(case, rule, tv.gradient(case, rule), tv.reference_gradient(case, rule))
    assert actual.difference < TOLERANCE, actual


@pytest.mark.parametrize(("hidden", "batch"), [(7, 9), (8, 1), (13, 6), (37, 3), (64, 70)])
@pytest.mark.parametrize("rule", ["full", "window:3", "order:1"])
def test_kernel_and_blas_matmuls_match_reference(hidden, batch, rule):
    case = tv.Recipe("gru", steps=5, hidden=hidden, inputs=11, outputs=9, batch=batch).case()
    assert_equals_reference(case, rule)
    assert sum(tv.attribute(case, "order:1").by_edge.values()) == pytest.approx(1, abs=1e-10)
    assert tv.horizon(case).error(3) == pytest.approx(tv.compare(case, "window:3").error, 1e-10)


@pytest.mark.parametrize("rule", ["chunk:20", "window:20", "tbptt:10,20", "cut:h", "detach:1"])
def test_overflow_does_not_propagate_through_cut(rule):
    # The state stays zero, and the cotangent grows by 1e30 per step, so it overflows after 11.
    model, last = tv.stack("rnn", bias=False, readout=False), np.eye(40)[:, -1:]
    case = tv.Case(model, {"h.h": [[1e30]], "h.x": [[0]]}, np.ones((40, 1)), signals={"h": last})
    assert (tv.split_by_lag(case, rule).kept[20:] == 0).all()
    assert tv.compare(case, rule).status == "overflow"


def test_nan_in_update_gives_overflow_status():
    stage = Stage([Gate("g", "identity", ["h", "x"])], ["h"], lambda g: (np.sqrt(g),))
    case = tv.Recipe(Model("root", [stage], Gate("readout", "tanh", ["h"]))).case()
    assert tv.compare(case).status == tv.attribute(case).status == "overflow"
    assert np.isnan(tv.reference_gradient(case)["g.x"]).any()


def test_mutated_case_raises_value_error():
    for change in ({"steps": 10**4}, {"batch": 50}, {"inputs": np.ones((40, 1, 99))}):
        case = tv.Recipe().case()
        vars(case).update(change)
        with pytest.raises(ValueError, match=r"broadcast|wrong size"):
            tv.gradient(case)


def test_concurrent_results_equal_sequential_results():
    lstm = tv.MODELS["lstm"]
    model = Model("planned by many threads at once", lstm.stages, lstm.readout)
    cases = [tv.Recipe(model, steps=200, hidden=3 + n % 5, seed=n).case() for n in range(40)]

    def compute_error(case):
        return tv.compare(case, "window:4").error

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(compute_error, cases)) == list(map(compute_error, cases))


@pytest.mark.parametrize("rule", ["full", "tbp", "window:3", "chunk:4"])
def test_sgd_applies_one_update_per_sequence(rule):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(9, 4, 2))
    lengths = np.array([9, 2, 7, 6])
    targets = rng.random((4, 1))
    params = tv.Recipe("lstm-1997", hidden=4, inputs=2, outputs=1).params()
    trained, outputs = run_sgd("lstm-1997", params, rule, 0.5, inputs, lengths, targets)
    for n, steps in enumerate(lengths):
        case = tv.Case("lstm-1997", params, inputs[:steps, n], [targets[n]] * steps, mask="last")
        gradient, y = tv.gradient(case, rule), outputs[n]
        assert gradient["readout.bias"] == pytest.approx((y - targets[n]) * y * (1 - y), 1e-12)
        params = {name: block - 0.5 * gradient[name] for name, block in params.items()}
    for name, block in params.items():
        np.testing.assert_allclose(trained[name], block, rtol=1e-12)


def run_python(program, directory, **environment):
    process = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        cwd=directory,
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_check_unroll_and_reference_do_not_import_numba(tmp_path):
    program = """
import sys
import numpy as np
import tbp_verify as tv

def step(params, h, x):
    return params["w"] * h + x, (h**2).sum()

tv.compare(tv.unroll(step, {"w": np.ones(2)}, np.ones(2), (np.ones((4, 2)),)), "chunk:2")
tv.check(lambda p, x: ((p * x).sum(), x.sum(axis=0)), np.ones(2), (np.ones((4, 2)),))
tv.reference_gradient(tv.Recipe(steps=2).case(), "detach:0.5")
print("numba" in sys.modules)
"""
    assert run_python(program, tmp_path) == "False"


def test_engine_runs_without_writable_cache_directory(tmp_path):
    # A regular file at the path of each cache directory makes it unwritable even for root.
    package = tmp_path / "tbp_verify"
    shutil.copytree(Path(tv.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := package / "gradients" / "engine" / "__pycache__").touch()
    cache_variables = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "below")
    )
    program = "import tbp_verify as tv; print(tv.__file__, tv.compare(tv.Recipe().case()).error)"
    expected = f"{package / '__init__.py'} {tv.compare(tv.Recipe().case()).error}"
    assert run_python(program, tmp_path, **cache_variables) == expected
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_analyses_complete_or_raise_under_memory_limit(tmp_path):
    program = """
import resource
import psutil
import tbp_verify as tv

def limit_memory(extra_bytes):
    limit = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

def try_analysis(analysis, **sizes):
    try:
        analysis(tv.Recipe("lstm", **sizes).case())
    except tv.InputError:
        return "refused"
    return "done"

try_analysis(tv.reference_gradient, steps=1)
limit_memory(100_000_000)
assert try_analysis(tv.gradient) == "refused"  # the compiler itself would not fit
limit_memory(10**10)
try_analysis(tv.gradient, hidden=200, batch=50)
limit_memory(150_000_000)
for analysis in (tv.compare, tv.attribute, lambda case: tv.split_by_lag(case, "order:2", 2)):
    for axis, largest in (("hidden", 1200), ("batch", 60_000)):
        sizes = (int(largest * 0.93**n) for n in range(99))
        outcomes = (try_analysis(analysis, steps=4, **{axis: size}) for size in sizes)
        assert next(outcomes) == "refused" and "done" in outcomes
"""
    run_python(program, tmp_path)
