"""The checker's error rates, over more seeds than the default test run uses."""

import pytest
from zoo import FAULTS, sample_correct_program
from zoo.catalogue import grade_diagnosis, iter_fault_pairs, make_faulty_program
from zoo.half_precision import HALF_FAULTS, HalfScan


@pytest.mark.parametrize("start", range(0, 1000, 100))
def test_correct_programs_never_fail(start):
    for seed in range(start, start + 100):
        program = sample_correct_program(seed)
        verdict = program.check(seed=seed)
        # Only the noise of a float32 loss may make correct code inconclusive.
        has_float32_loss = program.fn.__self__.loss_type is not float
        assert verdict or (verdict.status == "inconclusive" and has_float32_loss), (seed, verdict)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_fault_is_detected_on_every_seed(fault):
    for seed in range(18):
        cell, scale = fault.cells[seed % len(fault.cells)], (1.0, 1e-9, 1e9)[seed // 6]
        fault.assert_detected(fault.make_program(cell, seed, scale=scale).check(seed=seed))


@pytest.mark.parametrize("shard", range(4))
def test_fault_pairs_get_no_incorrect_cause(shard):
    for seed, (faults, cell) in list(enumerate(iter_fault_pairs()))[shard::4]:
        verdict = make_faulty_program(faults, cell, seed).check(seed=seed)
        assert not verdict, (faults, verdict)
        assert grade_diagnosis(faults, verdict) != "incorrect", (faults, verdict)


@pytest.mark.parametrize("fault", ["", *HALF_FAULTS])
def test_bfloat16_errors_and_bounds_are_valid(fault):
    for seed in range(25):
        scan = HalfScan(fault, seed)
        verdict, true_errors = scan.check(), scan.true_errors
        assert fault or verdict.status != "fail", (seed, verdict)
        assert all(true_errors[name] < bound for name, bound in verdict.right.items()), (
            seed,
            verdict,
        )
        ratios = [error / true_errors[name] for name, error in verdict.errors.items()]
        assert all(1 / 3 < ratio < 3 for ratio in ratios), (seed, verdict)
