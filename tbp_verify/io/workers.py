"""Map a function over items in local worker processes or on a Dask cluster."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from operator import call
from pickle import PicklingError
from typing import Any

import cloudpickle
import joblib
from joblib.externals.loky import get_reusable_executor
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import LokyBackend
from threadpoolctl import ThreadpoolController
lazy import distributed

from tbp_verify.backends.registry import iter_loaded_backends
from tbp_verify.core.errors import InputError
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.progress import track_progress
from tbp_verify.io import user_code

type _Function = Callable[[Any], Any]
type _LazyMap = Callable[[_Function, Sequence[Any]], Iterator[Any]]

_MAX_DEFAULT_JOBS = 4
_DEQUEUE_TIMEOUT = 2  # seconds; tasks stay queued for longer only while all workers are busy
_NO_WORKERS_TIMEOUT = 10  # seconds; long enough for Dask to restart a worker


@contextmanager
def start_workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Mapper]:
    """Provide a mapper that runs in worker processes and shows a progress bar.

    Args:
        jobs: The number of local processes. The default is the core count, up to 4.
        scheduler: The address of a Dask scheduler to use in place of local processes.

    Yields:
        The mapper. Its function may be a closure, or come from a notebook or a user's file. It
        raises `ChildProcessError` if the workers die.
    """
    jobs = jobs or min(joblib.cpu_count(), _MAX_DEFAULT_JOBS)
    with ExitStack() as stack:
        stack.enter_context(_limit_threads())
        if scheduler:
            lazy_map = stack.enter_context(_connect_to_cluster(scheduler))
        else:
            lazy_map = stack.enter_context(_start_processes(jobs)) if jobs > 1 else _map_serially

        def map_items(function: _Function, items: Sequence[Any], label: str) -> list[Any]:
            return list(track_progress(lazy_map(function, items), label, len(items)))

        yield map_items


def _limit_threads() -> Any:
    """Limit BLAS to one thread, because its rounding depends on the thread count."""
    return _get_threadpool_controller(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> Any:
    """Return a controller for the loaded libraries. Any import invalidates the cached one."""
    return ThreadpoolController()


def _call_single_threaded(function: _Function, item: Any) -> Any:
    with _limit_threads():
        return function(item)


def _map_serially(function: _Function, items: Iterable[Any]) -> Iterator[Any]:
    return (_call_single_threaded(function, item) for item in items)


def _serialize_tasks(function: _Function, items: Iterable[Any]) -> Iterator[Callable[[], Any]]:
    """Return a task for each item. A worker can unpickle it before `sys.path` has user code."""
    shared = user_code.IMPORT_DIRECTORIES, _serialize(_capture_dtypes()), _serialize(function)
    return (partial(_run_task, *shared, _serialize(item)) for item in items)


def _serialize(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:  # an object's own pickling code can raise any exception
        raise PicklingError(error) from error


def _capture_dtypes() -> list[Callable[[], None]]:
    """Return functions that set this process's default PyTorch and JAX dtypes in a worker."""
    return [*backend.capture_default_dtype() for backend in iter_loaded_backends()]


def _run_task(directories: list[str], dtype_setters: bytes, function: bytes, item: bytes) -> Any:
    sys.path[:0] = [directory for directory in directories if directory not in sys.path]
    for set_dtype in cloudpickle.loads(dtype_setters):
        set_dtype()
    return _call_single_threaded(cloudpickle.loads(function), cloudpickle.loads(item))


def _initialize_worker() -> None:
    # Ctrl-C reaches the whole process group. Only the parent handles it, and kills the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    del sys.argv[1:]  # a user's file may parse them when it is imported


class _ProcessBackend(LokyBackend):  # type: ignore[misc]
    """Avoids a crash of loky's manager thread, if it is stopped with tasks still in its queue."""

    def __init__(self) -> None:
        super().__init__(nesting_level=0, inner_max_num_threads=1, initializer=_initialize_worker)
        self._last_future: Any = None

    def submit(self, func: Any, callback: Any = None) -> Any:
        self._last_future = super().submit(func, callback)
        return self._last_future

    def abort_everything(self, ensure_ready: bool = True) -> None:
        deadline = time.monotonic() + _DEQUEUE_TIMEOUT
        while (future := self._last_future) and time.monotonic() < deadline:
            if future.running() or future.done():
                break
            time.sleep(0.001)
        super().abort_everything(ensure_ready)


@contextmanager
def _start_processes(jobs: int) -> Iterator[_LazyMap]:
    try:
        yield partial(_map_in_processes, jobs)
    finally:
        # joblib would reuse the workers, with the user's modules as they were first imported.
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _map_in_processes(jobs: int, function: _Function, items: Sequence[Any]) -> Iterator[Any]:
    """Map with joblib. After an unexpected exception, map the remaining items in this process."""
    # Each call needs its own Parallel: after a failure, one would run leftover tasks in the next.
    parallel = joblib.Parallel(jobs, _ProcessBackend(), return_as="generator", batch_size=1)
    done_count = 0
    try:
        for result in parallel(map(joblib.delayed(call), _serialize_tasks(function, items))):
            yield result
            done_count += 1
    except TerminatedWorkerError as error:
        raise ChildProcessError(
            "a worker process was killed, perhaps for lack of memory; lower --jobs or --examples"
        ) from error
    except InputError, MemoryError:
        raise
    except Exception:
        pass  # A user's code may work only in the process that defined it, or raises again below.
    yield from _map_serially(function, items[done_count:])


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[_LazyMap]:
    try:
        client = distributed.Client(address, timeout=5, set_as_default=False)
    except ImportError as error:
        raise InputError("--scheduler needs Dask: install tbp-verify's [dask] extra") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with ExitStack() as stack:
        # The client logs a traceback when it loses its scheduler; our error is one line.
        logger = logging.getLogger("distributed.client")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(client)
        if not client.nthreads():
            raise InputError(f"the Dask scheduler at {address} has no workers; start one")
        yield partial(_map_on_cluster, client, address)


def _map_on_cluster(
    client: Any, address: str, function: _Function, items: Sequence[Any]
) -> Iterator[Any]:
    """Map with Dask's client, because joblib's Dask backend hangs if the cluster shuts down."""
    try:
        for future in client.map(call, list(_serialize_tasks(function, items)), pure=False):
            yield _wait_for_result(client, future)
    except (PicklingError, ImportError) as error:
        raise InputError(
            f"the workers of the Dask scheduler at {address} cannot load this work ({error}); "
            "give them the same packages and files, or omit --scheduler"
        ) from error
    except (
        ConnectionError,
        distributed.CancelledError,
        distributed.KilledWorker,
        distributed.comm.CommClosedError,
    ) as error:
        raise ChildProcessError(
            f"the Dask cluster at {address} lost its workers or scheduler, so there is no result"
        ) from error


def _wait_for_result(client: Any, future: Any) -> Any:
    """Return the future's result. Dask itself waits indefinitely while it has no workers."""
    last_worker_time = time.monotonic()
    while time.monotonic() - last_worker_time < _NO_WORKERS_TIMEOUT:
        with suppress(TimeoutError):
            return future.result(timeout=1)
        if client.status == "running" and client.nthreads():
            last_worker_time = time.monotonic()
    raise ConnectionError("the cluster has no workers")
