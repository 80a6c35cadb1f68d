"""The thresholds that decide a verdict, each with its rationale.

A constant that only tunes one search or one experiment is defined in that module.

The *magnitude* of a block is its analytical derivative along a typical direction. A name that
ends in `_ULPS` is a multiple of the dtype's machine epsilon.
"""

# ---- Agreement of an analytical and a numerical derivative

# The fraction of a block's magnitude by which correct code may differ: 4 float32 epsilons,
# since code that receives float64 often keeps part of its backward pass in float32.
ROUNDING_FLOOR = 5e-7
# A block that the joint comparison of all blocks resolves less finely is compared on its own.
JOINT_RESOLUTION = 1.5e-6
# The error bound in standard errors. With few degrees of freedom the noise estimate is rough.
ERROR_BOUND_SIGMAS = 10
# A signal is significant at this ratio to the noise: high enough that a truncation one step
# longer or shorter would be detected too.
MIN_SIGNAL_TO_NOISE = 30
# Along a random direction, cancellation shrinks an error by this factor in 1 of 130 comparisons.
CANCELLATION_FACTOR = 100
# Over many directions, an RMS difference at this ratio to the noise is not noise alone.
MIN_RMS_TO_NOISE = 1.5

# ---- Default `resolution`: the relative error that a pass must rule out

RESOLUTION = 1e-4
# About the tolerance of PyTorch's and JAX's checks, so that code that passes them passes gradcheck.
GRADCHECK_RESOLUTION = 1e-3
# In half precision, correct code differs by several epsilons.
HALF_PRECISION_RESOLUTION_ULPS = 8

# ---- Rounding

# Two summation orders may differ by this much, relative to the sum.
SUMMATION_ULPS = 100
# A low-precision gradient may differ from the float64 gradient by this much, plus sqrt(T) / 4
# epsilons, plus this multiple of the change that rounding the inputs causes.
DTYPE_ROUNDING_ULPS = 4
# Above this relative error a gradient is unusable, even if rounding explains the error.
MAX_USABLE_ERROR = 0.25

# Code ran in float64 if the relative noise of its loss is below this: midway to float32's epsilon.
FLOAT64_NOISE = 1e-11

# ---- Intentional deviations

# A guard such as log(p + 1e-8) causes a smaller relative error in every block, unless a p is tiny.
EPSILON_GUARD_ERROR = 1e-5

# ---- Diagnosis

# A cause is reported only if it leaves at most this fraction of the error unexplained.
MAX_UNEXPLAINED_FRACTION = 0.03
# A rule or a length is reported as matching only if a relative error this large is detectable.
MATCH_TOLERANCE = 1e-3
