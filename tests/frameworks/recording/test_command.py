"""`tbp-verify run` in a subprocess, since it ends its own process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_language_model.py"
SCRIPT = """
import atexit, json, os, sys, torch
from torch import nn

def make_model():
    torch.manual_seed(0)
    return nn.GRU(3, 5).double()

def make_batches(rank):
    return torch.randn(12, 4, 2, 3, generator=torch.Generator().manual_seed(rank)).double()

def train(model, batches, log=None):
    optimizer, hidden = torch.optim.SGD(model.parameters(), 0.1), None
    for inputs in batches:
        print("iteration", file=log)
        outputs, hidden = model(inputs, hidden)
        optimizer.zero_grad()
        (outputs - 1).square().mean().backward()
        optimizer.step()
        hidden = hidden.detach()

if __name__ == "__main__":
"""


def run_script(directory, body, *options, launcher=()):
    (directory / "train.py").write_text(SCRIPT + "".join(f"    {line}\n" for line in body))
    command = [sys.executable, *launcher, "-m", "tbp_verify", "run", *options]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=240)


def read_results(directory):
    return json.loads((directory / "tbp-run" / "report.json").read_text())["results"]


def test_script_ends_without_overwriting_its_checkpoint(tmp_path):
    (tmp_path / "checkpoint").write_text("trained")
    (tmp_path / "elsewhere").mkdir()
    body = [
        "assert sys.argv[1:] == ['--every', 'epoch']",
        "save = lambda: open(os.path.join(os.path.dirname(__file__), 'checkpoint'), 'w')",
        "atexit.register(save)",
        "log = open('log', 'w')",
        "os.chdir('elsewhere')",
        "loader = torch.utils.data.DataLoader(make_batches(0), batch_size=None, num_workers=1)",
        "try: train(make_model(), loader, log)",
        "finally: save()",
    ]
    process = run_script(tmp_path, body, "--fail-above", "0.001", "train.py", "--every", "epoch")
    assert (process.returncode, process.stderr) == (1, "")
    assert (tmp_path / "checkpoint").read_text() == "trained"
    assert (tmp_path / "log").read_text() == "iteration\n" * 8
    (location,) = read_results(tmp_path)["cuts"][0]["locations"]
    assert (location["path"], location["source"]) == ("train.py", "hidden = hidden.detach()")


def test_every_runs_module_to_its_end(tmp_path):
    body = ["train(make_model(), make_batches(0))", "print('finished')"]
    process = run_script(tmp_path, body, "--every", "4", "--iterations", "3", "-m", "train")
    assert (process.returncode, "finished" in process.stdout) == (0, True)
    assert [point["first_iteration"] for point in read_results(tmp_path)["history"]] == [0, 4, 8]
    assert (tmp_path / "tbp-run" / "figures" / "report-history.svg").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", 'train.py", line 23, in <module>\n    1 / 0'),
        ("make_model()", "never called backward"),
    ],
)
def test_script_without_result_exits_2(tmp_path, line, cause):
    process = run_script(tmp_path, [line], "train.py")
    assert (process.returncode, cause in process.stderr) == (2, True), process.stderr
    assert not (tmp_path / "tbp-run").exists()


def test_example_prints_one_screen(tmp_path):
    process = run_script(tmp_path, ["pass"], "--start", "20", str(EXAMPLE), "--chunk", "6")
    lines = process.stdout.splitlines()
    assert (process.returncode, len(lines) <= 25, max(map(len, lines)) <= 100) == (0, True, True)
    assert list(read_results(tmp_path)["modules"]) == ["embedding", "lstm", "readout"]


TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"


def test_distributed_gradient_is_averaged_and_reported_once(tmp_path):
    setup = "batches = torch.cat([make_batches(0), make_batches(1)], 2)"
    run_script(tmp_path, [setup, "train(make_model(), batches)"], "train.py")
    expected = read_results(tmp_path)
    body = [
        "torch.distributed.init_process_group('gloo')",
        "model = nn.parallel.DistributedDataParallel(make_model())",
        "train(model, make_batches(torch.distributed.get_rank()))",
    ]
    process = run_script(tmp_path, body, "train.py", launcher=TORCHRUN)
    assert (process.returncode, process.stdout.count("Wrote")) == (0, 1), process.stderr
    actual = read_results(tmp_path)
    assert actual["process_count"] == 2
    assert actual["overall"] == pytest.approx(expected["overall"])
    assert actual["lengths"][1]["error"] == pytest.approx(expected["lengths"][1]["error"])


def test_fsdp_is_rejected_by_name(tmp_path):
    body = [
        "store = torch.distributed.HashStore()",
        "torch.distributed.init_process_group('gloo', store=store, rank=0, world_size=1)",
        "from torch.distributed.fsdp import fully_shard",
        "model = fully_shard(nn.Linear(3, 3))",
        "for inputs in make_batches(0): model(inputs.float()).sum().backward()",
    ]
    process = run_script(tmp_path, body, "train.py")
    assert (process.returncode, "cannot follow FSDP" in process.stderr) == (2, True), process.stderr
