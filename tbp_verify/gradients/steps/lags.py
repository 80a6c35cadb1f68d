"""The gradient of a recording by lag, with all losses' cotangents propagated together."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

from tbp_verify.backends.autodiff import BatchedVjp
from tbp_verify.backends.protocol import Arrays
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.steps.recorded_pass import (
    EXACT_FACTOR,
    BoundaryTransform,
    RecordedPass,
    add_arrays,
    keep_cotangents,
    scale_arrays,
)

# Batching over time costs about this many plain passes to set up.
_MIN_BATCHED_COUNT = 4


class LagSplitter:
    """Splits a gradient by lag, with the segments batched if the backend can do so exactly."""

    def __init__(self, recorded: RecordedPass) -> None:
        self._recorded = recorded

    def split_by_lag(
        self,
        lag_count: int,
        transform: BoundaryTransform = keep_cotangents,
        starts: Sequence[int] = (),
    ) -> Iterator[Blocks]:
        """Yield the terms of the gradient that go back 0, 1, … segments.

        `starts` holds the earliest segment that each loss may reach.
        """
        recorded = self._recorded
        batched = self._batched_vjp if lag_count >= _MIN_BATCHED_COUNT else None
        compute_vjps = batched or partial(recorded.autodiff.compute_step_vjps, recorded.segments)
        gradient, cotangents = recorded.recording.direct_gradient, recorded.loss_cotangents
        for lag in range(min(lag_count, len(recorded.segments))):
            with recorded.backward_context():
                if lag:
                    gradient, cotangents = compute_vjps([*cotangents[1:], {}])
                cotangents = [transform(index, entry) for index, entry in enumerate(cotangents)]
                for index, start in enumerate(starts[lag:]):
                    if start > 0 and index <= start:
                        cotangents[index] = {}
                # A loss that reaches the first step reaches the initial state too.
                initial_vjp = recorded.recording.initial_record.compute_vjp(cotangents[0])
            yield recorded.sum_to_numpy(gradient, initial_vjp.gradient)

    @cached_property
    def _batched_vjp(self) -> BatchedVjp | None:
        """Batches all segments but the first and the last, whose shapes may differ."""
        autodiff, runner = self._recorded.autodiff, self._recorded.runner
        segments = self._recorded.segments
        if len(inner := segments[1:-1]) < _MIN_BATCHED_COUNT:
            return None
        with runner.forward_context():
            data = [runner.data.get_segment(index) for index in range(1, len(segments) - 1)]
            compute_inner_vjps = autodiff.make_batched_vjp(runner.step, inner, data)
        if compute_inner_vjps is None:
            return None

        def compute_vjps(cotangents: Sequence[Arrays]) -> tuple[Arrays, list[Arrays]]:
            outer_gradient, (first, last) = autodiff.compute_step_vjps(
                [segments[0], segments[-1]], [cotangents[0], cotangents[-1]]
            )
            inner_gradient, inner_cotangents = compute_inner_vjps(cotangents[1:-1])
            return add_arrays(inner_gradient, outer_gradient), [first, *inner_cotangents, last]

        with suppress(InputError):  # a checkpoint, for example, cannot be recomputed outside vmap
            return compute_vjps if self._reproduces_full_gradient(compute_vjps) else None
        return None

    def _reproduces_full_gradient(self, compute_vjps: BatchedVjp) -> bool:
        recorded = self._recorded
        with recorded.backward_context():
            cotangents = [scale_arrays(entry, EXACT_FACTOR) for entry in recorded.full_cotangents]
            gradient, _ = compute_vjps([*cotangents[1:], {}])
            initial_vjp = recorded.recording.initial_record.compute_vjp(cotangents[0])
        actual = recorded.sum_to_numpy(gradient, initial_vjp.gradient)
        return recorded.is_scaled_full(actual, recorded.epsilon**0.5)
