"""The examples of a search depend only on the seed."""

import runpy
import sys
from types import ModuleType

import hypothesis
import pytest
from hypothesis import strategies as st

from tbp_verify import search, strategies

STRATEGIES = {
    "recipes": strategies.recipes(),
    "wide range": strategies.make_integers(50, 10**4),
    "narrow range": strategies.make_integers(1000, 1090),
    "tiny cases": strategies.tiny_cases("lstm-x2", max_hidden=4).map(
        lambda case: tuple(block.tobytes() for block in case.params.values())
    ),
}


def draw_examples():
    return {
        name: search.draw_examples(strategy, 60, seed=3) for name, strategy in STRATEGIES.items()
    }


@pytest.mark.parametrize(("minimum", "maximum"), [(3, 3), (0, 99), (1, 101), (90, 340)])
def test_make_integers_covers_exactly_its_range(minimum, maximum):
    examples = search.draw_examples(strategies.make_integers(minimum, maximum), 1000)
    assert sorted(examples) == list(range(minimum, maximum + 1))


def test_importing_module_does_not_change_examples(tmp_path_factory, monkeypatch):
    before = draw_examples()
    # Hypothesis reads constants from every module but tests.
    file = tmp_path_factory.mktemp("project") / "sizes.py"
    file.write_text(f"SIZES = {list(range(1, 1200, 2))}")
    module = ModuleType("sizes")
    vars(module).update(runpy.run_path(str(file)))
    monkeypatch.setitem(sys.modules, "sizes", module)
    assert draw_examples() == before


def test_search_inside_hypothesis_test_draws_same_examples():
    expected = draw_examples()

    @hypothesis.settings(max_examples=1)
    @hypothesis.given(st.none())
    def run_user_test(_):
        assert draw_examples() == expected

    run_user_test()


def test_generated_recipes_are_not_concentrated_at_minimum():
    recipes = search.draw_examples(strategies.recipes(steps=strategies.make_integers(1, 128)), 500)
    assert sum(recipe.steps == 1 for recipe in recipes) < 0.2 * len(recipes)
    assert sum(recipe.seed == 0 for recipe in recipes) < 0.1 * len(recipes)
