"""The first rule's error decomposed by link and by lag, and baseline rules on the same cases."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.comparison.attribution import attribute, supports_attribution
from tbp_verify.comparison.lags import horizon, make_length_grid, split_by_lag
from tbp_verify.comparison.summaries import compute_quartiles, extract_divergence, summarize_trees
from tbp_verify.core.arrays import Array, Blocks, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Custom, Cut, Links, Rule, Tbp, parse_rule
from tbp_verify.gradients import AnyCase, linearize_case
from tbp_verify.gradients.linearization import Linearization
from tbp_verify.reporting.analysis.evaluation import compare_rules
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.results.causes import Causes, RegimeCauses

_ORDERS = [0, 1, 2, 3, 4, 6, 8]
_MAX_RESTORED_LINKS = 16  # restoring each link costs one gradient per case


class _CaseCauses(NamedTuple):
    divergences: dict[str, Any]
    lag_norms: Blocks
    link_shares: Blocks


@dataclass(frozen=True)
class _CauseAnalyzer:
    """The rules and lengths to measure on each case."""

    rule: Rule
    baseline_rules: list[Rule]
    order_rules: list[Rule]
    restoring_rules: dict[str, Rule]
    grid_lengths: list[int]
    all_lengths: list[int]
    max_length: int
    decomposed_seeds: range  # the draws whose gradient is also decomposed by lag and by link

    def analyze_case(self, case: AnyCase, seed: int) -> _CaseCauses:
        rules = [*self.baseline_rules, *self.order_rules, *self.restoring_rules.values()]
        comparisons = compare_rules(case, rules, seed)
        by_rule = {comparison.rule: extract_divergence(comparison) for comparison in comparisons}
        curve = horizon(case, self.max_length)
        divergences = {
            "rules": {rule.name: by_rule[rule] for rule in self.baseline_rules},
            "orders": [by_rule[rule] for rule in self.order_rules],
            "restored": {link: by_rule[rule] for link, rule in self.restoring_rules.items()},
            "windows": [curve.at_window(length) for length in self.grid_lengths],
            "all_windows": [curve.at_window(length) for length in self.all_lengths],
            "chunks": [curve.at_chunk(length) for length in self.grid_lengths],
        }
        lag_norms, link_shares, rule = {}, {}, self.rule
        if seed in self.decomposed_seeds and curve.status == "ok" and not isinstance(rule, Custom):
            full_norm = compute_norm(linearize_case(case).flatten_included(comparisons[0].full))
            if (split := split_by_lag(case, rule, self.max_length, seed=seed)).status == "ok":
                lag_norms = {part: norms / full_norm for part, norms in vars(split).items()}
            if supports_attribution(rule):
                shares = attribute(case, rule, seed=seed).shares
                link_shares = {link: share.sum(axis=1) for link, share in shares.items()}
        return _CaseCauses(divergences, lag_norms, link_shares)


def analyze_causes(plan: Plan, mapper: Mapper, sampler: WindowSampler | None = None) -> Causes:
    """Analyze the first rule on the draws of `run_sweeps`, so that both report the same error."""
    rule = plan.rules[0]
    with plan.create_draws(1, sampler)[0].open_case(plan.base_recipe) as case:
        linearization = linearize_case(case)
    stride = linearization.segment_length
    max_length = max(min(linearization.steps, plan.get_sequence_length(64)), stride)
    orders = _ORDERS if linearization.links.exposes_gates else []
    analyzer = _CauseAnalyzer(
        rule=rule,
        baseline_rules=select_baseline_rules(plan, linearization),
        order_rules=[parse_rule(f"order:{order}") for order in orders],
        restoring_rules=_make_restoring_rules(rule, linearization.links),
        grid_lengths=make_length_grid(max_length, stride)[:-1],
        all_lengths=list(range(stride, max_length + 1, stride)),
        max_length=max_length,
        decomposed_seeds=plan.get_seeds(plan.sweep_draw_count),
    )
    label = f"other rules on {'the series' if sampler else 'random sequences'}"
    by_regime = plan.map_regimes(analyzer.analyze_case, mapper, sampler, label)
    return Causes(
        orders=orders,
        lengths=analyzer.grid_lengths,
        regimes={name: _aggregate_causes(cases) for name, cases in by_regime.items()},
        restoring={link: rule.name for link, rule in analyzer.restoring_rules.items()},
        all_lengths=analyzer.all_lengths,
    )


def select_baseline_rules(plan: Plan, linearization: Linearization) -> list[Rule]:
    """Return the plan's rules, and one or two rules of each family that applies to the model."""
    architecture, links = plan.model.architecture, linearization.links
    carries = (architecture and architecture.carries) or list(links.states)
    names = [
        "tbp",
        *(["layerwise"] if architecture and architecture.is_stacked else []),
        *filter(None, [links.local_rule]),
        "snap1",
        "order:1",
        *(f"cut:{link}" for link in carries[-1:]),
        "window:1",
        "window:8",
        "chunk:8",
        "tbptt:4,8",
        "full",
    ]
    rules = {rule.name: rule for rule in plan.rules}
    for name in names:
        with suppress(InputError):
            linearization.validate_rule(rule := parse_rule(name))
            rules[rule.name] = rule
    return list(rules.values())


def _make_restoring_rules(rule: Rule, links: Links) -> dict[str, Rule]:
    """Map each link that `rule` cuts to the rule that cuts only the others, if there is one."""
    cut_links = rule.get_affected_links(links) if isinstance(rule, Cut | Tbp) else frozenset()
    if not 1 < len(cut_links) <= _MAX_RESTORED_LINKS:
        return {}
    rules: dict[str, Rule] = {}
    for link in links.states:
        others = cut_links - {link}
        restoring_rule = Cut(f"cut:{'+'.join(sorted(others))}", others)
        # A carry has its state's name, so cutting it also cuts every edge that reads the state.
        if link in cut_links and link not in restoring_rule.get_affected_links(links):
            rules[link] = restoring_rule
    return rules


def _aggregate_causes(cases: Sequence[_CaseCauses]) -> RegimeCauses:
    lag_norms = [case.lag_norms for case in cases if case.lag_norms]
    link_shares = [case.link_shares for case in cases if case.link_shares]
    summaries = summarize_trees([case.divergences for case in cases])
    shares_by_link = _pad_and_stack(link_shares)
    return RegimeCauses(
        window_errors=[summary.error.median for summary in summaries.pop("all_windows")],
        **summaries,
        lag_cases=len(lag_norms),
        lags={part: compute_quartiles(norms) for part, norms in _pad_and_stack(lag_norms).items()},
        blame_cases=len(link_shares),
        # Means of shares sum to 1; medians would not.
        blame={link: np.mean(shares, axis=0).tolist() for link, shares in shares_by_link.items()},
    )


def _pad_and_stack(cases: Sequence[Blocks]) -> dict[str, list[Array]]:
    """Group the vectors of all cases by name, zero-padding those that are shorter or absent."""
    length = max((len(vector) for case in cases for vector in case.values()), default=0)
    names = dict.fromkeys(name for case in cases for name in case)

    def pad_vector(vector: Any) -> Array:
        return np.pad(vector, (0, length - len(vector)))

    return {name: [pad_vector(case.get(name, [])) for case in cases] for name in names}
