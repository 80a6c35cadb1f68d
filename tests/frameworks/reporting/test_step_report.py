"""Reports on a PyTorch run_step function."""

import numpy as np
import pytest
import torch
from commands import read_results, run_command

import tbp_verify as tv
from reports import read_replay_commands, read_report_text

USER_MODULE = """
import torch
import tbp_verify as tv

def run_step(net, state, x, y):
    h, c = net["cell"](net["drop"](x), None if state is None else (state["h"], state["c"]))
    return {"h": h, "c": c}, (net["out"](h) - y).square().sum()

def make_case(recipe):
    net = torch.nn.ModuleDict({
        "drop": torch.nn.Dropout(0.2),
        "cell": torch.nn.LSTMCell(recipe.inputs, recipe.hidden),
        "out": torch.nn.Linear(recipe.hidden, 1),
    })
    sizes = (recipe.inputs, 1)
    xs, ys = (torch.randn(min(recipe.steps, 10), recipe.batch, size) for size in sizes)
    return tv.unroll(run_step, net, None, (xs, ys))
"""


def test_unseeded_module_with_dropout_runs_on_workers_and_replays(tmp_path):
    (tmp_path / "torch_network.py").write_text(USER_MODULE)
    options = ("--rule", "tbp", "--examples", 6, "--jobs", 2, "--out", "out")
    process = run_command("report", "--model", "torch_network.py:make_case", *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    stored, text = read_results(tmp_path / "out"), read_report_text(tmp_path / "out")
    assert list(stored["recipes"]) == ["ordinary"]
    assert {"gain", "forget_bias", "loss"} <= set(stored["description"]["ignored"])
    assert stored["routes"] == {}
    assert "Nothing on this page was cross-checked" in text
    assert "sunspot" not in text

    namespace, errors = {}, []
    exec(USER_MODULE, namespace)
    for seed in range(15):
        torch.manual_seed(seed)
        errors.append(tv.compare(namespace["make_case"](tv.Recipe(seed=seed)), "cut:h").error)
    median = stored["random"]["regimes"]["ordinary"]["all"]["error"][1]
    assert median == pytest.approx(np.median(errors), rel=1e-4)

    first, *_, last = read_replay_commands(tmp_path / "out")
    for command in (first, last):
        process = run_command(*command, cwd=tmp_path)
        assert process.returncode == 0, process.stdout + process.stderr


def test_segmented_step_uses_only_multiples_of_segment_length(tmp_path):
    def run_step(rnn, h, xs):
        ys, h = rnn(xs, h)
        return h, ys.square().sum()

    def make_case(recipe):
        rnn = torch.nn.GRU(2, recipe.hidden).double()
        return tv.unroll(run_step, rnn, None, (torch.randn(recipe.steps, 1, 2).double(),), every=4)

    rng_state = torch.get_rng_state()
    causes = tv.report(make_case, "chunk:8", examples=5, out=tmp_path).results.causes
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert all(length % 4 == 0 for length in causes.lengths)
    assert "window:1" not in causes.regimes["ordinary"].rules
    assert tv.replay(tmp_path / "report.json", "search", model=make_case).passed
    with pytest.raises(tv.InputError, match="--data does not apply"):
        tv.report(make_case, "chunk:8", data="series.csv", out=tmp_path)
