"""The compiled interpreter: it executes a table of instructions at each time step.

All compiled code, and the opcodes, must stay in this file: numba invalidates its cache only when
the file of the compiled function changes. Pointers compile and are passed much faster than arrays,
so each operand is a pointer and an offset: (c, ic) for the result, (a, ia) and (b, ib) for inputs.
"""

# ruff: noqa: E701

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

# The columns of the slot table. At each step, a slot has the shape (cotangent batch, rows, width).
IN_WORKSPACE, OFFSET, STRIDE, WIDTH, COTANGENT_BATCH_SIZE = range(5)

# An instruction is (opcode, accumulates, out, a, b, argument). The interpreter dispatches on ranges
# of opcodes, so their order matters.
MATMUL = 0  # a @ b, where b is a weight matrix
TRANSPOSED_MATMUL = 1  # a.T @ b
ZERO = 2
ZERO_AT_INDEX = 3  # out[b] = 0 along the cotangent batch, unless b is negative
TRANSPOSE = 4
SCALE = 5  # each row of a times its factor in b; a factor of 0 gives 0 even for inf
REPEAT = 6  # repeat each unit of a `argument` times
GROUP_SUM = 7  # sum each group of `argument` units of a
FILL = 8  # broadcast the single row of a
UFUNC = 9  # UFUNC_NAMES[argument](a, b)
SIGMOID = 10  # writes the value to out and the derivative to b
TANH = 11  # likewise
MULTIPLY = 12
COPY = 13
COPY_TO_INDEX = 14  # out[b] += a along the cotangent batch
ADD = 15
SUBTRACT = 16

_UFUNCS = (
    "greater greater_equal less less_equal equal not_equal logical_and logical_or logical_xor "
    "logical_not divide maximum minimum fmax fmin power remainder logaddexp logaddexp2 arctan2 "
    "negative square reciprocal absolute fabs sign floor ceil rint trunc sqrt exp exp2 expm1 "
    "log log2 log10 log1p sin cos tan sinh cosh arcsin arccos arctan arcsinh arccosh arctanh "
)
UFUNC_NAMES = _UFUNCS.split()

# BLAS computes a product that has enough rows to amortize its packing, or that can use threads.
_BLAS_MIN_ROWS, _BLAS_MIN_COST, _BLAS_THREADED_COST = 48, 2**17, 2**23

_JIT_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "no_rewrites": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
}
_jit_helper: Callable[[Any], Callable[..., Any]] = register_jitable(
    no_cfunc_wrapper=True, **_JIT_OPTIONS
)
type Pointer = Any


@_jit_helper
def _apply_ufunc(index: int, a: float, b: float) -> Any:
    """Evaluate `UFUNC_NAMES[index]`, with NumPy's results for NaN and inf."""
    larger, negative_distance = a if a > b else b, 0.0 if a == b else -abs(a - b)
    # fmt: off
    if index == 0: return 1.0 if a > b else 0.0
    if index == 1: return 1.0 if a >= b else 0.0
    if index == 2: return 1.0 if a < b else 0.0
    if index == 3: return 1.0 if a <= b else 0.0
    if index == 4: return 1.0 if a == b else 0.0
    if index == 5: return 1.0 if a != b else 0.0
    if index == 6: return 1.0 if a != 0 and b != 0 else 0.0
    if index == 7: return 1.0 if a != 0 or b != 0 else 0.0
    if index == 8: return 1.0 if (a != 0) != (b != 0) else 0.0
    if index == 9: return 1.0 if a == 0 else 0.0
    if index == 10: return a / b
    if index == 11: return a if a >= b or a != a else b
    if index == 12: return a if a <= b or a != a else b
    if index == 13: return a if a >= b or b != b else b
    if index == 14: return a if a <= b or b != b else b
    if index == 15: return math.pow(a, b)
    if index == 16: return a % b
    if index == 17: return larger + math.log1p(math.exp(negative_distance))
    if index == 18: return larger + math.log1p(math.exp2(negative_distance)) / math.log(2.0)
    if index == 19: return math.atan2(a, b)
    if index == 20: return -a
    if index == 21: return a * a
    if index == 22: return 1.0 / a
    if index == 23: return abs(a)
    if index == 24: return abs(a)
    if index == 25: return math.copysign(1.0, a) if abs(a) > 0 else a
    if index == 26: return np.floor(a)
    if index == 27: return np.ceil(a)
    if index == 28: return np.rint(a)
    if index == 29: return np.trunc(a)
    if index == 30: return math.sqrt(a)
    if index == 31: return math.exp(a)
    if index == 32: return math.exp2(a)
    if index == 33: return math.expm1(a)
    if index == 34: return math.log(a)
    if index == 35: return math.log2(a)
    if index == 36: return math.log10(a)
    if index == 37: return math.log1p(a)
    if index == 38: return math.sin(a)
    if index == 39: return math.cos(a)
    if index == 40: return math.tan(a)
    if index == 41: return math.sinh(a)
    if index == 42: return math.cosh(a)
    if index == 43: return math.asin(a)
    if index == 44: return math.acos(a)
    if index == 45: return math.atan(a)
    if index == 46: return math.asinh(a)
    if index == 47: return math.acosh(a)
    return math.atanh(a)
    # fmt: on


@_jit_helper
def _apply_activation(
    is_tanh: bool, c: Pointer, ic: int, a: Pointer, ia: int, b: Pointer, ib: int, n: int
) -> None:
    """Write a sigmoid or tanh to c and its derivative to b, to full precision even if saturated.

    LLVM cannot vectorize libm's exp, so e = exp(x) is 2^k times a Taylor series.
    """
    rate = -2.0 if is_tanh else -1.0
    for j in range(n):
        z = a[ia + j]
        x = rate * abs(z)
        x = -746.0 if x < -746.0 else x
        # Adding 1.5 × 2^52 rounds to an integer, which is then in the low bits of the mantissa.
        rounded = x * 1.4426950408889634 + 6755399441055744.0
        k = rounded - 6755399441055744.0
        r = x - k * 0.6931471803691238 - k * 1.9082149292705877e-10  # ln 2, in two parts
        r2 = r * r
        low = 1 / 2 + r * (1 / 6) + r2 * (1 / 24 + r * (1 / 120))
        middle = 1 / 720 + r * (1 / 5040) + r2 * (1 / 40320 + r * (1 / 362880))
        high = 1 / 3628800 + r * (1 / 39916800) + r2 * (1 / 479001600 + r * (1 / 6227020800))
        series = r + r2 * (low + r2 * r2 * (middle + r2 * r2 * high))
        # 2^(k + 64) is a normal number even where 2^k is not.
        bits = (np.float64(rounded).view(np.int64) + 1087) << 52
        power = np.int64(bits).view(np.float64) * 2.0**-64
        e = power * series + power
        inverse = 1.0 / (1.0 + e)
        numerator = math.copysign((1.0 - power) - power * series, z) if is_tanh else 1.0
        c[ic + j] = inverse * (numerator if is_tanh or z > 0 else e)
        b[ib + j] = rate * rate * e * inverse * inverse


@_jit_helper
def _load_four(a: Pointer, offset: int, stride: int) -> tuple[float, float, float, float]:
    return a[offset], a[offset + stride], a[offset + 2 * stride], a[offset + 3 * stride]


@_jit_helper
def _multiply_matrices(
    c: Pointer, ic: int, a: Pointer, ia: int, b: Pointer, ib: int, sizes: Any
) -> None:
    """Compute c (m, n) += a (m, k) @ b (k, n), with 4 × 4 or 1 × 8 tiles of a in registers."""
    m, k, n, row_stride, col_stride = sizes
    for i in range(m):
        w, row, k_blocked = ic + i * n, ia + i * row_stride, 0
        if n < 8:  # a row of c is shorter than a SIMD vector
            for j in range(n):
                total = c[w + j]
                for h in range(k):
                    total += a[row + h * col_stride] * b[ib + h * n + j]
                c[w + j] = total
            continue
        if i < m & -4:
            x, y, z, k_blocked = w + n, w + 2 * n, w + 3 * n, k & -4
            for h in range(0, 0 if i & 3 else k_blocked, 4):
                corner = row + h * col_stride
                w0, w1, w2, w3 = _load_four(a, corner, col_stride)
                x0, x1, x2, x3 = _load_four(a, corner + row_stride, col_stride)
                y0, y1, y2, y3 = _load_four(a, corner + 2 * row_stride, col_stride)
                z0, z1, z2, z3 = _load_four(a, corner + 3 * row_stride, col_stride)
                for j in range(n):
                    b0, b1, b2, b3 = _load_four(b, ib + h * n + j, n)
                    c[w + j] = c[w + j] + w0 * b0 + w1 * b1 + w2 * b2 + w3 * b3
                    c[x + j] = c[x + j] + x0 * b0 + x1 * b1 + x2 * b2 + x3 * b3
                    c[y + j] = c[y + j] + y0 * b0 + y1 * b1 + y2 * b2 + y3 * b3
                    c[z + j] = c[z + j] + z0 * b0 + z1 * b1 + z2 * b2 + z3 * b3
        else:
            k_blocked = k & -8
            for h in range(0, k_blocked, 8):
                w0, w1, w2, w3 = _load_four(a, row + h * col_stride, col_stride)
                x0, x1, x2, x3 = _load_four(a, row + (h + 4) * col_stride, col_stride)
                for j in range(n):
                    b0, b1, b2, b3 = _load_four(b, ib + h * n + j, n)
                    b4, b5, b6, b7 = _load_four(b, ib + (h + 4) * n + j, n)
                    half = w0 * b0 + w1 * b1 + w2 * b2 + w3 * b3
                    c[w + j] += half + x0 * b4 + x1 * b5 + x2 * b6 + x3 * b7
        for h in range(k_blocked, k):
            factor = a[row + h * col_stride]
            for j in range(n):
                c[w + j] += factor * b[ib + h * n + j]


@_jit_helper
def _apply_by_row(
    c: Pointer, ic: int, a: Pointer, ia: int, b: Pointer, ib: int, arguments: Any
) -> None:
    """Execute an opcode from TRANSPOSE to FILL. A row has n values in c, and k in a."""
    opcode, rows, n, k, repeats = arguments
    for row in range(rows):
        c_row, a_row = ic + row * n, ia + row * k
        if opcode == TRANSPOSE:
            for j in range(k):
                c[ic + j * n + row] = a[a_row + j]
        elif opcode == FILL and k < n:
            value = a[ia]
            for j in range(n):
                c[c_row + j] += value
        elif opcode == FILL or opcode == SCALE:  # noqa: SIM109
            factor, a_row = (1.0, ia) if opcode == FILL else (b[ib + row], a_row)
            for j in range(n if factor != 0 else 0):
                c[c_row + j] += factor * a[a_row + j]
        else:
            group, remaining = 0, repeats
            for j in range(max(n, k)):
                if opcode == REPEAT:
                    c[c_row + j] = a[a_row + group]
                else:
                    c[c_row + group] += a[a_row + j]
                group, remaining = (group, remaining - 1) if remaining > 1 else (group + 1, repeats)


def _run_instructions(
    code: Pointer,
    length: int,
    slots: Pointer,
    tape: Pointer,
    workspace: Pointer,
    rows: int,
    first_step: int,
    steps: int,
    direction: int,
    counter: int,
) -> int:
    """Execute `length` instructions at each of `steps` steps, starting at `counter`.

    Returns:
        -1 on completion, or the counter of a matrix product that the caller must compute with BLAS
        before it resumes. A counter is `iteration * length + index`.
    """
    for iteration in range(counter // max(length, 1), steps):
        step = first_step + direction * iteration
        for index in range(max(0, counter - iteration * length), length):
            start = 6 * index
            opcode, accumulates, argument = code[start], code[start + 1], code[start + 5]
            out, left, right = 5 * code[start + 2], 5 * code[start + 3], 5 * code[start + 4]
            c = workspace if slots[out + IN_WORKSPACE] else tape
            a = workspace if slots[left + IN_WORKSPACE] else tape
            b = workspace if slots[right + IN_WORKSPACE] else tape
            ic = slots[out + OFFSET] + step * slots[out + STRIDE]
            ia = slots[left + OFFSET] + step * slots[left + STRIDE]
            ib = slots[right + OFFSET] + step * slots[right + STRIDE]
            n, k = slots[out + WIDTH], slots[left + WIDTH]
            a_count = slots[left + COTANGENT_BATCH_SIZE]
            size, c_count = rows * n, slots[out + COTANGENT_BATCH_SIZE]

            # Elementwise over the cotangent batch of a: b is broadcast, and c may be a sum over it.
            if opcode >= MULTIPLY:
                if opcode == COPY_TO_INDEX:
                    ic += int(b[ib]) * size
                for _ in range(a_count):
                    if opcode == MULTIPLY and accumulates:
                        for j in range(size):
                            c[ic + j] += a[ia + j] * b[ib + j]
                    elif opcode == MULTIPLY:
                        for j in range(size):
                            c[ic + j] = a[ia + j] * b[ib + j]
                    elif opcode >= ADD:
                        sign = 1.0 if opcode == ADD else -1.0
                        for j in range(size):
                            c[ic + j] = a[ia + j] + sign * b[ib + j]
                    elif accumulates:
                        for j in range(size):
                            c[ic + j] += a[ia + j]
                    else:
                        for j in range(size):
                            c[ic + j] = a[ia + j]
                    ic, ia = ic + (size if c_count > 1 else 0), ia + size
                continue
            if opcode >= SIGMOID:
                _apply_activation(opcode == TANH, c, ic, a, ia, b, ib, size)
                continue
            if opcode == UFUNC:
                for j in range(size):
                    c[ic + j] = _apply_ufunc(argument, a[ia + j], b[ib + j])
                continue

            # The other opcodes add to `size` values of c, zeroed first unless `accumulates`.
            m, row_stride, col_stride = rows * a_count, k, 1
            size *= c_count
            if opcode == TRANSPOSED_MATMUL:
                m, k, n, row_stride, col_stride = k, rows, slots[right + WIDTH], 1, k
                size = m * n
            elif opcode == TRANSPOSE:
                m, size = n, 0
            elif opcode == ZERO_AT_INDEX:
                ic, size = ic + int(b[ib]) * rows * n, rows * n if b[ib] >= 0 else 0
            if opcode <= TRANSPOSED_MATMUL:
                cost = m * k * (n + 16)  # starting a row of c costs about as much as 16 terms
                is_tall = rows * a_count > _BLAS_MIN_ROWS
                if cost > (_BLAS_MIN_COST if is_tall else _BLAS_THREADED_COST):
                    return iteration * length + index
            for j in range(0 if accumulates else size):
                c[ic + j] = 0.0
            if opcode <= TRANSPOSED_MATMUL:
                _multiply_matrices(c, ic, a, ia, b, ib, (m, k, n, row_stride, col_stride))
            elif opcode > ZERO_AT_INDEX:
                _apply_by_row(c, ic, a, ia, b, ib, (opcode, m, n, k, argument))
    return -1


def _compile_kernel() -> Any:
    table, buffer = "CPointer(int64)", "CPointer(float64)"
    signature = f"int64({table}, int64, {table}, {buffer}, {buffer}, {', '.join(['int64'] * 5)})"
    try:
        return numba.cfunc(signature, cache=True, **_JIT_OPTIONS)(_run_instructions)
    except RuntimeError, OSError:  # no cache directory is writable
        return numba.cfunc(signature, **_JIT_OPTIONS)(_run_instructions)


_ADDRESS, _INT64, _KERNEL = ctypes.c_void_p, ctypes.c_int64, _compile_kernel()
# This wrapper takes each pointer as an address, and releases the GIL during the call.
run_instructions: Callable[..., int] = ctypes.CFUNCTYPE(
    _INT64, _ADDRESS, _INT64, _ADDRESS, _ADDRESS, _ADDRESS, *[_INT64] * 5
)(_KERNEL.address)
