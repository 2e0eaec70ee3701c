"""Keeps 64-bit types inside a function whose caller has JAX's x64 setting off.

Turning the setting on for the call is not enough: JAX batches, transposes and lowers a function
later, under the caller's setting, and would narrow what those steps make. So the function becomes
one primitive, and each of its rules turns the setting on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.jax_support.equations import all_eqns, inner_jaxprs
from onnx2jax.jax_support.settings import NARROWER, is_wide, promotion
from onnx2jax.transforms.jaxprs import Closure, Replay, linearized, trace


def with_own_types(finish: Replay, function: Closure, *args: Any) -> Any:
    """`finish(function, *args)`, in which every value keeps the type that it was traced with."""
    if jax.enable_x64.value:
        return finish(function, *args)
    function, given = function.without_unread(*args)
    code = function.code
    takes_wide = any(is_wide(var.aval) for var in (*code.known, *code.captured, *code.inputs))
    if not (takes_wide or any(map(_has_wide_values, all_eqns(code.eqns)))):
        return finish(function, *given)
    with jax.enable_x64(True):
        return _sealed(partial(finish, function), *given)


def in_x64(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, computed in the types that it has with x64 on."""
    if jax.enable_x64.value:
        return function(*args)
    with jax.enable_x64(True):
        traced = trace(function, *args)
    return with_own_types(Closure.__call__, traced, *args)


def put(x: Any) -> Any:
    """`x` as a JAX array if it is a NumPy value that `jax.jit` would narrow, and else unchanged."""
    if not isinstance(x, np.ndarray | np.generic) or x.dtype not in NARROWER:
        return x
    with jax.enable_x64(True):
        return jax.device_put(x)


def _has_wide_values(eqn: JaxprEqn) -> bool:
    """Whether an equation computes in 64 bits. Converting or passing a Python number does not."""
    if any(is_wide(var.aval) for var in eqn.outvars):
        return True
    takes_wide = any(is_wide(atom.aval) for atom in eqn.invars)
    return takes_wide and not (eqn.primitive is lax.convert_element_type_p or inner_jaxprs(eqn))


def _sealed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one call of the primitive."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, consts = compat.opened(closed)
    if any(isinstance(x, jax.core.Tracer) for x in consts.values()):
        closed = compat.with_constants_as_inputs(jaxpr)
        args = *map(put, consts.values()), *args
    results = _x64_p.bind(*jax.tree.leaves(args), jaxpr=closed)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _in_x64(rule: Callable[..., Any]) -> Callable[..., Any]:
    return jax.enable_x64(True)(promotion()(rule))


def _run(*args: Array, jaxpr: Any) -> list[Array]:
    return Closure.of(jaxpr)(*args)  # `jaxpr_as_fun` would turn `jax.debug_nans` off.


@own_alarms  # Tracing custom derivatives again would end the checks of a global `jax_debug_nans`.
def _lower(ctx: Any, *args: Any, jaxpr: Any) -> Any:
    # Under `jax.export`, the symbolic sizes have the caller's default integer type.
    wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in ctx.dim_var_values]
    inner = ctx.replace(dim_var_values=sizes)
    results = mlir.lower_fun(partial(_run, jaxpr=jaxpr), multiple_results=True)(inner, *args)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any) -> list[Array]:
    return _sealed(jax.vmap(partial(_run, jaxpr=jaxpr), tuple(axes)), *args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    """The results and their tangents in two calls, so that JAX can tell the linear part."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    first_order = partial(linearized, partial(_run, jaxpr=jaxpr), list(moving))
    results, linear = _sealed(first_order, *primals)
    slopes = _sealed(Closure.__call__, linear, moving)
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [slopes.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def pull_back(fixed: dict[int, Array], used: dict[int, Array]) -> dict[int, Array]:
        def forward(linear: dict[int, Array]) -> dict[int, Array]:
            results = _run(*map((fixed | linear).get, range(len(args))), jaxpr=jaxpr)  # type: ignore[arg-type]
            return {i: results[i] for i in used}

        return jax.linear_transpose(forward, linear)(used)[0]

    fixed = {i: x for i, x in enumerate(args) if i not in linear}
    return list(map(_sealed(pull_back, fixed, used).get, range(len(args))))


_x64_p = Primitive("with_x64")
_x64_p.multiple_results = True
# JAX must not expand what is inside, such as `searchsorted`, before the lowering turns x64 on.
_x64_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_x64_p.def_impl(_in_x64(_run))
_x64_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_x64_p, _in_x64(_lower))
ad.primitive_jvps[_x64_p] = _in_x64(_jvp)
ad.primitive_transposes[_x64_p] = _in_x64(_transpose)
compat.define_batching(_x64_p, _in_x64(_batch))
