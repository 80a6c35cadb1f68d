from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "character_model.py"


def test_character_model_chunk_is_minimum_passing_length(capsys):
    # Not runpy: PyTorch formats the stack, and Python warns about a module without a loader.
    spec = spec_from_file_location(SCRIPT.stem, SCRIPT)
    spec.loader.exec_module(module := module_from_spec(spec))
    example = vars(module)
    result, full = example["result"], example["full_gradient"]
    assert result.headline in capsys.readouterr().out

    errors = {point["length"]: point["error"] for point in result.results["curves"]["chunk"]}
    assert example["error"] == pytest.approx(errors[result.chunk], rel=1e-3)
    assert result.chunk < max(errors)
    shorter = max(length for length in errors if length < result.chunk)
    sizes = [parameter.numel() for parameter in example["model"].lstm.parameters()]

    def split_tensors_and_gates(vector):
        tensors = vector.split(sizes)
        return [*tensors, *torch.cat([tensor.view(4, -1) for tensor in tensors], dim=1)]

    def compute_worst_error(length):
        differences = split_tensors_and_gates(example["compute_gradient"](length) - full)
        pairs = zip(differences, split_tensors_and_gates(full), strict=True)
        return max(difference.norm() / expected.norm() for difference, expected in pairs)

    assert compute_worst_error(result.chunk) <= example["TOLERANCE"] < compute_worst_error(shorter)
