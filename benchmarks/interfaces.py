"""Every public analysis, on each model and rule, at the usual size and at ten times T, H and B."""

from timing import print_header, format_milliseconds, print_row  # isort: skip

from functools import partial

import numpy as np

import tbp_verify as tv
from tbp_verify.core.resource_usage import measure_seconds

SIZES = {
    "tiny (T 5, H 3, B 1)": (5, 3, 1),
    "usual (T 100, H 48, B 6)": (100, 48, 6),
    "10 × T": (1000, 48, 6),
    "10 × H": (100, 480, 6),
    "10 × B": (100, 48, 60),
}
RULES = ["full", "tbp", "snap1", "cut:c", "order:3", "window:20", "chunk:20", "tbptt:10,20"]
RULES += ["shifted:20", "layerwise", "detach:0.5", "artbp:20"]


def make_cases(model):
    return [tv.Recipe(model, steps=t, hidden=h, batch=b).case() for t, h, b in SIZES.values()]


def print_timing_table(title, columns, rows):
    """Print each cell's best time. Whole-table passes are repeated to spread timing noise."""

    def time_all_cells():
        return [
            [measure_seconds(partial(function, case), repeats=1) for case in cases]
            for function, cases in rows.values()
        ]

    print_header(title, *columns)
    for name, best in zip(rows, np.min([time_all_cells() for _ in range(7)], axis=0), strict=True):
        print_row(name, *map(format_milliseconds, best))


def pair_with_cases(cases, functions):
    return {name: (function, cases) for name, function in functions.items()}


ANALYSES = {
    "`Case`": tv.Case.replace,
    **{f"`gradient`, `{rule}`": partial(tv.gradient, rule=rule) for rule in RULES},
    "`attribute`": tv.attribute,
    "`trace_gradient`": tv.trace_gradient,
    "`reference_gradient`": tv.reference_gradient,
    "`horizon`, 20 windows": partial(tv.horizon, longest=20),
    "and all 20 chunks": lambda case: tv.horizon(case, 20).chunk(10),
    "`split_by_lag`, 20 lags": partial(tv.split_by_lag, longest=20),
}
LONG_SEQUENCE_ANALYSES = [
    "`gradient`, `full`",
    "`gradient`, `window:20`",
    "`attribute`",
    "`horizon`, 20 windows",
]
LENGTHS = {f"T = {steps:,}": steps for steps in (1_000, 10_000, 100_000)}

if __name__ == "__main__":
    print_timing_table("On `tbp-lstm`", SIZES, pair_with_cases(make_cases("tbp-lstm"), ANALYSES))
    print_timing_table(
        "`compare`, `tbp`", SIZES, {f"`{m}`": (tv.compare, make_cases(m)) for m in tv.MODELS}
    )
    long_cases = [tv.Recipe("lstm", steps=steps, hidden=32).case() for steps in LENGTHS.values()]
    print_timing_table(
        "`lstm`, H 32, B 1",
        LENGTHS,
        pair_with_cases(long_cases, {name: ANALYSES[name] for name in LONG_SEQUENCE_ANALYSES}),
    )
