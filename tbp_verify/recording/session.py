"""Decides which iterations of a training loop are recorded, and analyzes each window."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Any, Self
from unittest.mock import patch

import torch.distributed

from tbp_verify.backends.tracking.interception import intercept_backward
from tbp_verify.backends.tracking.tracker import Call
from tbp_verify.core.errors import InputError
from tbp_verify.recording import distributed
from tbp_verify.recording.analysis import analyze_window
from tbp_verify.recording.metrics import HistoryPoint
from tbp_verify.recording.options import AnalysisOptions
from tbp_verify.recording.result import TrainingResult
from tbp_verify.recording.window import Window


class TrainingRecording:
    """The context manager that `record_training` returns.

    Attributes:
        results: The result of each window so far.
        on_window_end: Called in every process after each analysis, with its `InputError` or None.
            By default it raises that error.
    """

    def __init__(
        self,
        start: int,
        iterations: int | None,
        every: int | None,
        callback: Callable[[TrainingResult], object] | None,
        options: AnalysisOptions,
    ) -> None:
        self._start, self._iterations, self._every = start, iterations, every
        self._callback, self._options = callback, options
        self.results: list[TrainingResult] = []
        self.on_window_end: Callable[[InputError | None], None] = _raise_if_error
        self.is_main_process = True
        self._iteration_count = 0
        self._next_start: int | None = start
        self._window: Window | None = None
        self._is_in_engine = self._is_busy = False
        self._stack = ExitStack()

    @property
    def result(self) -> TrainingResult:
        """The result of the latest window."""
        if not self.results:
            raise InputError("there is no result yet; read it after the `with` block")
        return self.results[-1]

    def wait_for_processes(self) -> None:
        """Return when every process of a distributed run has reached this call."""
        distributed.gather_union([])

    def __enter__(self) -> Self:
        self._stack.enter_context(intercept_backward(self._run_engine, self._update_window))
        if torch.distributed.is_available():
            destroy_group = torch.distributed.destroy_process_group

            def finish_and_destroy(*args: Any, **kwargs: Any) -> None:
                self._finish_last_window()  # the analysis needs the other processes
                destroy_group(*args, **kwargs)

            self._stack.enter_context(
                patch.object(torch.distributed, "destroy_process_group", finish_and_destroy)
            )
        self._update_window()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with self._stack:
            if error is not None:
                self._close_window()
                return
            self._finish_last_window()
        if not self._iteration_count:
            raise InputError(
                "the code never called backward or torch.autograd.grad, so it has no gradient to "
                "measure; only PyTorch training in this process and thread is recorded"
            )
        if self._iteration_count <= self._start:
            raise InputError(
                f"start={self._start}, but the code ended after {self._iteration_count} backward "
                "calls; start earlier"
            )

    def _run_engine(
        self,
        engine: Call,
        outputs: Any,
        cotangents: Any,
        retain_graph: bool,
        create_graph: bool,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        window, is_accumulating = self._window, kwargs["accumulate_grad"]
        if self._is_in_engine and is_accumulating and window:
            window.tracker.unsupported = "a backward call inside a custom function's backward pass"
        # A gradient penalty, or a gradient with respect to an activation, ends no iteration.
        ends_iteration = is_accumulating or (
            not create_graph and any(getattr(each, "is_leaf", False) for each in inputs)
        )
        if self._is_in_engine or self._is_busy or not ends_iteration:
            return engine(
                outputs,
                cotangents,
                retain_graph or bool(window),
                create_graph,
                inputs,
                *args,
                **kwargs,
            )
        self._iteration_count += 1
        self._is_in_engine = True
        try:
            if window is None:
                return engine(
                    outputs, cotangents, retain_graph, create_graph, inputs, *args, **kwargs
                )
            return window.run_backward(
                engine, outputs, cotangents, create_graph, inputs, *args, **kwargs
            )
        finally:
            self._is_in_engine = False

    def _update_window(self) -> None:
        if self._is_busy or self._is_in_engine:
            return
        self.is_main_process &= distributed.is_main_process()
        if window := self._window:
            try:
                window.validate_resources()
            except InputError as error:
                self._close_window()
                self.on_window_end(error)
            else:
                if window.iteration_count == self._iterations:
                    self._finish_window()
        if self._window is None and self._iteration_count == self._next_start:
            self._next_start = self._every and self._iteration_count + self._every
            self._window = Window(self._iteration_count, self._iterations)

    def _close_window(self) -> Window | None:
        window, self._window = self._window, None
        if window:
            window.close()
        return window

    def _finish_last_window(self) -> None:
        """A short window is analyzed only if it is the only one, since it is not comparable."""
        self._next_start = None
        if self._window and self._window.iteration_count and not self.results:
            self._finish_window()
        self._close_window()

    def _finish_window(self) -> None:
        window, self._is_busy = self._close_window(), True
        assert window is not None
        try:
            try:
                self._append_result(window)
            except InputError as error:
                self.on_window_end(error)
                return
            if self._callback and self.is_main_process:
                self._callback(self.result)
            self.on_window_end(None)
        finally:
            self._is_busy = False

    def _append_result(self, window: Window) -> None:
        with torch.random.fork_rng(devices=[]):  # a custom backward pass may draw numbers
            metrics = analyze_window(window, self._options)
        result = TrainingResult(metrics)
        point = HistoryPoint(result.first_iteration, result.error, result.cosine)
        earlier = self.result.metrics.history if self.results else ()
        self.results.append(TrainingResult(replace(metrics, history=(*earlier, point))))


def _raise_if_error(error: InputError | None) -> None:
    if error:
        raise error
