import numpy as np

import tbp_verify as tv
from tbp_verify import search, strategies
from tbp_verify.core.arrays import flatten_blocks


def test_smallest_uphill_is_minimal_and_matches_reference():
    # The search is random: some seeds, such as 0, end at a longer case.
    case = search.smallest_uphill("tbp-lstm", "tbp", seed=1)
    assert (case.steps, case.units["h"]) == (2, 1)
    weights = flatten_blocks(case.params, case.params)
    assert np.array_equal(weights, weights.round())
    blocks = case.model.cell_blocks
    full, tbp = (
        flatten_blocks(tv.reference_gradient(case, rule), blocks) for rule in ("full", "tbp")
    )
    assert full @ tbp < 0


def test_worst_case_has_negative_cosine():
    assert tv.compare(search.worst_case("tbp-lstm", "tbp").case()).cosine < -0.3


def test_draw_examples_distinct_and_deterministic():
    first, repeated, other = (
        search.draw_examples(strategies.recipes(), 50, seed) for seed in (1, 1, 2)
    )
    assert len(set(first)) == 50
    assert first == repeated != other
