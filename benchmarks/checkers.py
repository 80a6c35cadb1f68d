"""`check` compared with the checkers of PyTorch, JAX and autograd, on injected faults."""

from timing import print_header, print_row  # isort: skip

import sys
import time
import warnings
from pathlib import Path

import autograd.extend
import jax
import jax.test_util
import numpy as np
import torch
from autograd.test_util import check_grads

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import FAULTS, Network, sample_correct_program
from zoo.catalogue import ALL_CELLS, grade_diagnosis, iter_fault_pairs, make_faulty_program

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore")


def split_loss_and_gradient(program):
    """Return separate functions, so that a peer's loss evaluation runs no backward pass."""
    network, names = program.fn.__self__, list(program.params)

    def to_params(blocks):
        return {name: np.asarray(block) for name, block in zip(names, blocks, strict=True)}

    def compute_loss(*blocks):
        return np.float64(network.forward(to_params(blocks), *program.data)[0])

    def compute_gradient(*blocks):
        grads = network.fn(to_params(blocks), *program.data)[1]
        return [grads[name].copy() for name in names]

    return compute_loss, compute_gradient


def check_with_torch(program, fast_mode=False):
    compute_loss, compute_gradient = split_loss_and_gradient(program)

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.blocks = [tensor.detach().numpy() for tensor in tensors]
            return torch.tensor(compute_loss(*ctx.blocks))

        @staticmethod
        def backward(ctx, upstream):
            return tuple(upstream * torch.tensor(block) for block in compute_gradient(*ctx.blocks))

    tensors = [torch.tensor(block, requires_grad=True) for block in program.params.values()]
    return torch.autograd.gradcheck(Loss.apply, tensors, fast_mode=fast_mode, raise_exception=False)


def passes_assertion(assertion, *args, **options):
    try:
        assertion(*args, **options)
    except AssertionError:
        return False
    return True


def check_with_jax(program):
    compute_loss, compute_gradient = split_loss_and_gradient(program)
    function = jax.custom_vjp(lambda *blocks: jax.numpy.asarray(compute_loss(*blocks)))
    function.defvjp(
        lambda *blocks: (jax.numpy.asarray(compute_loss(*blocks)), blocks),
        lambda blocks, upstream: tuple(upstream * block for block in compute_gradient(*blocks)),
    )
    blocks = tuple(program.params.values())
    return passes_assertion(jax.test_util.check_grads, function, blocks, order=1, modes=["rev"])


def check_with_autograd(program):
    compute_loss, compute_gradient = split_loss_and_gradient(program)
    function = autograd.extend.primitive(lambda blocks: compute_loss(*blocks))
    autograd.extend.defvjp(
        function,
        lambda _, blocks: lambda upstream: [upstream * g for g in compute_gradient(*blocks)],
    )
    return passes_assertion(
        check_grads(function, modes=["rev"], order=1), list(program.params.values())
    )


def check_with_tbp_verify(program):
    """Pass only `fn`, as for the peers, unless a truncation is expected."""
    overrides = {"step": None, "state": None} if program.expect == "full" else {}
    return {"pass": True, "fail": False, "inconclusive": None}[program.check(**overrides).status]


CHECKERS = {
    "`tv.check`": check_with_tbp_verify,
    "PyTorch `gradcheck`": check_with_torch,
    "PyTorch `gradcheck`, fast mode": lambda program: check_with_torch(program, fast_mode=True),
    "JAX `check_grads`": check_with_jax,
    "autograd `check_grads`": check_with_autograd,
}


def time_call(call, *args, **options):
    start = time.perf_counter()
    result = call(*args, **options)
    return result, time.perf_counter() - start


def print_verdict_table():
    def make_faulty_programs(scale):
        cells = [(fault, cell) for fault in FAULTS for cell in fault.cells if cell in ALL_CELLS]
        return [fault.make_program(cell, scale=scale) for fault, cell in cells]

    def make_correct_programs(full):
        return [s for s in map(sample_correct_program, range(120)) if (s.expect == "full") == full]

    def format_fraction(results, result):
        return f"{results.count(result)} of {len(results)}"

    print_header(
        "Checker",
        "Faults caught",
        "With the loss × 1e-9",
        "False alarms, full BPTT",
        "False alarms, truncations",
        "Inconclusive",
        "Time a check",
    )
    for name, checker in CHECKERS.items():
        groups = (
            make_faulty_programs(1.0),
            make_faulty_programs(1e-9),
            make_correct_programs(full=True),
            make_correct_programs(full=False),
        )
        runs = [[time_call(checker, program) for program in group] for group in groups]
        results = [[result for result, _ in run] for run in runs]
        median = np.median([seconds for run in runs for _, seconds in run])
        inconclusive = format_fraction([result for group in results for result in group], None)
        print_row(
            name,
            *(format_fraction(group, False) for group in results),
            inconclusive,
            f"{1e3 * median:.0f} ms",
        )


def print_cause_table():
    print_header(
        "Faults in a program", "Programs", "Causes named rightly", "Not named", "Named wrongly"
    )
    singles = [((fault,), cell) for fault in FAULTS for cell in fault.cells]
    for label, programs in (("one", singles), ("two", list(iter_fault_pairs()))):
        outcomes = [
            grade_diagnosis(faults, make_faulty_program(faults, cell, seed).check(seed=seed))
            for seed, (faults, cell) in enumerate(programs)
        ]
        fractions = (
            f"{outcomes.count(outcome) / len(outcomes):.0%}" for outcome in ("correct", "none")
        )
        print_row(label, len(outcomes), *fractions, outcomes.count("incorrect"))


def make_lstm_program(hidden, steps, fault=""):
    program = Network(hidden=hidden, inputs=5, fault=fault).make_program(steps, std=hidden**-0.5)
    return program, sum(block.size for block in program.params.values())


def measure_best_time(program, status, **options):
    verdict, seconds = min(
        (time_call(program.check, **options) for _ in range(3)), key=lambda r: r[1]
    )
    assert verdict.status == status, verdict
    return seconds


def print_localization_table():
    print_header("Fault in an LSTM, T = 20", "Weights", "`gradcheck`", "`check`", "With `step`")
    for fault in ("output gate's derivative", "transposed", "one entry"):
        program, parameter_count = make_lstm_program(32, 20, fault)
        passed, torch_seconds = time_call(check_with_torch, program)
        our_seconds = (
            measure_best_time(program, "fail", step=None, state=None),
            measure_best_time(program, "fail"),
        )
        peer = f"{torch_seconds:.1f} s" + " (missed)" * passed
        print_row(
            fault,
            f"{parameter_count:,}",
            peer,
            *(f"{1e3 * t:.0f} ms, {torch_seconds / t:.0f}×" for t in our_seconds),
        )


def print_scaling_table():
    print_header(
        "LSTM weights", "T", "Calls of `fn` to pass", "Time to pass", "Time to locate a fault"
    )
    for hidden, steps in ((32, 20), (350, 20), (32, 1000)):
        correct, parameter_count = make_lstm_program(hidden, steps)
        incorrect, _ = make_lstm_program(hidden, steps, "transposed")
        calls = []

        def count_calls(*args, fn=correct.fn, calls=calls):
            calls.append(None)
            return fn(*args)

        passed, pass_seconds = time_call(correct.check, fn=count_calls, step=None, state=None)
        failed, fail_seconds = time_call(incorrect.check, step=None, state=None)
        assert (passed.status, failed.status) == ("pass", "fail")
        print_row(
            f"{parameter_count:,}",
            f"{steps:,}",
            len(calls),
            f"{pass_seconds:.1f} s",
            f"{fail_seconds:.1f} s",
        )


if __name__ == "__main__":
    print_verdict_table()
    print_cause_table()
    print_localization_table()
    print_scaling_table()
