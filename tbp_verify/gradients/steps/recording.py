"""One forward pass of a user's step: each segment's graph, and the gradient of each loss in it."""

from collections.abc import Collection
from typing import Any

import psutil

from tbp_verify.backends.autodiff import StepRecord, VjpResult
from tbp_verify.backends.protocol import Arrays
from tbp_verify.backends.randomness import RandomState
from tbp_verify.backends.user_errors import make_hidden_state_error, wrap_user_errors
from tbp_verify.core import limits
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.steps.runner import StepRunner

# The first segments also allocate for imports and compilation, so they do not predict the rest.
_WARM_UP_SEGMENT_COUNT = 3
_MIN_GROWTH_BYTES = 64e6  # below this, allocator noise dominates
_HEADROOM_FACTOR = 1.3  # for the cotangents of the backward passes


class Recording:
    """One forward pass. It must be created inside `runner.forward_context()`.

    Attributes:
        initial_record: The record of the initial state.
        segments: The record of each segment.
        direct_gradient: The gradient of all losses within their own segments.
        loss_cotangents: For each segment, the cotangents of its input state from its own loss.
        random_states: The random state before each segment in `probe_indices`.
        graph: The leaf arrays that the graphs use, and since when.
    """

    def __init__(self, runner: StepRunner, probe_indices: Collection[int] = ()) -> None:
        self.segments: list[StepRecord] = []
        self.direct_gradient: Arrays = {}
        self.loss_cotangents: list[Arrays] = []
        self.random_states: dict[int, RandomState] = {}
        autodiff, records = runner.autodiff, runner.run_segments()
        memory_monitor, has_loss = _MemoryMonitor(runner.data.segment_count), False
        self.graph, shared_nodes = autodiff.inspector_class(), set[Any]()
        self.initial_record = next(records)
        self.graph.inspect_record(self.initial_record, shared_nodes)
        for index in range(runner.data.segment_count):
            if index in probe_indices:
                self.random_states[index] = runner.get_random_state()
            record = next(records)
            if self.graph.inspect_record(record, shared_nodes):
                evidence = "its graph includes an earlier step's"
                raise make_hidden_state_error(evidence, autodiff.find_changed_attributes())
            with wrap_user_errors("the backward pass of step"):
                loss_vjp = record.compute_loss_vjp()
            has_loss |= loss_vjp is not None
            gradient, cotangents = loss_vjp or VjpResult({}, {})
            autodiff.accumulate_gradient(self.direct_gradient, gradient)
            self.loss_cotangents.append(cotangents)
            self.segments.append(record)
            memory_monitor.check_projected_usage(index + 1)
        self.final_random_state = runner.get_random_state()
        self.draws = runner.initial_random_state.find_draws()
        if not has_loss:
            raise InputError(
                "no loss that step returns has a gradient; return the tensor itself, without "
                ".item(), .detach() or no_grad"
            )


class _MemoryMonitor:
    """Stops a pass as soon as its memory growth shows that the remaining segments will not fit."""

    def __init__(self, segment_count: int) -> None:
        self._segment_count, self._process = segment_count, psutil.Process()
        self._baseline_count = self._baseline_bytes = 0
        self._next_check_count = _WARM_UP_SEGMENT_COUNT

    def check_projected_usage(self, completed_count: int) -> None:
        if completed_count < self._next_check_count:
            return
        self._next_check_count = completed_count + 1 + completed_count // 8
        used_bytes = self._process.memory_info().rss
        if self._baseline_count:
            if (growth := used_bytes - self._baseline_bytes) < _MIN_GROWTH_BYTES:
                return
            bytes_per_segment = _HEADROOM_FACTOR * growth / (completed_count - self._baseline_count)
            limits.check_resource_limits(
                "keeping the graph of every step",
                float_count=bytes_per_segment * (self._segment_count - completed_count) / 8,
                sizes_to_reduce=(
                    "the sequence or the batch, or pass every= to run several steps in one call"
                ),
            )
        self._baseline_count, self._baseline_bytes = completed_count, used_bytes
