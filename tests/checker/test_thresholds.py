"""Each threshold has a case on either side, whose outcome changes if it is scaled by 30."""

import numpy as np
import pytest
from autograd.extend import defvjp, primitive

import tbp_verify as tv
from tbp_verify.checker import thresholds

XS = np.array([[1.0, 0.5], [0.75, -1.0]])
FLOAT16_EPSILON = float(np.finfo(np.float16).eps)


def sample_noise(w):
    """Return noise of order 1 that is a deterministic function of `w`."""
    return np.random.default_rng(np.array(w, float).view(np.uint64).ravel().tolist()).normal()


def check_sines(
    noise=0.0, modify=lambda grads, p: grads, b_scale=1.0, dtype=float, frequency=1, **options
):
    """Check two blocks, the second scaled by `b_scale`, with `modify` applied to the gradient."""

    def fn(p, xs):
        a, b = (frequency * xs.astype(float) * p[name] for name in "ab")
        loss = np.sin(a).sum() + b_scale * np.sin(b).sum() + noise * sample_noise([p["a"], p["b"]])
        grads = {
            "a": frequency * (xs * np.cos(a)).sum(0),
            "b": b_scale * frequency * (xs * np.cos(b)).sum(0),
        }
        return loss, modify(grads, p)

    params = {"a": np.array([0.25, 0.5], dtype), "b": np.array([0.5, -0.25], dtype)}
    return tv.check(fn, params, (XS.astype(float),), fresh=False, **options)


def scale_block(factor, only_dtype=None):
    def scale_gradient(grads, p):
        return grads | {"a": grads["a"] * (factor if only_dtype in (None, p["a"].dtype) else 1)}

    return scale_gradient


def add_error_to_all_blocks(error):
    return lambda grads, p: {k: v * (1 + error * (1 + p["a"] ** 2)) for k, v in grads.items()}


def add_jitter(ulps):
    rng = np.random.default_rng(0)
    return lambda grads, p: grads | {"b": grads["b"] + ulps * 2e-16 * rng.choice([-1, 1], 2)}


def add_orthogonal_error(error):
    """Add an error orthogonal to the gradient of a, which a check of its scale would miss."""
    return lambda grads, p: grads | {"a": grads["a"] + error * grads["a"][::-1] * [1, -1]}


def count_calls(modify=lambda grads, p: grads, **options):
    calls = []
    check_sines(modify=lambda grads, p: calls.append(1) or modify(grads, p), **options)
    return len(calls)


def check_window(decay, expect, noise=0.0):
    """Check window:1 for h[t] = decay h[t-1] + w x[t], whose loss is the sum of h."""

    def step(w, h, x):
        return (h := decay * h + w * x), h.sum()

    def fn(w, xs):
        loss = sum((decay**lag * w * xs[: len(xs) - lag]).sum() for lag in range(len(xs)))
        return loss + noise * len(xs) * sample_noise(w), xs.sum(0)

    def noisy_step(w, h, x):
        h, loss = step(w, h, x)
        return h, loss + noise * sample_noise(w)

    return tv.check(
        fn, np.ones(2), (np.ones((2, 2)),), expect, noisy_step, np.zeros(2), fresh=False
    )


def gradcheck_noisy_sine(noise):
    sine = primitive(lambda x: np.sin(x) + noise * sample_noise(x))
    defvjp(sine, lambda _, x: lambda upstream: upstream * np.cos(x))
    return tv.gradcheck(sine, np.array([0.25, 0.5]))


# For each threshold: a predicate that fails if it is lowered, and one that fails if it is raised.
PREDICATES = {
    "ROUNDING_FLOOR": (
        lambda: check_sines(modify=scale_block(1 + 2e-7)).status == "pass",
        lambda: check_sines(modify=scale_block(1 + 5e-6)).status == "fail",
    ),
    "JOINT_RESOLUTION": (
        lambda: count_calls() == count_calls(b_scale=0.03),
        lambda: check_sines(b_scale=3e-3).resolution < 1.5e-6,
    ),
    "ERROR_BOUND_SIGMAS": (
        lambda: all(check_sines(1e-5, seed=seed).status != "fail" for seed in range(3)),
        lambda: check_sines(1e-5, scale_block(1.002)).status == "fail",
    ),
    "MIN_SIGNAL_TO_NOISE": (
        lambda: check_window(6e-6, "window:1").status == "inconclusive",
        lambda: check_window(2e-4, "window:1").status == "pass",
    ),
    "CANCELLATION_FACTOR": (
        lambda: all(
            check_sines(modify=add_orthogonal_error(4e-7), seed=n).right["a"] > 4e-6
            for n in range(10)
        ),
        lambda: (
            check_sines(modify=add_orthogonal_error(4e-7)).resolution < 9e-5
            and count_calls(add_orthogonal_error(4e-7)) < 100
        ),
    ),
    "MIN_RMS_TO_NOISE": (
        lambda: count_calls(noise=1e-3) < 2000,
        lambda: check_sines(3e-3, add_orthogonal_error(0.03), resolution=0.02).status == "fail",
    ),
    "RESOLUTION": (
        lambda: check_sines(1e-6).status == "pass",
        lambda: check_sines(5e-5).signatures == ("noise",),
    ),
    "GRADCHECK_RESOLUTION": (
        lambda: gradcheck_noisy_sine(1e-5).status == "pass",
        lambda: gradcheck_noisy_sine(2e-4).signatures == ("noise",),
    ),
    "HALF_PRECISION_RESOLUTION_ULPS": (
        lambda: check_sines(1e-4, dtype=np.float16).status == "pass",
        lambda: check_sines(1.5e-2, dtype=np.float16).signatures == ("noise",),
    ),
    "SUMMATION_ULPS": (
        lambda: check_sines(modify=add_jitter(10), b_scale=1e-10).signatures != ("random",),
        lambda: check_sines(modify=add_jitter(1000), b_scale=1e-10).signatures == ("random",),
    ),
    "DTYPE_ROUNDING_ULPS": (
        lambda: (
            check_sines(
                modify=scale_block(1 + 3 * FLOAT16_EPSILON, np.float16), dtype=np.float16
            ).status
            == "pass"
        ),
        lambda: (
            check_sines(
                modify=scale_block(1 + 40 * FLOAT16_EPSILON, np.float16), dtype=np.float16
            ).status
            == "fail"
        ),
    ),
    "MAX_USABLE_ERROR": (
        lambda: bool(
            check_sines(modify=scale_block(1.05, np.float16), dtype=np.float16, frequency=3000)
        ),
        lambda: (
            not check_sines(modify=scale_block(1.6, np.float16), dtype=np.float16, frequency=3000)
        ),
    ),
    "FLOAT64_NOISE": (
        lambda: "float64" in str(check_sines(1e-11, dtype=np.float32)),
        lambda: "float64" not in str(check_sines(5e-10, dtype=np.float32)),
    ),
    "EPSILON_GUARD_ERROR": (
        lambda: check_sines(modify=add_error_to_all_blocks(2e-6)).status == "inconclusive",
        lambda: check_sines(modify=add_error_to_all_blocks(1e-4)).status == "fail",
    ),
    "MAX_UNEXPLAINED_FRACTION": (
        lambda: check_sines(modify=scale_block(1.0001)).factor == 1.0001,
        lambda: check_sines(modify=scale_block(1.000005)).factor is None,
    ),
    "MATCH_TOLERANCE": (
        lambda: check_window(0.5, "full", noise=1e-5).computes == "window:1",
        lambda: check_window(0.5, "full", noise=1e-3).computes is None,
    ),
}


def test_every_threshold_has_predicates():
    assert set(PREDICATES) == {name for name in vars(thresholds) if name.isupper()}


@pytest.mark.parametrize(("side", "factor"), [(0, 1 / 30), (1, 30)], ids=["lower", "higher"])
@pytest.mark.parametrize("name", PREDICATES)
def test_scaling_threshold_changes_outcome(name, side, factor, monkeypatch):
    predicate = PREDICATES[name][side]
    assert predicate()
    monkeypatch.setattr(thresholds, name, factor * getattr(thresholds, name))
    assert not predicate()
