"""Identification of the rule that a gradient follows.

A distance only selects the candidates. A rule is reported only if the gradient passes its check.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.function import Reference
from tbp_verify.checker.adapters.stepper import Stepper
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure
from tbp_verify.checker.diagnosis.path_weights import compute_reach_table
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences.block_evaluation import evaluate_small_blocks
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.vectors import compute_ratio
from tbp_verify.checker.search import intentional_deviations as deviations
from tbp_verify.checker.search.prefixes import find_shortest_prefix
from tbp_verify.core.rules import FULL, Chunk, Links, Rule, parse_rule

_MAX_CANDIDATE_COUNT = 3
_MAX_UNRANKED_ONSET = 3  # up to this length, so few rules fit that all of them are tested
_MAX_TABLE_LENGTH = 300  # the cost of the reach table is quadratic in the length
_MAX_STATE_GROUP_COUNT = 24


@dataclass(frozen=True)
class PartialChunk(Chunk):
    """A loop that detaches only `states` between chunks. The rule syntax cannot express it."""

    states: tuple[str, ...]

    def get_affected_links(self, links: Links) -> frozenset[str]:
        return frozenset(self.states)


def _list_state_groups(states: list[str]) -> list[tuple[str, ...]]:
    """Return proper subsets of `states`: single states, families such as h1 and h2, and tuples."""
    families: dict[str, list[str]] = {}
    for state in states:
        families.setdefault(re.sub(r"[\d_.]", "", state) or state[-1], []).append(state)
    groups = [(state,) for state in states] + [tuple(family) for family in families.values()]
    for size in (2, 3):
        if len(groups) + math.comb(len(states), size) <= _MAX_STATE_GROUP_COUNT:
            groups += combinations(states, size)
    return [group for group in dict.fromkeys(groups) if len(group) < len(states)]


def _iter_truncations(max_stride: int, max_length: int) -> Iterator[Rule]:
    """Yield the `window`, `chunk` and `tbptt` rules, the simplest first."""
    for length in range(1, max_length + 1):
        yield parse_rule(f"window:{length}")
        if length > 1:
            yield parse_rule(f"chunk:{length}")
    for stride in range(2, max_stride + 1):
        for length in range(stride + 1, max_length + 1):
            yield parse_rule(f"tbptt:{stride},{length}")


class RuleIdentifier:
    """Tests candidate rules for `wrong_blocks`, at the point where they fail."""

    def __init__(self, stepper: Stepper, failure: Failure, wrong_blocks: list[str]) -> None:
        self._stepper, self._failure, self._wrong_blocks = stepper, failure, wrong_blocks
        self._data = failure.data
        # The longest counterexample shows all the blocks to be wrong, if they fail at one point.
        counterexamples = (failure.counterexamples[name] for name in wrong_blocks)
        self._counterexample = max(counterexamples, key=lambda check: check.steps)

    def matches_reference(self, reference: Reference, names: list[str]) -> bool:
        """Return whether the blocks `names` match `reference` precisely, at every tested length."""
        counterexample, wrong_blocks = self._counterexample, self._wrong_blocks
        longer = self._data.round_up_length(counterexample.steps + 2)
        try:
            check = counterexample.derive_check(reference=reference, names=wrong_blocks)
            check.calibration = counterexample.calibration
            if not check.compare_blocks(wrong_blocks, thresholds.RESOLUTION).is_match:
                return False
            for steps in dict.fromkeys([longer, self._data.steps]):
                check = counterexample.derive_check(steps, reference=reference, names=names)
                evaluate_small_blocks(check)
                if any(deviations.find_unclipped_wrong_blocks(check)):
                    return False
        except EVALUATION_ERRORS:
            return False
        joint = check.joint_comparison
        is_precise = joint.tolerance <= thresholds.MATCH_TOLERANCE * joint.magnitude
        return is_precise and deviations.is_consistent(check)

    def filter_rules(self, rules: list[Rule], names: list[str]) -> list[Rule]:
        """Return the `rules` that the blocks `names` follow."""
        make_reference = self._stepper.make_rule_reference
        return [rule for rule in rules if self.matches_reference(make_reference(rule), names)]

    def _iter_candidates(self, likely_rules: list[Rule]) -> Iterator[list[Rule]]:
        """Yield groups of rules to test together, the cheapest to propose first."""
        yield from ([rule] for rule in likely_rules)
        if self._counterexample.reference != self._stepper.function.make_exact_objective:
            yield [FULL]
        groups = _list_state_groups(list(self._stepper.links.states))
        nameable = (g for g in groups if all(re.fullmatch(r"[\w.]+", name) for name in g))
        yield [parse_rule(f"cut:{'+'.join(group)}") for group in nameable]
        if onset := self._find_truncation_onset():
            yield self._propose_truncations(onset)
            if (length := onset.steps - self._data.multiple_of) > 1:
                yield [PartialChunk("", length, group) for group in groups]
            if onset.steps == 2:
                yield self._propose_shifted_rule(onset)

    def _propose_shifted_rule(self, check: GradientCheck) -> list[Rule]:
        """Return the `shifted:K` that fits the weight of the only path in a check of 2 steps."""
        direction = check.sample_direction(self._wrong_blocks)
        table = compute_reach_table(self._stepper, check, direction)
        table = table * self._stepper.loss_weights.get_weights(2)
        deficit = table[0].sum() - check.project_gradient(direction)
        length = compute_ratio(table[0, 1] - table[1, 1], deficit)
        return [parse_rule(f"shifted:{round(length)}")] if 1.5 < length < math.inf else []

    def _find_truncation_onset(self) -> GradientCheck | None:
        """Return the shortest prefix on which the blocks differ from full BPTT."""
        counterexample, reference = self._counterexample, self._stepper.full_reference
        if counterexample.reference == reference:
            return self._failure.get_shortest_counterexample(self._wrong_blocks)

        def is_mismatch(check: GradientCheck) -> bool:
            return not check.compare_blocks(self._wrong_blocks).is_match

        for steps in (counterexample.steps, self._data.steps):
            check = counterexample.try_derive(steps=steps, reference=reference)
            if check and is_mismatch(check):
                return find_shortest_prefix(check, is_mismatch)
        return None

    def _propose_truncations(self, onset: GradientCheck) -> list[Rule]:
        """Return the likeliest truncations that first differ from full BPTT at `onset`."""
        steps, check = self._data.round_up_length(2 * onset.steps + 2), None
        if onset.steps > _MAX_UNRANKED_ONSET:
            check = onset.try_derive(steps=steps) if steps <= _MAX_TABLE_LENGTH else None
            if check is None:
                length = max(1, onset.steps - self._data.multiple_of)
                return [parse_rule(f"{kind}:{length}") for kind in ("chunk", "window")]
        rules = _iter_truncations(onset.steps - 1, min(steps, 2 * onset.steps))
        candidates = [rule for rule in rules if rule.max_exact_length < onset.steps]
        return self._select_nearest(candidates, check, onset.steps) if check else candidates

    def _select_nearest(self, rules: list[Rule], check: GradientCheck, onset: int) -> list[Rule]:
        """Return the distinct `rules` nearest to the gradient. One reach table scores them all."""
        direction, steps = check.sample_direction(self._wrong_blocks), check.steps
        table = compute_reach_table(self._stepper, check, direction)
        lengths = {onset, onset + 1, (onset + steps) // 2, steps - 1, steps}
        lengths = set(map(self._data.round_up_length, lengths))
        prefixes = (check.try_derive(steps=length) for length in lengths if length <= steps)
        analytical = {
            prefix.steps: prefix.project_gradient(direction) for prefix in prefixes if prefix
        }
        weights = {length: self._stepper.loss_weights.get_weights(length) for length in analytical}

        def compute_distance(rule: Rule) -> float:
            derivatives = table[rule.get_start_steps(steps), range(steps)]
            return sum(abs(float(weights[n] @ derivatives[:n]) - analytical[n]) for n in analytical)

        distinct: dict[tuple[int, ...], Rule] = {}
        for rule in sorted(rules, key=compute_distance):
            if any(start_steps := rule.get_start_steps(self._data.steps)):
                distinct.setdefault(start_steps, rule)
            if len(distinct) == _MAX_CANDIDATE_COUNT:
                break
        return sorted(distinct.values(), key=rules.index)

    def identify_rule(self, likely_rules: list[Rule]) -> Diagnostic | None:
        """Return what the blocks compute: several rules if the data do not distinguish them."""
        stepper, names = self._stepper, self._wrong_blocks
        for candidates in self._iter_candidates(likely_rules):
            match self.filter_rules(candidates, names):
                case [PartialChunk(states=detached, length=length), *_]:
                    kept = [state for state in stepper.links.states if state not in detached]
                    data = {"detached": detached, "kept": kept, "length": length}
                    return Diagnostic("partial-detach", names, data)
                case rules if rules:
                    return Diagnostic("rule", names, {"rules": rules})
        if stepper.has_stops and self.matches_reference(
            stepper.function.make_exact_objective, names
        ):
            return Diagnostic("stops-ignored", names)
        for position in ("first", "last"):
            if self.matches_reference(stepper.make_step_contribution_reference(position), names):
                return Diagnostic("not-accumulated", names, {"position": position})
        return None


def identify_rules(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield one rule for all blocks if there is one, else for the wrong blocks, else for each."""
    if not (stepper := failure.stepper):
        return
    if not (stepper.has_stops or stepper.has_learned_initial_state):  # all rules agree at T=1
        names = [name for name in names if failure.counterexamples[name].steps > 1]
    if not names:
        return
    identifier, all_names = RuleIdentifier(stepper, failure, names), failure.first_check.all_names
    if diagnostic := identifier.identify_rule([]):
        rules = diagnostic.data.get("rules", []) if names == failure.wrong_blocks else []
        shared_rules = identifier.filter_rules(rules, all_names)
        yield Diagnostic("rule", all_names, {"rules": shared_rules}) if shared_rules else diagnostic
        return
    diagnostics: list[Diagnostic] = []
    for name in names if len(names) > 1 else ():
        likely_rules = [item.data["rules"][0] for item in diagnostics if item.signature == "rule"]
        if diagnostic := RuleIdentifier(stepper, failure, [name]).identify_rule(likely_rules):
            if previous := next((d for d in diagnostics if _has_same_cause(d, diagnostic)), None):
                diagnostics.remove(previous)
                diagnostic = diagnostic._replace(blocks=[*previous.blocks, name])
            diagnostics.append(diagnostic)
    yield from diagnostics


def _has_same_cause(first: Diagnostic, second: Diagnostic) -> bool:
    if first.signature == second.signature == "rule":
        return bool(first.data["rules"][0] == second.data["rules"][0])
    return (first.signature, first.data) == (second.signature, second.data)


def find_skipped_step(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks that match a backward pass without the first step, or without the last."""
    if not (stepper := failure.stepper):
        return
    identifier, rules = RuleIdentifier(stepper, failure, names), failure.expectation.rules
    for position in ("first", "last"):
        references = {k: stepper.make_skipped_step_reference(rules[k], position) for k in names}
        if matching := [k for k in names if identifier.matches_reference(references[k], [k])]:
            yield Diagnostic("skipped-step", matching, {"position": position})
            return
