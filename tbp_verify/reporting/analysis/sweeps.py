"""Controlled experiments: each regime, and sweeps over one field of the base recipe at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tbp_verify.comparison.divergence import Divergence
from tbp_verify.comparison.summaries import extract_divergence, summarize_trees
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Rule
from tbp_verify.gradients import AnyCase
from tbp_verify.models.architecture import BIAS, Model
from tbp_verify.reporting.analysis.evaluation import compare_rule
from tbp_verify.reporting.analysis.plan import Draw, Plan
from tbp_verify.reporting.analysis.window_sampler import MAX_SEQUENCE_LENGTH, WindowSampler
from tbp_verify.reporting.results.cases import DivergenceColumns
from tbp_verify.reporting.results.sweeps import RegimeResults, SeriesResults, SweepResults

_GAINS = [0.1, 0.25, 0.5, 1.0, 2.0, 4.0]
_FORGET_BIASES = [-3.0, -1.5, 0.0, 1.5, 3.0, 6.0]


def run_sweeps(
    plan: Plan, rule: Rule, mapper: Mapper, sampler: WindowSampler | None = None
) -> SweepResults:
    """Measure `rule` in each regime and sweep. All points use the same seeds, for comparability."""
    label = f"{rule} on {'the series' if sampler else 'random sequences'}"
    measure_groups = partial(_measure_block_groups, rule, plan.model.architecture)
    by_regime = plan.map_regimes(measure_groups, mapper, sampler, label)
    regimes = {name: _aggregate_regime(cases) for name, cases in by_regime.items()}

    axes = _select_axes(plan, sampler)
    make_recipe = partial(replace, plan.base_recipe)
    sweeps = {axis: [make_recipe(**{axis: value}) for value in axes[axis]] for axis in axes}
    biases = _FORGET_BIASES if axes.keys() >= {"gain", "forget_bias"} else []
    grid = [[make_recipe(gain=gain, forget_bias=bias) for gain in _GAINS] for bias in biases]
    # A point that equals a regime reuses its larger sample, so that both report the same error.
    summaries = {recipe: regimes[name].all for name, recipe in plan.regimes.items()}
    points = dict.fromkeys(chain(*sweeps.values(), *grid))
    remaining = [recipe for recipe in points if recipe not in summaries]
    draws = plan.create_draws(plan.sweep_draw_count, sampler, axes.get("steps", ()))
    task = partial(Draw.map_cases, function=partial(_measure_divergence, rule), recipes=remaining)
    by_draw = mapper(task, draws, f"sweeps of {label}")
    summaries |= zip(remaining, summarize_trees(by_draw), strict=True)
    return SweepResults(
        regimes=regimes,
        axes=axes,
        sweeps={axis: [summaries[recipe] for recipe in sweeps[axis]] for axis in axes},
        map=[[summaries[recipe] for recipe in row] for row in grid],
    )


def run_series_sweeps(
    plan: Plan, rule: Rule, mapper: Mapper, sampler: WindowSampler
) -> SeriesResults:
    """Run the sweeps on windows of a series, and record how the series was read."""
    series = sampler.series
    steps = min(plan.base_recipe.steps, sampler.max_steps)
    return SeriesResults(
        **vars(run_sweeps(plan, rule, mapper, sampler)),
        rows=len(series.values),
        columns=len(series.columns),
        constant_columns=int(np.sum(~series.values[~series.missing_mask].any(axis=0))),
        fingerprint=sampler.fingerprint,
        column_names=list(series.columns),
        unused_columns=list(series.unused),
        missing_rows=int(series.missing_mask.sum()),
        fill_values=list(series.fill_values),
        newest_first=series.newest_first,
        time_columns=list(series.time_columns),
        gaps=len(series.gaps),
        skipped_lines=list(series.skipped_lines),
        steps=steps,
        windows=len(sampler.get_valid_starts(steps)),
    )


def _select_axes(plan: Plan, sampler: WindowSampler | None) -> dict[str, list[Any]]:
    max_steps = sampler.max_steps if sampler else MAX_SEQUENCE_LENGTH
    axes: dict[str, list[Any]] = {
        "steps": [2**exponent for exponent in range(1, max_steps.bit_length())],
        "hidden": [1, 2, 4, 8, 16, 32, 64],
        "gain": _GAINS,
        "forget_bias": _FORGET_BIASES,
    }
    return {name: values for name, values in axes.items() if values and plan.is_variable(name)}


def _measure_divergence(rule: Rule, case: AnyCase, seed: int) -> Divergence:
    return extract_divergence(compare_rule(case, rule, seed))


def _measure_block_groups(
    rule: Rule, architecture: Model | None, case: AnyCase, seed: int
) -> dict[str, Any]:
    """Return the divergence of each group of blocks, keyed by the fields of `RegimeResults`."""
    comparison = compare_rule(case, rule, seed)
    by_gate, by_source = defaultdict(list), defaultdict(list)
    for block, source in (_classify_blocks(architecture) if architecture else {}).items():
        by_gate[block.partition(".")[0]].append(block)
        by_source[source].append(block)
    groups = {
        "all": extract_divergence(comparison),
        "by_gate": {gate: comparison.over(*blocks) for gate, blocks in by_gate.items()},
        "by_source": {source: comparison.over(*blocks) for source, blocks in by_source.items()},
        "by_block": {block: comparison.over(block) for block in comparison.counted},
    }
    if readout := [block for block in comparison.full if block not in comparison.counted]:
        groups["readout"] = comparison.over(*readout)
    return groups


def _classify_blocks(model: Model) -> dict[str, str]:
    """Label each included block as "recurrent", "input" or "bias"."""
    return {
        block: "recurrent" if block in model.edges else "bias" if source == BIAS else "input"
        for gate in model.gates
        for source, block in gate.blocks.items()
        if block in model.included_blocks
    }


def _aggregate_regime(cases: Sequence[Mapping[str, Any]]) -> RegimeResults:
    divergences = DivergenceColumns.from_divergences([groups["all"] for groups in cases])
    return RegimeResults(**summarize_trees(cases), each=divergences)
