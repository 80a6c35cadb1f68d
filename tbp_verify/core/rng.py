"""Random generators that are independent of a case's data, even when they share its seed."""

import zlib

import numpy as np

from tbp_verify.core.arrays import validate_integer


def create_rng(seed: int, purpose: str) -> np.random.Generator:
    """Return a generator that is derived from `seed` and unique to the key `purpose`."""
    # Weights and data often come from `default_rng(seed)`, which `default_rng([seed, 0])` repeats.
    # A direction drawn from either would equal the weights.
    seed, key = validate_integer(seed, "seed", minimum=0), zlib.crc32(purpose.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[key]))
