"""Small files for `tbp-verify measure`, loaded as the command loads them."""

import numpy as np

import tbp_verify as tv
from tbp_verify.cli.measure import measure
from tbp_verify.io.inputs import FileOptions

RNG = np.random.default_rng(0)
X, Y, SIGNAL = (RNG.normal(size=(6, 5, units)) for units in (3, 2, 4))
LABELS = RNG.integers(2, size=(6, 5))
HEAD = {"head.weight": RNG.normal(size=(2, 4)), "head.bias": RNG.normal(size=2)}


def load_files(weights, options="--time-first", **arrays):
    np.savez("w.npz", **weights)
    arguments = ["w.npz", *options.split()]
    for name, array in ({"data": X} | arrays).items():
        np.save(f"{name}.npy", array)
        arguments += [f"--{name}", f"{name}.npy"]
    params = measure.make_context("measure", arguments).params
    file_options = FileOptions(**{name: params[name] for name in FileOptions.__dataclass_fields__})
    return file_options.load_batches()


def compute_gradient(*arguments, **arrays):
    _, batches, _ = load_files(*arguments, **arrays)
    return sum(np.concatenate([*tv.gradient(case).values()], None) for case in batches)
