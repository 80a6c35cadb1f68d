"""A mapper keeps the order of its items, and stops its workers cleanly."""

import os
import threading
import time

import psutil
import pytest
from joblib.parallel import LokyBackend

from tbp_verify.io.workers import start_workers


@pytest.fixture
def mapper():
    with start_workers(2) as mapper:
        yield mapper


def test_closure_runs_in_workers_and_keeps_order(mapper):
    shift = 5
    results = mapper(lambda x: (x + shift, os.getpid()), range(20), "")
    assert [value for value, _ in results] == list(range(5, 25))
    assert os.getpid() not in {pid for _, pid in results}


def test_failure_in_workers_falls_back_to_parent_process(mapper):
    lock, parent = threading.Lock(), os.getpid()
    assert mapper(lambda x: lock.locked() + x, [1, 2], "") == [1, 2]
    assert mapper(lambda x: x / (x < 3 or os.getpid() == parent), range(30), "") == list(range(30))
    assert parent not in mapper(lambda _: os.getpid(), range(4), "")


def test_exception_in_function_propagates(mapper):
    with pytest.raises(ZeroDivisionError):
        mapper(lambda x: 1 / x, [1, 0, 2], "")


def test_workers_do_not_outlive_their_context():
    with start_workers(2) as mapper:
        pids = mapper(lambda _: os.getpid(), range(4), "")
    assert not any(map(psutil.pid_exists, pids))


def test_interrupt_with_queued_tasks_does_not_crash_executor_thread(monkeypatch):
    class SlowToUnpickle:  # blocks the executor's thread, so that later tasks stay in its queue
        def __reduce__(self):
            return time.sleep, (1,)

    class SlowToPickle:  # delays the last tasks until the first result has arrived
        def __reduce__(self):
            time.sleep(0.2)
            return int, ()

    def raise_interrupt(_):
        raise KeyboardInterrupt

    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with start_workers(2) as mapper:
        mapper(abs, range(8), "")  # starts the processes
        monkeypatch.setattr(LokyBackend, "retrieval_context", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            mapper(lambda _: SlowToUnpickle(), [0, 0, SlowToPickle(), 0], "")
    assert not crashes
