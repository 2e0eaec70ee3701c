"""Primitives that JAX transforms by looking at the functions that they stand for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.alarms import naming_alarms
from onnx2jax.jax_support.settings import promotion

Expansion = Callable[..., list[Array]]


def define_by_expansion(primitive: Primitive, run: Expansion, transformed: Expansion) -> None:
    """Defines a primitive's values and transpose by `run`, its jvp and vmap by `transformed`."""

    def result_types(*types: Any, **params: Any) -> list[Any]:
        return jax.make_jaxpr(partial(run, **params))(*types).out_avals

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        return jvp_of_some(partial(transformed, **params), primals, moving)

    def transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Array | None]:
        linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}

        def forward(linear: dict[int, Array]) -> list[Array]:
            return run(*(linear.get(i, x) for i, x in enumerate(args)), **params)

        given = list(map(ad.instantiate_zeros, cotangents))
        (found,) = jax.linear_transpose(forward, linear)(given)
        return list(map(found.get, range(len(args))))

    def batch(args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> list[Array]:
        return jax.vmap(partial(transformed, **params), tuple(axes))(*args)

    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    compat.define_batching(primitive, batch)


def binary_primitive(name: str, function: Callable[[Array, Array], Array]) -> Primitive:
    """An elementwise primitive with the types of `lax.div`, and with no derivatives yet."""
    primitive, function = Primitive(name), promotion()(function)
    primitive.def_impl(naming_alarms(function))
    primitive.def_effectful_abstract_eval(lax.div_p.abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.defbroadcasting(primitive)
    return primitive


def jvp_of_some(function: Callable[..., Any], args: Sequence[Any], tangents: dict[int, Any]) -> Any:
    """`jax.jvp` for the arguments at the positions that have a tangent."""

    def of_moving(moved: dict[int, Array]) -> Any:
        return function(*(moved.get(i, x) for i, x in enumerate(args)))

    return jax.jvp(of_moving, [{i: args[i] for i in tangents}], [tangents])
