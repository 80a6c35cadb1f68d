"""Verify the gradients of recurrent networks, truncated on purpose or not."""

# The imports are lazy so that the command line starts without NumPy.
lazy from tbp_verify.backends.stop_gradient import stop
lazy from tbp_verify.checker import Verdict, assert_gradient, check, gradcheck
lazy from tbp_verify.comparison.attribution import Blame, attribute
lazy from tbp_verify.comparison.bias import Bias, bias
lazy from tbp_verify.comparison.divergence import Comparison, Divergence, compare
lazy from tbp_verify.comparison.lags import Horizon, horizon, split_by_lag
lazy from tbp_verify.core.errors import InputError
lazy from tbp_verify.gradients import gradient
lazy from tbp_verify.gradients.reference import reference_gradient
lazy from tbp_verify.gradients.traces import Traces, trace_gradient
lazy from tbp_verify.gradients.unrolled import unroll
lazy from tbp_verify.measurement.api import Measurement, measure
lazy from tbp_verify.models.architecture import Gate, Model, Stage
lazy from tbp_verify.models.builtin import MODELS, stack
lazy from tbp_verify.models.case import Case
lazy from tbp_verify.models.recipes import Recipe
lazy from tbp_verify.recording.api import record_training
lazy from tbp_verify.reporting.api import Report, report
lazy from tbp_verify.reporting.replay import replay
lazy from tbp_verify.reporting.replay.recomputation import Replay
lazy from tbp_verify.testing.alignment import assert_aligned

__version__ = "0.3.0"
__all__ = [
    "MODELS",
    "Bias",
    "Blame",
    "Case",
    "Comparison",
    "Divergence",
    "Gate",
    "Horizon",
    "InputError",
    "Measurement",
    "Model",
    "Recipe",
    "Replay",
    "Report",
    "Stage",
    "Traces",
    "Verdict",
    "assert_aligned",
    "assert_gradient",
    "attribute",
    "bias",
    "check",
    "compare",
    "gradcheck",
    "gradient",
    "horizon",
    "measure",
    "record_training",
    "reference_gradient",
    "replay",
    "report",
    "split_by_lag",
    "stack",
    "stop",
    "trace_gradient",
    "unroll",
]
