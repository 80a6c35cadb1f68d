"""Verify a user's gradient, exact or truncated, and diagnose it if it is wrong.

`adapters` calls the user's code, `finite_differences` differentiates it numerically, `search`
looks for a counterexample, `diagnosis` finds its cause, and `messages` builds the verdict.
`stages` runs them in that order.
"""

from tbp_verify.checker.check_api import assert_gradient, check
from tbp_verify.checker.gradcheck_api import gradcheck
from tbp_verify.checker.verdict import Verdict

__all__ = ["Verdict", "assert_gradient", "check", "gradcheck"]
