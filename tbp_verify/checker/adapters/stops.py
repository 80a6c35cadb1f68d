"""`tv.stop` without autodiff: records the stopped values, and replays them in perturbed runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

from tbp_verify.backends.arrays import copy_detached
from tbp_verify.backends.registry import configure_backends, get_backend
from tbp_verify.backends.stop_gradient import override_stop


class StopTape:
    """The stopped values of one run, by step and in the order of the calls."""

    def __init__(self) -> None:
        self.values: defaultdict[int, list[Any]] = defaultdict(list)
        self._step = self._position = 0

    def seek_step(self, step: int) -> None:
        """Move to the first value of `step`."""
        self._step, self._position = step, 0

    def record_value(self, value: Any) -> Any:
        """Store a copy of `value`, and return `value`."""
        self.values[self._step].append(copy_detached(value))
        return value

    def replay_value(self, _: Any) -> Any:
        """Return a copy of the next recorded value."""
        if self._position == len(self.values[self._step]):
            raise RuntimeError(
                "the number of tv.stop calls in a step must not depend on the weights"
            )
        self._position += 1
        return copy_detached(self.values[self._step][self._position - 1])


@contextmanager
def intercept_stops(function: Callable[[Any], Any]) -> Iterator[None]:
    """Temporarily make `tv.stop` apply `function` to the concrete value of each leaf."""
    with (
        override_stop(lambda value: get_backend(value).apply_untraced(function, value)),
        # Compiled code would call `stop` only once, while it is traced.
        configure_backends(methodcaller("disable_jit")),
    ):
        yield
