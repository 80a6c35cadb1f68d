"""Each test fails if a private API of autograd is removed or changes its meaning."""

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.extend import VJPNode

from tbp_verify.backends import autograd_internals as internals


def test_getval_stops_gradient():
    assert autograd.grad(lambda x: x * internals.getval(x))(3.0) == 3


def test_box_holds_value_and_node():
    with internals.trace_stack.new_trace() as level:
        box = internals.ArrayBox(np.float64(2), level, root := VJPNode.new_root())
        value, node = internals.unpack_box(box * box)
    assert (value, list(node.parents)) == (4, [root, root])
    assert internals.isbox(box)
    assert not internals.isbox(value)


def test_primitive_vjps_maps_primitive_to_vjp_factory():
    vjp = internals.primitive_vjps[anp.multiply]((0, 1), 6.0, (2.0, 3.0), {})
    assert tuple(vjp(1.0)) == (3, 2)


def test_notrace_primitives_lists_piecewise_constant_functions():
    assert anp.floor in internals.notrace_primitives[VJPNode]
    assert anp.tanh not in internals.notrace_primitives[VJPNode]
