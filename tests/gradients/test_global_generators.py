"""Global generators are seeded for a rule, and their state is restored afterwards."""

import random

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv

CASE = tv.Recipe("rnn", steps=4, hidden=2).case()


def add_global_noise(case, rng):
    return {name: block * random.gauss(1, 1) for name, block in tv.gradient(case).items()}


def test_seed_determines_global_rng_samples():
    before = random.getstate()
    errors = [tv.compare(CASE, add_global_noise, seed=seed).error for seed in (0, 0, 1)]
    noises = [tv.bias(CASE, add_global_noise, draws=5, seed=seed).noise for seed in (0, 0, 1)]
    for first, repeated, other in (errors, noises):
        assert 0 < first == repeated != other
    assert random.getstate() == before


def test_rule_that_calls_random_step_reproduces_case_samples():
    def step(w, h, x):
        h = anp.tanh(w * h * random.random() + x)
        return h, h.sum()

    def compute_bptt(case, rng):
        def compute_loss(w):
            h, total = case.state, 0
            for x in case.data[0]:
                h, loss = step(w, h, x)
                total = total + loss
            return total

        return autograd.grad(compute_loss)(case.params)

    tv.assert_aligned(tv.unroll(step, np.ones(2), np.ones(2), np.ones((5, 2))), compute_bptt)


@pytest.mark.parametrize("seed", range(3))
def test_rule_streams_differ_from_user_streams_with_same_seed(seed):
    samples = []

    def record_samples(case, rng):
        samples.extend([rng.random(), random.random(), np.random.random()])  # noqa: NPY002
        return case.params

    tv.compare(CASE, record_samples, seed=seed)
    tv.bias(CASE, record_samples, draws=2, seed=seed)
    user_rngs = [np.random.default_rng([seed, n]) for n in range(8)]
    user_rngs += [
        *np.random.default_rng(seed).spawn(8),
        np.random.RandomState(seed),
        random.Random(seed),
    ]
    assert len(set(samples)) >= 6
    assert set(samples).isdisjoint(rng.random() for rng in user_rngs for _ in range(4))


def test_forward_gradient_error_matches_parameter_count():
    """For a Gaussian direction in n dimensions, the mean squared relative error is n + 1."""

    def compute_forward_gradient(case, rng):
        full = tv.gradient(case)
        direction = {name: rng.normal(size=block.shape) for name, block in case.params.items()}
        derivative = sum(np.vdot(full[name], direction[name]) for name in full)
        return {name: derivative * direction[name] for name in full}

    errors = []
    for seed in range(300):  # one seed for the case and the rule, as in a report
        result = tv.compare(tv.Recipe("rnn", seed=seed).case(), compute_forward_gradient, seed=seed)
        errors.append(result.over(*result.full).error)
    parameter_count = sum(block.size for block in result.full.values())
    assert np.mean(np.square(errors)) == pytest.approx(parameter_count + 1, rel=0.25)


def make_random_case(sample):
    def step(w, h, x):
        h = anp.tanh(w * h * sample() + x)
        return h, h.sum()

    return tv.unroll(step, np.ones(2), np.ones(2), np.ones((3, 2)))


def test_rule_may_not_share_global_rng_with_random_step():
    result = tv.bias(make_random_case(np.random.random), add_global_noise, draws=100)
    assert not result.detected
    assert result.noise == pytest.approx(1, rel=0.25)
    before = random.getstate()
    for analysis in (tv.bias, tv.compare):
        with pytest.raises(tv.InputError, match=r"'add_global_noise'.*generator.*rng"):
            analysis(make_random_case(random.random), add_global_noise)
    assert random.getstate() == before
