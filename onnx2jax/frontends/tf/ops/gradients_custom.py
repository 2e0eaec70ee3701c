"""The rules for nodes with a gradient of their own, and for the gradient of a whole function."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.errors import UnsupportedError, summary
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Value, is_host_only, is_static, to_device
from onnx2jax.jax_support.faults import report, watched
from onnx2jax.runtime import control
from onnx2jax.runtime.context import Context
from onnx2jax.runtime.fault_policy import spoilt
from onnx2jax.transforms.custom_gradient import with_gradient
from onnx2jax.transforms.jaxprs import Closure, trace


def _is_numeric(x: Value) -> bool:
    return isinstance(x, Array) or (is_static(x) and not is_host_only(x))


def _floats(values: Sequence[Value]) -> dict[int, Array]:
    numeric = ((i, x) for i, x in enumerate(values) if _is_numeric(x))
    return {i: to_device(x) for i, x in numeric if jnp.issubdtype(x.dtype, jnp.inexact)}


def _zeros_like(x: Value) -> Value:
    return jnp.zeros_like(to_device(x)) if _is_numeric(x) else x


def _put(values: Sequence[Value], changes: dict[int, Value]) -> tuple[Value, ...]:
    return tuple(changes.get(i, x) for i, x in enumerate(values))


def _conjugated(xs: dict[int, Array]) -> dict[int, Array]:
    """The conjugates, which turn JAX's complex gradients into TensorFlow's, and back."""
    return {i: x.conj() for i, x in xs.items()}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_gradient(message: str, x: Array) -> Array:
    """`x`, which raises when it is differentiated."""
    return x


@without_gradient.defjvp
def _refuse(message: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise UnsupportedError(message)


def _unknown(ctx: Context, *values: Value, reason: str) -> tuple[Value, ...]:
    message = (
        f"node '{ctx.node.name}' has a custom gradient that cannot be followed: {reason}. Convert "
        f"what tf.saved_model.save writes, which holds custom gradients, or give the node's "
        f"operator a rule. With rules={{('tensorflow', 'IdentityN'): lambda *xs: xs}}, a "
        f"tf.custom_gradient has the gradient of its forward computation"
    )
    traced = {i: x for i, x in _floats(values).items() if not is_static(values[i])}
    return _put(values, {i: without_gradient(message, x) for i, x in traced.items()})


def _custom(ctx: Context, *values: Value, backward: Graph) -> tuple[Value, ...]:
    """Results with `backward` as their gradient. `values` are the results, then the inputs."""
    results, inputs = values[: len(backward.inputs)], values[len(backward.inputs) :]
    ys, xs = _floats(results), _floats(inputs)
    if not ys or all(is_static(inputs[i]) for i in xs):
        traced_ys = {i: y for i, y in ys.items() if not is_static(results[i])}
        return _put(results, jax.lax.stop_gradient(traced_ys))

    def pull(ctx: Context, dys: dict[int, Array]) -> list[Array]:
        slopes = ctx.call(backward, *_put(list(map(_zeros_like, results)), _conjugated(dys)))
        fitted = ((jnp.broadcast_to(to_device(slopes[i]), x.shape), x) for i, x in xs.items())
        return [dx.conj().astype(x.dtype) for dx, x in fitted]

    traced = control.attempt(ctx, pull, ys)
    if not isinstance(traced, Closure):
        return _unknown(ctx, *results, reason=summary(traced))

    def checked(dys: dict[int, Array]) -> list[Array]:
        """The gradients, as NaN after a fault. They run after the call, so nothing can raise."""
        return spoilt(*traced(dys))

    return _put(results, with_gradient(ys, xs, trace(checked, ys)))


def _symbolic(ctx: Context, *values: Value, f: Graph) -> tuple[Value, ...]:
    args, cotangents = values[: len(f.inputs)], values[len(f.inputs) :]

    def forward(xs: dict[int, Array]) -> dict[int, Array]:
        return _floats(ctx.call(f, *_put(args, xs)))

    ys, pull, found = jax.vjp(watched(forward), _floats(args), has_aux=True)
    report(found)
    dys = {i: jnp.broadcast_to(to_device(cotangents[i]), y.shape) for i, y in ys.items()}
    return _put(list(map(_zeros_like, args)), _conjugated(pull(_conjugated(dys))[0]))


CUSTOM = Rule(_custom, maybe_static=["values"], own_gradient=True)
UNKNOWN = Rule(_unknown, maybe_static=["values"], folds=True)
SYMBOLIC = Rule(_symbolic, maybe_static=["values"])
USERS = Rule(lambda *values: values, maybe_static=["values"], folds=True)
"""Replaces `UNKNOWN` where the user gave the operator a rule, whose gradient then counts."""
