"""Claim 4: the norm of a cotangent as it is backpropagated along the cell state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tbp_verify.audit.instrumentation import compute_activations, compute_state_cotangents
from tbp_verify.audit.verdicts import Spread, Verdict
from tbp_verify.core.arrays import compute_norm
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

LAGS = (0, 1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100)
FORGET_BIASES = (0, 2, 4, 6, 8)
RNN_GAINS = (0.5, 1, 2, 4)
MAX_NORM_FACTOR = 10  # a cotangent that shrinks or grows by more has vanished or exploded
MIN_FORGET_GATE = MAX_NORM_FACTOR ** (-1 / LAGS[-1])  # at which a cotangent does not vanish


@dataclass(frozen=True)
class CotangentNorms:
    """The norm of the cotangent at each of `LAGS`."""

    by_lag: list[Spread]


@dataclass(frozen=True)
class FullCotangentNorms(CotangentNorms):
    """The norms under `full`. Those under `tbp` cannot explode, since each gate is below 1."""

    exploded: int


@dataclass(frozen=True)
class LstmDecay:
    """The cotangent norms of LSTMs with one forget bias."""

    forget_bias: float
    openness: Spread  # the mean activation of the forget gate
    lasting_units: float  # the fraction of units whose cotangent does not vanish
    tbp: CotangentNorms
    full: FullCotangentNorms

    @property
    def name(self) -> str:
        return f"{self.forget_bias:g}"


@dataclass(frozen=True)
class RnnDecay:
    """The cotangent norms of plain RNNs with one gain."""

    gain: float
    full: FullCotangentNorms


@dataclass(frozen=True)
class CotangentDecay:
    """The results of claim 4."""

    lags: list[int]
    lstm: list[LstmDecay]
    rnn: list[RnnDecay]
    verdict: Verdict

    @classmethod
    def from_networks(cls, lstm: list[LstmDecay], rnn: list[RnnDecay]) -> Self:
        final_norms = {network.name: network.tbp.by_lag[-1].median for network in lstm}
        findings = {
            name: None if norm is None else norm >= 1 / MAX_NORM_FACTOR
            for name, norm in final_norms.items()
        }
        return cls(list(LAGS), lstm, rnn, Verdict.from_findings(findings))


def _make_impulse_case(recipe: Recipe, state: str) -> Case:
    """Return a case whose only cotangent is a unit vector on `state` at the last step."""
    signal = np.zeros((recipe.steps, 1, recipe.hidden))
    signal[-1] = recipe.hidden**-0.5
    return recipe.case().replace(targets=None, signals={state: signal})


def _measure_norms(cases: Sequence[Case], rule: str, state: str) -> FullCotangentNorms:
    histories = (compute_state_cotangents(case, rule, state) for case in cases)
    norms = np.array([list(map(compute_norm, history[::-1])) for history in histories])
    exploded_count = int(np.count_nonzero(~(norms <= MAX_NORM_FACTOR).all(axis=1)))
    return FullCotangentNorms([Spread.from_values(norms[:, lag]) for lag in LAGS], exploded_count)


def _measure_lstm(forget_bias: float, seeds: Sequence[int]) -> LstmDecay:
    recipes = (Recipe(steps=LAGS[-1] + 1, forget_bias=forget_bias, seed=seed) for seed in seeds)
    cases = [_make_impulse_case(recipe, "c") for recipe in recipes]
    forget_gates = np.array([compute_activations(case)["forget"] for case in cases])
    return LstmDecay(
        forget_bias,
        openness=Spread.from_values(float(gate.mean()) for gate in forget_gates),
        lasting_units=float(np.mean(forget_gates[:, 1:].prod(axis=1) >= 1 / MAX_NORM_FACTOR)),
        tbp=CotangentNorms(_measure_norms(cases, "tbp", "c").by_lag),
        full=_measure_norms(cases, "full", "c"),
    )


def _measure_rnn(gain: float, seeds: Sequence[int]) -> RnnDecay:
    recipes = (Recipe("rnn", steps=LAGS[-1] + 1, gain=gain, seed=seed) for seed in seeds)
    cases = [_make_impulse_case(recipe, "h") for recipe in recipes]
    return RnnDecay(gain, _measure_norms(cases, "full", "h"))


def measure_cotangent_decay(seeds: Sequence[int]) -> CotangentDecay:
    """Backpropagate a unit cotangent through one random network per seed and setting."""
    lstm = [_measure_lstm(forget_bias, seeds) for forget_bias in FORGET_BIASES]
    return CotangentDecay.from_networks(lstm, [_measure_rnn(gain, seeds) for gain in RNN_GAINS])
