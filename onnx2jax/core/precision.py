"""The types that a node computes in, where they are not those of its tensors.

float16 is a storage type. A node computes in float32, and beside each float16 result it leaves the
unrounded one for the next node. Only the factors of products are narrowed, as `dtype=` also does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context, unrounded
from onnx2jax.core.rewriting import rule_of
from onnx2jax.core.static import Value
from onnx2jax.numerics.division import ALWAYS_EXACT
from onnx2jax.numerics.faults import reported, watched
from onnx2jax.numerics.jaxprs import Rules, trace
from onnx2jax.numerics.narrowing import narrowed
from onnx2jax.numerics.settings import setting


def compute(ctx: Context, call: Callable[[Sequence[Value]], Any], args: Sequence[Value]) -> Any:
    """`call(args)` for a node that runs on the device."""
    node, rule, dtype = ctx.node, rule_of(ctx.node), ctx.setup.dtype
    is_half = any(map(_is_half, jax.tree.leaves(args)))
    rules: Rules = {}
    if rule.product and dtype is not None:
        rules = narrowed(dtype)
    elif rule.product and is_half:
        rules = narrowed(np.dtype(np.float16), only_on_gpus=True)
    elif setting("jax_disable_jit") and not (rule.foreign or rule.takes_context):
        rules = ALWAYS_EXACT  # No stage is traced, which would see to it.

    def replayed(args: Sequence[Value]) -> Any:
        return reported(trace(partial(watched(call), args))(rules=rules)) if rules else call(args)

    if dtype == np.float32 and rule.casts_to and rule.casts_to(node.attributes) == np.float16:
        wide = _unrounded(ctx, node.inputs[0], args[0]).astype(np.float32)
    elif is_half and not (rule.typed or rule.foreign or rule.sized or node.subgraphs):
        named = zip(node.inputs, args, strict=True)
        wide = replayed([_unrounded(ctx, name, x) for name, x in named])
    else:
        return replayed(args)

    stored = jax.tree.map(_rounded_like, wide, jax.eval_shape(partial(watched(call), args))[0])
    if rule.passes_codes == slice(1) and unrounded(node.inputs[0]) not in ctx.env:
        return stored  # It only moves values that were rounded already.
    pairs = zip(wide, stored, strict=True) if isinstance(wide, tuple) else [(wide, stored)]
    for name, (exact, x) in zip(node.outputs, pairs, strict=False):
        if _is_half(x) and not _is_half(exact):
            ctx.env[unrounded(name)] = exact
    return stored


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) == np.float16


def _unrounded(ctx: Context, name: str, x: Value) -> Value:
    if isinstance(x, jax.Array) and unrounded(name) in ctx.env:
        return ctx.env[unrounded(name)]
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if _is_half(leaf) else leaf, x)


def _rounded_like(x: Value, like: jax.ShapeDtypeStruct) -> Value:
    return x.astype(np.float16) if _is_half(like) else x
