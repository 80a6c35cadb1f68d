"""Local learning rules on models whose carries mix units or span layers."""

import numpy as np
import pytest

import tbp_verify as tv
from reports import find_line, parse_percentages, read_report_text

SOURCES = ["h", "x", "bias"]
LOCAL_RULE = "cut:r.h+u.h+h.into.rh"


def make_cho_gru(transform=lambda h: h):
    """Create a GRU whose reset gate multiplies `transform(h)`."""
    reset = tv.Stage(
        [tv.Gate("r", "sigmoid", SOURCES)], ["rh"], lambda r, h: (r * transform(h),), ["h"]
    )
    gates = [tv.Gate("u", "sigmoid", SOURCES), tv.Gate("n", "tanh", ["rh", "x", "bias"])]
    blend = tv.Stage(gates, ["h"], lambda u, n, h: (u * h + (1 - u) * n,), ["h"])
    return tv.Model("cho", [reset, blend], tv.Gate("readout", "identity", ["h"]))


def test_mixing_carry_is_kept_by_tbp_and_can_be_cut_by_name():
    model, stopped = make_cho_gru(), make_cho_gru(tv.stop)
    assert (model.carries, model.links.mixing) == (["h"], {"h.into.rh": ["n.rh"]})
    assert not stopped.links.mixing
    case = tv.Recipe(model, steps=7, batch=2, initial_state=True).case()

    def compute_stopped_gradient(case, rng):
        return tv.reference_gradient(case.replace(model=stopped), "tbp")

    tv.assert_aligned(case, compute_stopped_gradient, against=LOCAL_RULE)
    tv.assert_aligned(case, "tbp", against="cut:r.h+u.h")
    tv.assert_aligned(case, "cut:h", against="window:1")
    assert tv.compare(case, "tbp", against=LOCAL_RULE).error > 0.05
    assert list(tv.attribute(case, LOCAL_RULE).by_edge) == ["r.h", "u.h", "h.into.rh"]


def test_builtin_models_have_no_mixing_carry():
    assert not any(model.links.mixing for model in tv.MODELS.values())


def test_report_names_mixing_block_and_local_rule_error(tmp_path):
    model, sizes = make_cho_gru(), {"steps": 9, "hidden": 3, "gain": 1.0}
    tv.report(model, examples=1, out=tmp_path, settings=sizes)
    cases = (tv.Recipe(model, **sizes, seed=seed).case() for seed in range(15))
    error = np.median([tv.compare(case, LOCAL_RULE).error for case in cases])
    text = read_report_text(tmp_path)
    assert "n.rh" in find_line(text, "tbp lets the gradient")
    assert LOCAL_RULE in (finding := find_line(text, "Unit by unit"))
    assert parse_percentages(finding) == [pytest.approx(error, abs=0.0051)]
    figure_csv = (tmp_path / "figures/report-rule.csv").read_text(encoding="utf-8")
    assert '"h, through the weights n.rh",2,passes' in figure_csv


def test_eprop_with_leaky_output_equals_tbp_not_layerwise():
    def update_neurons(current, v, z):
        v = 0.8 * v + current - tv.stop(z)
        return v, (tv.stop(v) > 0.5) + (v - tv.stop(v)) / (1 + tv.stop(v) ** 2)

    neurons = tv.Stage(
        [tv.Gate("in", "identity", ["z", "x"])], ["v", "z"], update_neurons, ["v", "z"]
    )
    leaky = tv.Stage([tv.Gate("out", "identity", ["z"])], ["y"], lambda o, y: (0.9 * y + o,), ["y"])
    model = tv.Model("lif", [neurons, leaky], tv.Gate("r", "identity", ["y"]), ["out.z", "r.y"])

    def compute_eprop(case, rng):
        weights, p = np.hstack([case.params["in.z"], case.params["in.x"]]), case.params
        v, z, y = (case.state[name][0] for name in "vzy")
        trace = filtered = total = 0
        for x, target in zip(case.inputs[:, 0], case.targets[:, 0], strict=True):
            trace, v = 0.8 * trace + np.r_[z, x], 0.8 * v + weights @ np.r_[z, x] - z
            z, filtered = 1.0 * (v > 0.5), 0.9 * filtered + np.outer(1 / (1 + v**2), trace)
            y = 0.9 * y + p["out.z"] @ z
            total = total + ((p["r.y"] @ y - target) @ p["r.y"] @ p["out.z"])[:, None] * filtered
        return {"in.z": total[:, : len(z)], "in.x": total[:, len(z) :]}

    case = tv.Recipe(model, steps=12).case()
    tv.assert_aligned(case, compute_eprop, against="tbp")
    assert tv.compare(case, compute_eprop, against="layerwise").error > 0.2
