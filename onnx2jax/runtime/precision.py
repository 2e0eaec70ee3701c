"""The types that a node computes in, where they are not those of its tensors.

float16 and bfloat16, the "halves", are storage types. A node computes in float32, and beside each
half result it leaves the unrounded one for the next node. Only the factors of products are
narrowed, as `dtype=` also does. Each half is widened once, so its gradient is summed in float32.
On a CPU, a frozen model's weights are widened only when their node's turn has come.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.jax_support.settings import setting
from onnx2jax.numerics.narrow_products import MAX_WIDENED
from onnx2jax.numerics.preparation import HALVES, Prepared, as_it_is
from onnx2jax.numerics.quantized.linear import straight_through
from onnx2jax.runtime.context import Context, collector, unrounded
from onnx2jax.transforms.division import ALWAYS_EXACT
from onnx2jax.transforms.jaxprs import Rules, trace
from onnx2jax.transforms.low_precision import Stored, moving_first, narrowed

_QUICK_PLATFORMS = {
    np.dtype(np.float16): ("cuda", "rocm"),
    np.dtype(jnp.bfloat16): ("cuda", "rocm", "tpu"),
}
"""For each half, the platforms with quick products. Others would only widen the factors again."""


def compute(ctx: Context, call: Callable[[Sequence[Value]], Any], args: Sequence[Value]) -> Any:
    """`call(args)` for a node on the device, in the types that the node computes in."""
    node, rule, dtype = ctx.node, rule_of(ctx.node), ctx.setup.dtype
    halves = [x.dtype for x in jax.tree.leaves(args) if _is_half(x)]
    keeps_types = rule.typed or rule.foreign or rule.sized or node.subgraphs
    if (rule.product or rule.looks_up) and not rule.prepare:
        call = partial(_with_arrays, call)
    if rule.exact:
        call = jax.default_matmul_precision("highest")(call)

    def replayed(given: Sequence[Value]) -> Any:
        rules = _rules(ctx, args, given)
        return reported(trace(partial(watched(call), given))(rules=rules)) if rules else call(given)

    _collect_gradients_of_captures(ctx)
    if dtype == np.float32 and rule.casts_to and rule.casts_to(node.attributes) in HALVES:
        wide = _unrounded(ctx, node.inputs[0], args[0]).astype(np.float32)
    elif halves and not keeps_types:
        wide = replayed(_in_turn([*map(partial(_unrounded, ctx), node.inputs, args)], args))
    else:
        return replayed(args if keeps_types else _in_turn(args, args))

    try:
        stored = jax.tree.map(_rounded_like, wide, jax.eval_shape(partial(watched(call), args))[0])
    except TypeError:
        if not any(getattr(x, "dtype", None) == "float32" for x in jax.tree.leaves(args)):
            raise
        return wide  # The rule takes no mix of types, as from leaves that the user cast to 16 bits.
    if rule.casts_to and _is_exact_half(ctx, node.inputs[0], args[0]) and stored.dtype == "float32":
        ctx.env[_before_cast(node.outputs[0])] = args[0]
    if rule.passes_codes == slice(1) and unrounded(node.inputs[0]) not in ctx.env:
        return stored  # The node only moves values that were rounded already.
    pairs = zip(wide, stored, strict=True) if isinstance(wide, tuple) else [(wide, stored)]
    for name, (exact, x) in zip(node.outputs, pairs, strict=False):
        if _is_half(x) and not _is_half(exact):
            ctx.env[unrounded(name)] = exact
    return stored


def _with_arrays(call: Callable[[Sequence[Value]], Any], args: Sequence[Value]) -> Any:
    """`call(args)`, for a rule that does not expect a weight to be `Prepared`."""
    return call(list(map(as_it_is, args)))


def _rules(ctx: Context, args: Sequence[Value], given: Sequence[Value]) -> Rules:
    """The rules to replay a node with, whose inputs `args` have become `given`."""
    rule, dtype = rule_of(ctx.node), ctx.setup.dtype
    # A weight that is kept in the type of `dtype=` is multiplied as it is.
    late = [i for i, x in enumerate(args) if _is_late(x) and not (x.types and x.factor_type)]
    stored = _large(*(jax.tree.leaves([xs[i] for i in late]) for xs in (given, args)))
    if rule.may_narrow:
        # A float32 weight that is only kept in 16 bits makes no product narrow.
        own = [x for x in args if not (isinstance(x, Prepared) and x.types)]
        half = next((x.dtype for x in jax.tree.leaves(own) if _is_half(x)), None)
        if dtype is not None:
            return narrowed(dtype, None, stored)
        if half is not None:
            return narrowed(half, _QUICK_PLATFORMS[half], stored)
        if stored:
            return narrowed(np.dtype(np.float32), None, stored)
    if setting("jax_disable_jit") and not (rule.foreign or rule.takes_context):
        return ALWAYS_EXACT  # No stage is traced, so nothing else makes divisions true.
    if rule.looks_up or rule.kind == "transpose":
        sources = (
            x if _is_exact_half(ctx, name, x) else ctx.env.get(_before_cast(name))
            for name, x in zip(ctx.node.inputs, args, strict=True)
        )
        return moving_first(tables) if (tables := {**stored, **_large(given, sources)}) else {}
    return {}


def _large(widened: Iterable[Value], sources: Iterable[Value]) -> Stored:
    """From float32 arrays and their sources, the sources that are too large to convert whole."""
    pairs = zip(widened, sources, strict=True)
    floats = {id(w): x for w, x in pairs if x is not None and getattr(w, "dtype", "") == "float32"}
    return {key: x for key, x in floats.items() if isinstance(x.size, int) and x.size > MAX_WIDENED}


def _in_turn(given: Sequence[Value], args: Sequence[Value]) -> Sequence[Value]:
    """`given`, with the late weights among `args` converted only once the node's data is there.

    XLA would otherwise start a call by converting the weights of all its nodes.
    """
    data = (i for i, x in enumerate(given) if isinstance(x, jax.core.Tracer) and is_float(x))
    late = {i: x for i, x in enumerate(args) if _is_late(x)}
    if not late or (first := next(data, None)) is None:
        return given
    leaves, structure = jax.tree.flatten(late)
    floats = {i: leaf for i, leaf in enumerate(leaves) if is_float(leaf)}
    x, floats = materialized((given[first], floats), firmly=True)
    late = jax.tree.unflatten(structure, [floats.get(i, leaf) for i, leaf in enumerate(leaves)])
    tied = {first: x, **_widened(late)}
    return [tied.get(i, x) for i, x in enumerate(given)]


def _is_late(x: Value) -> bool:
    return isinstance(x, Prepared) and x.is_late


def _before_cast(name: str) -> str:
    """The key of the half from which a float32 tensor was cast."""
    return f"{name} (before its cast)"


def _is_exact_half(ctx: Context, name: str, x: Value) -> bool:
    return _is_half(x) and unrounded(name) not in ctx.env


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if _is_half(leaf) else leaf, tree)


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in HALVES


def _unrounded(ctx: Context, name: str, x: Value) -> Value:
    """A half in float32: as it was before rounding if that is known, and else widened."""
    if isinstance(x, jax.Array) and unrounded(name) in ctx.env:
        return ctx.env[unrounded(name)]
    if not (isinstance(x, jax.core.Tracer) and _is_half(x)):
        return _widened(x)
    if (key := f"{name} (widened)") not in ctx.env:
        wide, outer = x.astype(jnp.float32), ctx.env.get(collector(name))
        ctx.env[key] = wide if outer is None else straight_through(wide, outer)
    return ctx.env[key]


def _collect_gradients_of_captures(ctx: Context) -> None:
    """Has the gradients of the halves that the node's subgraphs capture summed in float32."""
    for name in (name for graph in ctx.node.subgraphs for name in graph.captures):
        x = ctx.env[name]
        if isinstance(x, jax.core.Tracer) and _is_exact_half(ctx, name, x):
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
