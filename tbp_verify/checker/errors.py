"""Exceptions raised when a gradient cannot be checked at one point and sequence length."""

from tbp_verify.checker.adapters.results import UserCodeError


class EvaluationError(Exception):
    """No numerical derivative can be computed at this point and sequence length."""


class ForwardMismatchError(EvaluationError):
    """The losses of `step` do not add up to the loss of `fn`."""


# A search or an experiment that meets one of these skips the point, and draws no conclusion.
EVALUATION_ERRORS = (EvaluationError, UserCodeError)
