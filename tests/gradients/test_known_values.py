"""Comparisons with values that were computed independently of this package."""

import json
from pathlib import Path

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.gradients.reference import compute_complex_step_derivative

PYTORCH = json.loads((Path(__file__).parents[1] / "data/pytorch_gradients.json").read_text())


@pytest.mark.parametrize(
    ("stored", "rule"),
    [
        pytest.param(stored, rule, id=f"{stored['model']}-{rule}")
        for stored in PYTORCH["cases"]
        for rule in stored["gradients"]
    ],
)
def test_implementations_match_stored_pytorch_gradients(stored, rule):
    case = tv.Case(stored["model"], stored["params"], stored["inputs"], stored["targets"])
    expected = {name: np.array(block) for name, block in stored["gradients"][rule].items()}
    gradients = [
        tv.gradient(case, rule),
        tv.compare(case, rule).truncated,
        tv.reference_gradient(case, rule),
    ]
    if (stored["model"], rule) == ("tbp-lstm", "tbp"):
        gradients.append(tv.trace_gradient(case))
    for gradient in gradients:
        assert gradient.keys() == expected.keys()
        for name, block in expected.items():
            np.testing.assert_allclose(gradient[name], block, rtol=1e-10, strict=True)

    rng = np.random.default_rng(0)
    direction = {name: rng.normal(size=block.shape) for name, block in expected.items()}
    derivative = flatten_blocks(expected, expected) @ flatten_blocks(direction, expected)
    assert compute_complex_step_derivative(case, rule, direction) == pytest.approx(
        derivative, rel=1e-10
    )


@pytest.fixture(scope="module")
def influence_balancing():
    """Tallec and Ollivier's s(t+1) = A s(t) + θv, with the last s₀ as the loss."""
    units, steps = 23, 200
    model = tv.Model("balance", [tv.Stage([tv.Gate("s", "identity", ["s", "x"])], ["s"])])
    v = np.where(np.arange(units) < 10, 1, -1)
    params = {"s.s": (np.eye(units) + np.eye(units, k=1)) / 2, "s.x": v[:, None]}
    signal = np.zeros((steps, units))
    signal[-1, 0] = 1
    return tv.Case(model, params, np.ones((steps, 1)), signals={"s": signal})


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("window:1", 1),
        ("window:10", 10),
        ("window:20", 16.476),
        ("window:40", 0.566),
        ("window:50", -4.753),
        ("full", -6),
    ],
)
def test_influence_balancing(influence_balancing, rule, expected):
    theta_derivative = np.vdot(
        tv.gradient(influence_balancing, rule)["s.x"], influence_balancing.params["s.x"]
    )
    assert theta_derivative == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("gain", "forget_bias", "error", "cosine"),
    [
        (0.3, 0, 0.12, 0.995),
        (0.3, 3, 0.51, 0.87),
        (1, 0, 0.30, 0.96),
        (1, 3, 0.93, 0.55),
        (4, 0, 0.89, 0.56),
        (4, 3, 1.01, 0.18),
    ],
)
def test_independent_medians_lie_within_sampled_quantiles(gain, forget_bias, error, cosine):
    comparisons = []
    for seed in range(60):
        case = tv.Recipe(forget_bias=forget_bias, seed=seed).case()
        # The independent runs scaled every matrix by the gain; a recipe scales only the edges.
        scaled = {name: gain * block for name, block in case.params.items() if block.ndim == 2}
        comparisons.append(tv.compare(case.replace(params=case.params | scaled)))
    # Each expected value is a median of 12 samples, which rarely lies outside these quantiles.
    low, high = np.quantile(
        [(comparison.error, comparison.cosine) for comparison in comparisons], [0.2, 0.8], axis=0
    )
    assert low[0] < error < high[0]
    assert low[1] < cosine < high[1]


@pytest.mark.parametrize(("inputs", "outputs", "parameter_count"), [(2, 1, 93), (8, 4, 156)])
def test_lstm_1997_parameter_count_matches_paper(inputs, outputs, parameter_count):
    params = tv.Recipe("lstm-1997", hidden=4, inputs=inputs, outputs=outputs).params()
    assert sum(block.size for block in params.values()) == parameter_count


def test_lstm_1997_matches_paper_equations():
    case = tv.Recipe("lstm-1997", steps=6, hidden=4, outputs=1, bias_scale=1, mask="last").case()

    def apply_sigmoid(z):
        return 1 / (1 + np.exp(-z))

    def compute_preactivation(gate, values):
        terms = (case.params[f"{gate}.{name}"] @ value for name, value in values.items())
        return case.params[f"{gate}.bias"] + sum(terms)

    cells, previous = np.zeros(4), {"h": np.zeros(4), "i": np.zeros(2), "o": np.zeros(2)}
    for x in case.inputs[:, 0]:
        i, o, z = (
            apply_sigmoid(compute_preactivation(gate, previous | {"x": x}))
            for gate in ("input", "output", "cell")
        )
        cells = cells + np.repeat(i, 2) * (4 * z - 2)
        previous = {"h": np.repeat(o, 2) * (2 * apply_sigmoid(cells) - 1), "i": i, "o": o}
    y = apply_sigmoid(compute_preactivation("readout", {"h": previous["h"]}))
    expected = (y - case.targets[-1, 0]) * y * (1 - y) * previous["h"]
    np.testing.assert_allclose(tv.gradient(case)["readout.h"][0], expected, rtol=1e-12)
