"""What is read from an equation, and the names by which the package knows primitives."""

import ast
import gc
import importlib
import inspect

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.equations import ELEMENTWISE, inner_jaxprs, is_call, operands_of
from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.sizes.padder import RULES
from onnx2jax.sizes.primitives import kernels
from onnx2jax.transforms import jaxprs, long_attention, provenance, rowwise

SINCE_0_12 = """acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 one_minus_square
    sinpi tanpi"""


def names_in_cases(module):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {node.value.value for node in nodes if isinstance(node, ast.MatchValue)}


def test_every_primitive_that_is_named_exists():
    importlib.import_module("jax.experimental.hijax")
    existing = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    tables = [ELEMENTWISE, RULES, jaxprs._WRAPPERS, rowwise._SHAPES, names_in_cases(rowwise)]
    tables += [provenance._POSITIONS, provenance._COMPARISONS]
    tables += [provenance._MOVE_FIRST, provenance._MOVE_ALL, long_attention._OF_SOFTMAX]
    tables += [[compat._HIJAX_CALL]]
    later = SINCE_0_12.split() if jax.__version_info__ < (0, 12) else []
    assert set().union(*tables).difference(existing, later) == set()


def test_every_kernel_that_is_named_exists():
    existing = {x.name for x in gc.get_objects() if issubclass(type(x), Kernel)}
    assert set(kernels._KERNELS) - existing == set()


def last_eqn(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.jit(lax.sin), True),
        (jax.checkpoint(lax.sin), True),
        (jax.nn.relu, True),
        (lax.sin, False),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: x * x, x), False),
        (lambda x: x.at[np.array([0])].add(1.0), False),
    ],
)
def test_a_call_runs_its_body_once(function, expected):
    assert is_call(last_eqn(function, np.ones(2, np.float32))) == expected


def test_each_input_of_a_loops_jaxprs_has_its_own_operand():
    def loop(limit, step, x):
        return lax.while_loop(lambda x: x < limit, lambda x: x + step, x)

    traced = jax.make_jaxpr(loop)(*np.float32([9, 2, 0]))
    (limit, step, x), eqn = traced.jaxpr.invars, traced.eqns[-1]
    found = {tuple(operands_of(eqn, jaxpr).values()) for jaxpr in inner_jaxprs(eqn)}
    assert found == {(limit, x), (step, x)}
