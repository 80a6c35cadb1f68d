"""Running commands on a Dask cluster."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import assert_input_error_exit, read_results, run_command
from distributed import LocalCluster

from tbp_verify import InputError
from tbp_verify.io.user_code import load_object
from tbp_verify.io.workers import start_workers

CLUSTER_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def scheduler():
    with LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize(
    "command", [("report", "--examples", 60), ("audit", "--quick")], ids=["report", "audit"]
)
def test_results_are_independent_of_parallelism(scheduler, tmp_path, command):
    outputs = []
    for index, option in enumerate([("--jobs", 1), ("--jobs", 2), ("--scheduler", scheduler)]):
        process = run_command(*command, *option, "--out", tmp_path / str(index))
        assert process.returncode == 0, process.stderr
        outputs.append(read_results(tmp_path / str(index), command[0]))
    assert outputs[0] == outputs[1] == outputs[2]


def test_unreachable_scheduler_exits_2(tmp_path):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*reserved_socket.getsockname())
        assert_input_error_exit(
            run_command("report", "--scheduler", address, "--out", tmp_path), "cannot reach"
        )


def test_user_module_and_closure_run_on_cluster(scheduler, tmp_path):
    (tmp_path / "cluster_module.py").write_text("def double_value(x): return 2 * x")
    double_value = load_object(f"{tmp_path}/cluster_module.py:double_value")
    with start_workers(scheduler=scheduler) as mapper:
        assert mapper(lambda x: double_value(x) + 1, [1, 2], "") == [3, 5]
        with pytest.raises(InputError, match="cannot load this work"):
            mapper(str, [threading.Lock()], "")


@pytest.mark.parametrize(
    "shut_down", [lambda cluster: cluster.scale(0), LocalCluster.close], ids=["workers", "all"]
)
def test_cluster_shutdown_exits_2_and_writes_nothing(tmp_path, shut_down):
    with LocalCluster(n_workers=1, **CLUSTER_OPTIONS) as cluster, ThreadPoolExecutor(1) as executor:
        arguments = ("--examples", 3000, "--scheduler", cluster.scheduler_address)
        future = executor.submit(run_command, "report", *arguments, "--out", tmp_path / "out")
        while not cluster.scheduler.tasks:
            assert not future.done(), future.result().stderr
            time.sleep(0.05)
        shut_down(cluster)
        assert_input_error_exit(future.result(), "lost its workers")
    assert not list(tmp_path.iterdir())
