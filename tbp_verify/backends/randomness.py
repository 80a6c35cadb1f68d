"""Saves and restores the random generators that a user's code may draw from."""

import gc
import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import is_array
from tbp_verify.backends.protocol import GeneratorHandle
from tbp_verify.backends.registry import iter_loaded_backends


def _get_generator_types() -> tuple[type, ...]:
    return tuple(*backend.generator_types for backend in iter_loaded_backends())


def select_generators(values: Iterable[Any]) -> Iterator[GeneratorHandle]:
    """Yield a handle for each random generator among `values`."""
    generator_types = _get_generator_types()
    for value in values:
        if isinstance(value, np.random.Generator):
            attribute = value.bit_generator, "state"
            yield GeneratorHandle(partial(getattr, *attribute), partial(setattr, *attribute))
        elif isinstance(value, generator_types):
            generator: Any = value
            yield GeneratorHandle(generator.get_state, generator.set_state)
        elif type(value) is random.Random:
            yield GeneratorHandle(value.getstate, value.setstate)


def find_live_generators() -> Iterator[GeneratorHandle]:
    """Scan the heap for generators. This takes up to a second, so call it only on demand."""
    types = {np.random.Generator, random.Random, *_get_generator_types()}
    # The garbage collector sees a `torch.Generator` only as a referent.
    objects = gc.get_referents(*gc.get_objects())
    return select_generators(
        {id(value): value for value in objects if type(value) in types}.values()
    )


class GeneratorDraws(NamedTuple):
    """The state of one generator before and after a run that drew from it."""

    generator: GeneratorHandle
    start_state: Any
    end_state: Any

    @contextmanager
    def rewind_generator(self) -> Iterator[None]:
        """Temporarily set the generator to `start_state`."""
        current_state = self.generator.get_state()
        self.generator.set_state(self.start_state)
        try:
            yield
        finally:
            self.generator.set_state(current_state)

    def is_at_start_or_end(self) -> bool:
        """Return whether the generator has produced exactly these draws, or none."""
        states = map(_serialize_state, (self.start_state, self.end_state))
        return _serialize_state(self.generator.get_state()) in states


class RandomState:
    """A snapshot of Python's and each backend's global generators, and of `extra_generators`."""

    def __init__(self, extra_generators: Iterable[GeneratorHandle] = ()) -> None:
        generators = [
            GeneratorHandle(random.getstate, random.setstate),
            *[*backend.get_global_generators() for backend in iter_loaded_backends()],
            *extra_generators,
        ]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore_generators(self) -> None:
        """Set each generator to its saved state."""
        for generator, state in self._states:
            generator.set_state(state)

    def find_draws(self) -> list[GeneratorDraws]:
        """Return an entry for each generator that was drawn from or seeded since the snapshot."""
        return [
            GeneratorDraws(generator, state, current_state)
            for generator, state in self._states
            if _serialize_state(current_state := generator.get_state()) != _serialize_state(state)
        ]

    def has_advanced(self) -> bool:
        """Return whether any generator was drawn from or seeded since the snapshot."""
        return bool(self.find_draws())

    @property
    def fingerprint(self) -> bytes:
        """Bytes that are equal for equal snapshots."""
        return _serialize_state([state for _, state in self._states])


def _serialize_state(state: Any) -> bytes:
    if isinstance(state, list):
        return b"".join(map(_serialize_state, state))
    return pickle.dumps(state.tolist() if is_array(state) else state)


@contextmanager
def preserve_random_state(extra_generators: Iterable[GeneratorHandle] = ()) -> Iterator[None]:
    """On exit, undo all draws and seeds of the global generators and of `extra_generators`."""
    snapshot = RandomState(extra_generators)
    try:
        yield
    finally:
        snapshot.restore_generators()


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Temporarily seed Python's and each backend's global generators."""
    with preserve_random_state():
        random.seed(seed)
        for backend in iter_loaded_backends():
            backend.seed_global_generators(seed)
        yield
