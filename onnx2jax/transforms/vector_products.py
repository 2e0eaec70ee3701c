"""Makes a kernel of each product with a vector that asks for the highest precision.

A CPU keeps all digits whatever is asked. But since jax 0.12 it answers this request, for a vector,
with a scalar loop that is 10 to 80 times slower.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import all_eqns, bind, result_type, shapes_of
from onnx2jax.jax_support.kernel import dimension_numbers, kernel_p
from onnx2jax.jax_support.settings import is_highest
from onnx2jax.numerics.dense import EXACT_PRODUCT, TRANSPOSED_PRODUCT, WIDENING_PRODUCT
from onnx2jax.transforms.jaxprs import Closure, trace

SMALL = 2**9
"""With a matrix of fewer entries than this, the scalar loop is as quick."""


def with_vector_kernels(function: Closure) -> Closure:
    if not any(map(_is_slow, all_eqns(function.code.eqns))):
        return function
    rules = dict.fromkeys([lax.dot_general_p, kernel_p], _product)
    return trace(lambda *xs: function(*xs, rules=rules), *(x.aval for x in function.code.inputs))


def _product(eqn: JaxprEqn, *args: Array) -> Any:
    if not _is_slow(eqn):
        return bind(eqn, *args)
    results = EXACT_PRODUCT(*args, dimension_numbers=dimension_numbers(eqn))
    return results if eqn.primitive is kernel_p else results[0]


def _is_slow(eqn: JaxprEqn) -> bool:
    if not (numbers := dimension_numbers(eqn)):
        return False
    if eqn.primitive is kernel_p:
        call = eqn.params["call"]
        is_plain = call.kernel in (TRANSPOSED_PRODUCT, WIDENING_PRODUCT)
        asks = is_plain and is_highest(call.settings.precision)
    else:
        asks = eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    (dtype, *others) = {atom.aval.dtype for atom in eqn.invars} | {result_type(eqn).dtype}  # type: ignore[attr-defined]
    if not asks or others or not jnp.issubdtype(dtype, jnp.floating):
        return False
    shapes = shapes_of(eqn.invars)
    free = [
        math.prod(n for axis, n in enumerate(shape) if axis not in (*summed, *batch))
        for shape, summed, batch in zip(shapes, *numbers, strict=True)
    ]
    sizes = [n for n in map(math.prod, shapes) if isinstance(n, int)]
    return 1 in free and max(sizes, default=0) >= SMALL
