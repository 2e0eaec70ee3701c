"""The types that a node computes in, where they are not those of its tensors.

float16 and bfloat16, the "halves", are storage types. A node computes in float32, and beside each
half result it leaves the unrounded one for the next node. Only the factors of products are
narrowed, as `dtype=` also does. Each half is widened once, so its gradient is summed in float32.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.graph.dtypes import fits, is_float
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import Value
from onnx2jax.jax_support.faults import reported, watched
from onnx2jax.jax_support.settings import setting
from onnx2jax.numerics.quantized.linear import straight_through
from onnx2jax.runtime.context import Context, collector, unrounded
from onnx2jax.transforms.division import ALWAYS_EXACT
from onnx2jax.transforms.jaxprs import Rules, trace
from onnx2jax.transforms.low_precision import narrowed

_QUICK_PLATFORMS = {
    np.dtype(np.float16): ("cuda", "rocm"),
    np.dtype(jnp.bfloat16): ("cuda", "rocm", "tpu"),
}
"""For each half, the platforms with quick products. Others would only widen the factors again."""


def compute(ctx: Context, call: Callable[[Sequence[Value]], Any], args: Sequence[Value]) -> Any:
    """`call(args)` for a node on the device, in the types that the node computes in."""
    node, rule, dtype = ctx.node, rule_of(ctx.node), ctx.setup.dtype
    halves = [x.dtype for x in jax.tree.leaves(args) if _is_half(x)]
    rules: Rules = {}
    if rule.exact:
        call = jax.default_matmul_precision("highest")(call)
    if rule.may_narrow and dtype is not None:
        rules = narrowed(dtype)
    elif rule.may_narrow and halves:
        rules = narrowed(halves[0], _QUICK_PLATFORMS[halves[0]])
    elif setting("jax_disable_jit") and not (rule.foreign or rule.takes_context):
        rules = ALWAYS_EXACT  # No stage is traced, so nothing else makes divisions true.

    def replayed(args: Sequence[Value]) -> Any:
        return reported(trace(partial(watched(call), args))(rules=rules)) if rules else call(args)

    _collect_gradients_of_captures(ctx)
    if dtype == np.float32 and rule.casts_to and rule.casts_to(node.attributes) in _QUICK_PLATFORMS:
        wide = _unrounded(ctx, node.inputs[0], args[0]).astype(np.float32)
    elif halves and not (rule.typed or rule.foreign or rule.sized or node.subgraphs):
        named = zip(node.inputs, args, strict=True)
        wide = replayed([_unrounded(ctx, name, x) for name, x in named])
    else:
        return replayed(args)

    stored = jax.tree.map(_rounded_like, wide, jax.eval_shape(partial(watched(call), args))[0])
    if rule.passes_codes == slice(1) and unrounded(node.inputs[0]) not in ctx.env:
        return stored  # The node only moves values that were rounded already.
    pairs = zip(wide, stored, strict=True) if isinstance(wide, tuple) else [(wide, stored)]
    for name, (exact, x) in zip(node.outputs, pairs, strict=False):
        if _is_half(x) and not _is_half(exact):
            ctx.env[unrounded(name)] = exact
    return stored


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in _QUICK_PLATFORMS


def _unrounded(ctx: Context, name: str, x: Value) -> Value:
    """A half in float32: as it was before rounding if that is known, and else widened."""
    if isinstance(x, jax.Array) and unrounded(name) in ctx.env:
        return ctx.env[unrounded(name)]
    if not (isinstance(x, jax.core.Tracer) and _is_half(x)):
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if _is_half(leaf) else leaf, x)
    if (key := f"{name} (widened)") not in ctx.env:
        wide, outer = x.astype(jnp.float32), ctx.env.get(collector(name))
        ctx.env[key] = wide if outer is None else straight_through(wide, outer)
    return ctx.env[key]


def _collect_gradients_of_captures(ctx: Context) -> None:
    """Has the gradients of the halves that the node's subgraphs capture summed in float32."""
    for name in (name for graph in ctx.node.subgraphs for name in graph.captures):
        x = ctx.env[name]
        if isinstance(x, jax.core.Tracer) and _is_half(x) and unrounded(name) not in ctx.env:
            ctx.env[collector(name)] = _unrounded(ctx, name, x)


def _rounded_like(x: Value, like: jax.ShapeDtypeStruct) -> Value:
    return x.astype(like.dtype) if _is_half(like) else x


def check_factors(graph: Graph, weights: Mapping[str, np.ndarray], dtype: np.dtype) -> None:
    """Refuses a weight that overflows the type to which `dtype=` narrows its products."""
    source_of = {name: name for name, x in weights.items() if is_float(x)}
    factors = {}
    for node in graph.walk():
        rule = rule_of(node)
        for index, name in enumerate(node.inputs):
            if name not in source_of:
                continue
            if rule.may_narrow and (index < 2 or rule.slot(index) in rule.prepare):
                factors[source_of[name]] = node
            elif index == 0 and (rule.passes_codes == slice(1) or rule.kind == "transpose"):
                source_of.update(dict.fromkeys(node.writes, source_of[name]))
    for name, node in factors.items():
        if not fits(weights[name], dtype):
            raise InputError(
                f"the weight '{name}' of {node} is too large for {dtype}, whose largest number "
                f"is {jnp.finfo(dtype).max:.0f}; use dtype='bfloat16'"
            )
