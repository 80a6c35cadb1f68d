"""Each example verifies its rule as it runs. These tests check its other results."""

import runpy
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))


def find_inexact_blocks(comparison):
    return {name for name, block in comparison.blocks.items() if block.error > 1e-9}


def test_eprop():
    example = run_example("eprop")
    assert example["verdict"].status == "pass"
    assert find_inexact_blocks(example["comparison"]) == {"input", "recurrent"}
    assert example["faulty_verdict"].status == "fail"
    assert set(example["faulty_verdict"].wrong) == {"input", "recurrent"}


def test_rflo():
    example = run_example("rflo")
    assert example["verdict"].status == "pass"
    assert find_inexact_blocks(example["comparison"]) == {"input", "recurrent"}
    assert (example["faulty_verdict"].status, example["faulty_verdict"].wrong) == (
        "fail",
        ("recurrent",),
    )


def test_uoro():
    example = run_example("uoro")
    verdict, faulty_verdict = example["verdict"], example["faulty_verdict"]
    assert not verdict.detected
    assert verdict.bound < 0.3 < 1 < example["comparison"].error
    assert [name for name, block in faulty_verdict.blocks.items() if block.detected] == ["cell"]


def test_online_lru():
    example = run_example("online_lru")
    assert example["verdict"].status == "pass"
    assert find_inexact_blocks(example["comparison"]) == {
        "lower.decay",
        "lower.input",
        "lower.output",
    }
    assert example["faulty_verdict"].status == "fail"
    assert set(example["faulty_verdict"].wrong) == {"lower.decay", "upper.decay"}
