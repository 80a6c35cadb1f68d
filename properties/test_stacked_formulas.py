"""The two-layer network's gradient, as explicit Jacobian products, equals autograd's.

s = σ(U x + W1 s), z = σ(V1 s + W2 z), y = V2 z, and e is the loss at the last step.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv

from .support import assert_agree, small_cases


def stacked_cases(steps):
    return small_cases(model="stacked-rnn", steps=steps, batch=1, loss="squared", mask="last")


def compute_sigmoid(a):
    """Return the value and the Jacobian."""
    y = np.exp(-np.logaddexp(0, -a))
    return y, np.diag(y * np.exp(-np.logaddexp(0, a)))


class Jacobians:
    """For each step, ∂s/∂s(t-1), ∂z/∂s and ∂z/∂z(t-1), and ∂e/∂z at the last."""

    def __init__(self, case):
        u, w1, v1, w2, v2 = (case.params[n] for n in ("s.x", "s.s", "z.s", "z.z", "readout.z"))
        s, z = case.state["s"][0], case.state["z"][0]
        self.inputs, self.s_derivatives, self.s_s, self.z_s, self.z_z = [], [], [], [], []
        for (x,) in case.inputs:
            self.inputs.append({"s.x": x, "s.s": s})
            s, s_derivative = compute_sigmoid(u @ x + w1 @ s)
            z, z_derivative = compute_sigmoid(v1 @ s + w2 @ z)
            self.s_derivatives.append(s_derivative)
            self.s_s.append(s_derivative @ w1)
            self.z_s.append(z_derivative @ v1)
            self.z_z.append(z_derivative @ w2)
        self.e_z = (v2 @ z - case.targets[-1, 0]) @ v2

    def compute_immediate_term(self, e_s, t, block="s.x"):
        """∂e/∂s(t) times the derivative of s(t) by a block, with s(t-1) held constant."""
        return np.outer(e_s @ self.s_derivatives[t], self.inputs[t][block])


def assert_matches_reference(case, rule, expected):
    reference = tv.reference_gradient(case, rule)
    assert_agree(case, rule, reference | expected, reference)


@given(stacked_cases(2))
def test_two_step_input_gradient_is_sum_of_three_paths(case):
    jacobians = Jacobians(case)
    direct = jacobians.compute_immediate_term(jacobians.e_z @ jacobians.z_s[1], 1)
    through_z = jacobians.compute_immediate_term(
        jacobians.e_z @ jacobians.z_z[1] @ jacobians.z_s[0], 0
    )
    through_s = jacobians.compute_immediate_term(
        jacobians.e_z @ jacobians.z_s[1] @ jacobians.s_s[1], 0
    )
    assert_matches_reference(case, "full", {"s.x": direct + through_z + through_s})
    assert_matches_reference(case, "cut:z.z", {"s.x": direct + through_s})
    assert_matches_reference(case, "cut:s.s", {"s.x": direct + through_z})


@given(stacked_cases(st.integers(1, 12)))
def test_gradient_is_sum_of_immediate_derivatives(case):
    jacobians, expected = Jacobians(case), {"s.x": 0, "s.s": 0}
    e_z, carried = jacobians.e_z, 0
    for t in reversed(range(case.steps)):
        e_s = e_z @ jacobians.z_s[t] + carried
        expected = {
            block: total + jacobians.compute_immediate_term(e_s, t, block)
            for block, total in expected.items()
        }
        e_z, carried = e_z @ jacobians.z_z[t], e_s @ jacobians.s_s[t]
    assert_matches_reference(case, "full", expected)
