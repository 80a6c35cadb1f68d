"""The functions that an update may call, with their partial derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_LN2, _LN10 = math.log(2), math.log(10)

# One function for each operand, which receives the result y and the operands. tanh and the sigmoid
# have dedicated instructions, since a formula in y loses precision when they saturate.
PartialDerivatives = tuple[Callable[..., Any], ...]

ANALYTIC: dict[str, PartialDerivatives] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "negative": (lambda y, a: -1,),
    "power": (
        lambda y, a, b: b * a ** (b - 1 + 1.0 * (b == 0)),
        lambda y, a, b: y * np.log(a + 1.0 * (a == 0)),
    ),
    "square": (lambda y, a: 2 * a,),
    "reciprocal": (lambda y, a: -y * y,),
    "sqrt": (lambda y, a: 0.5 / y,),
    "exp": (lambda y, a: y,),
    "exp2": (lambda y, a: _LN2 * y,),
    "expm1": (lambda y, a: y + 1,),
    "log": (lambda y, a: 1 / a,),
    "log2": (lambda y, a: 1 / _LN2 / a,),
    "log10": (lambda y, a: 1 / _LN10 / a,),
    "sin": (lambda y, a: np.cos(a),),
    "cos": (lambda y, a: -np.sin(a),),
    "tan": (lambda y, a: 1 + y * y,),
    "sinh": (lambda y, a: np.cosh(a),),
    "cosh": (lambda y, a: np.sinh(a),),
    "tanh": (lambda y, a: a.apply_function("tanh derivative"),),
    "arcsin": (lambda y, a: 1 / np.sqrt(1 - a * a),),
    "arccos": (lambda y, a: -1 / np.sqrt(1 - a * a),),
    "arctan": (lambda y, a: 1 / (1 + a * a),),
    "arcsinh": (lambda y, a: 1 / np.sqrt(a * a + 1),),
    "arccosh": (lambda y, a: 1 / np.sqrt(a * a - 1),),
    "arctanh": (lambda y, a: 1 / (1 - a * a),),
}

# At a tie, each operand gets half of the derivative, as in autograd.
_MIN_MAX_DERIVATIVES: PartialDerivatives = (
    lambda y, a, b: (a == y) / (1.0 + (a == b)),
    lambda y, a, b: (b == y) / (1.0 + (a == b)),
)

# A complex step through these functions fails or is inexact.
NON_ANALYTIC: dict[str, PartialDerivatives] = {
    **dict.fromkeys(["absolute", "fabs"], (lambda y, a: np.sign(a),)),
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], _MIN_MAX_DERIVATIVES),
    "log1p": (lambda y, a: 1 / (1 + a),),
    "logaddexp": (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    "logaddexp2": (lambda y, a, b: np.exp2(a - y), lambda y, a, b: np.exp2(b - y)),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -np.floor(a / b)),
}

# The meaning of these ufuncs on booleans, which the engine stores as 0.0 and 1.0.
BOOLEAN_EQUIVALENTS = {
    "add": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}

# These functions have a derivative of zero.
PIECEWISE_CONSTANT = {
    *("greater", "greater_equal", "less", "less_equal", "equal", "not_equal"),
    *("logical_and", "logical_or", "logical_not", "logical_xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *("sign", "floor", "ceil", "rint", "trunc"),
}

PARTIAL_DERIVATIVES = ANALYTIC | NON_ANALYTIC
