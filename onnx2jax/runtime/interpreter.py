"""The interpreter: it applies each node's rule to the values in an environment."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import Onnx2JaxError, OperatorError, printable, summary
from onnx2jax.graph import static
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.rule import FactTable, Rule
from onnx2jax.graph.static import Env, Value, is_host_only, is_static, is_symbolic, to_device
from onnx2jax.jax_support import faults
from onnx2jax.jax_support.faults import Fault
from onnx2jax.jax_support.settings import promotion
from onnx2jax.numerics.indices.ranges import is_ordered
from onnx2jax.runtime import precision
from onnx2jax.runtime.context import Ambient, Context, Pause
from onnx2jax.runtime.fault_policy import undecided, upstream
from onnx2jax.runtime.user_code import call_foreign

MAY_BE_TRACED: FactTable[Collection[str]] = {}
"""Static inputs that arrive traced where no value can be read, as inside the caller's jit."""

TAKES_SIZES: FactTable[Collection[str]] = {}
"""Static inputs that accept a symbolic size in place of a float, such as Range's limit."""


def interpret(ctx: Context, graph: Graph, env: Env) -> list[Value]:
    """Runs a subgraph inside a stage."""
    try:
        for node in graph.nodes:
            evaluate(Context(node, env, ctx.setup, ctx.run, halted(graph, node, ctx.ambient)))
    except Pause as pause:
        pause.reads = {}  # A stage cannot end here, so the outer node runs between stages.
        raise
    return [env[name] for name in graph.outputs]


def halted(graph: Graph, node: Node, ambient: Ambient) -> Ambient:
    """The ambient values for a node, whose loops stop after a fault lest they never end."""
    if not (node.subgraphs and faults.so_far()):
        return ambient
    (found,) = upstream(graph, faults.so_far(), [node.reads])
    return ambient.within(~faults.any_failed(found)) if found else ambient


def evaluate(ctx: Context) -> None:
    """Computes `ctx.node`, stores its outputs in `ctx.env`, and reports its faults."""
    node, rule = ctx.node, rule_of(ctx.node)
    args = [ctx.env[name] if name else None for name in node.inputs]
    settings = contextlib.nullcontext() if rule.foreign else promotion()
    scope = jax.named_scope(printable(node.label))
    try:
        with scope, settings, jax.enable_x64(True), faults.collected() as found:
            results = _as_tuple(_apply(ctx, rule, args))
        if any(node.outputs[len(results) :]):
            raise ValueError(f"it names {len(node.outputs)} outputs but has {len(results)}")
    except (Pause, static.Unreadable):
        raise
    except Exception as error:
        if isinstance(error, Onnx2JaxError) and node.subgraphs:
            raise
        inputs = ", ".join(map(static.describe, args))
        cause = f"{node} with inputs ({inputs}): {summary(error)}"
        # A traceback prints the cause unescaped, and the cause may quote text from the model.
        shown = error if str(error).replace("\n", "").isprintable() else None
        advice = "" if ctx.setup.sizes else _advice_on_symbols(error, args)
        raise OperatorError(cause + advice) from shown
    if found:
        found = [_of_node(node, fault) for fault in found]
        faults.report(undecided(found) if ctx.between_stages else found)
    ctx.env.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
    if rule.casts_to and is_symbolic(args[0]) and results[0].dtype in (np.float32, np.float64):
        ctx.env[node.outputs[0], "size"] = args[0]  # See `TAKES_SIZES`.


def _of_node(node: Node, fault: Fault) -> Fault:
    """The fault with the node as its place, and the node's outputs as what it spoils."""
    if fault.place:  # A node of a subgraph has been named already.
        return replace(fault, tensors=node.writes)
    tensors, error = fault.tensors or node.writes, fault.error or OperatorError
    return replace(fault, place=printable(node), tensors=tensors, error=error)


def _apply(ctx: Context, rule: Rule, args: list[Value]) -> Any:
    """Calls a rule with each input on the host or on the device, as the rule and values allow."""
    if rule.shape_only:
        return _as_static(ctx, _call(ctx, rule, args))
    if rule.on_host(ctx.node) or (any(map(is_host_only, args)) and not ctx.node.subgraphs):
        return _on_host(ctx, rule, args)
    args = _with_static_inputs(ctx, rule, args)
    if (results := _folded(ctx, rule, args)) is not None:
        return results
    return precision.compute(ctx, partial(_call, ctx, rule), _on_device(rule, args))


def _call(ctx: Context, rule: Rule, args: Sequence[Value]) -> Any:
    function = partial(rule.function, *[ctx] * rule.takes_context, **ctx.node.attributes)
    return call_foreign(ctx.setup, function, args) if rule.foreign else function(*args)


def _as_tuple(results: Any) -> tuple[Value, ...]:
    return results if isinstance(results, tuple) else (results,)


def _on_host(ctx: Context, rule: Rule, args: list[Value]) -> Any:
    """Calls a rule on NumPy values. The stage ends first if an input is not known yet."""
    if not ctx.between_stages and static.namespace(*args) is not np:
        raise Pause.for_host(ctx.node)
    with jax.ensure_compile_time_eval():  # The rule may use JAX for a part, such as indices.
        return _as_static(ctx, _call(ctx, rule, static.to_host(args)))


def _folded(ctx: Context, rule: Rule, args: list[Value]) -> tuple[Value, ...] | None:
    """The results of static inputs, computed while tracing, or `None` to leave them to XLA."""
    given = [x for x in args if x is not None]
    if ctx.node.subgraphs or not all(map(is_static, given)):
        return None
    is_wanted, has_symbols = ctx.node.writes[0] in ctx.setup.wanted, any(map(is_symbolic, given))
    is_native = all(static.type_of(x).isbuiltin == 1 for x in given)
    if rule.folds and is_native and (rule.sized or all(x.size <= static.SMALL for x in given)):
        # What cannot be decided on symbols is decided at run time.
        with np.errstate(all="ignore"), contextlib.suppress(*[Exception] * has_symbols):
            integers = map(static.type_of, filter(is_integer, given))
            results = _as_static(ctx, _call(ctx, rule, args), next(integers, None))
            if not is_wanted or has_symbols or all(map(is_static, jax.tree.leaves(results))):
                return _as_tuple(results)
    if is_wanted and given and not has_symbols and not rule.takes_context:
        return _as_tuple(_folded_by_jax(lambda: _call(ctx, rule, _on_device(rule, args))))
    return None


def _on_device(rule: Rule, args: list[Value]) -> list[Value]:
    """The inputs as JAX arrays, except for those that the rule takes as NumPy values."""
    return [x if stays_static(rule, i, x) else to_device(x) for i, x in enumerate(args)]


def stays_static(rule: Rule, index: int, x: Value) -> bool:
    """Whether a rule gets that input as NumPy, if it is known."""
    slot = rule.slot(index)
    if slot in rule.checks and is_static(x) and x.dtype.kind in "iu":
        return True
    return slot in rule.static or slot in rule.maybe_static


def _with_static_inputs(ctx: Context, rule: Rule, args: list[Value]) -> list[Value]:
    """The inputs, with NumPy values for the rule's static ones. Pauses if some must be read."""
    node, args = ctx.node, list(args)
    reads: Env = {}
    for index, x in enumerate(args if rule.static else ()):
        slot = rule.slot(index)
        if x is None or is_static(x) or slot not in rule.static:
            continue
        if not ctx.setup.can_read and slot in MAY_BE_TRACED.get(rule.key, ()):
            continue
        if slot in TAKES_SIZES.get(rule.key, ()) and (node.inputs[index], "size") in ctx.env:
            args[index] = ctx.env[node.inputs[index], "size"]
        elif ctx.between_stages or (node, index) in ctx.env:
            args[index] = static.to_host(ctx.env.get((node, index), x))
        else:
            reads[node, index], name = x, node.inputs[index]
    if reads:
        raise Pause(f"{node} needs the value of its input '{name}'", reads)
    return args


def _folded_by_jax(compute: Callable[[], Any]) -> Any:
    """Static results from JAX's operations. This is slow, so it serves where NumPy cannot."""
    shapes = jax.tree.leaves(jax.eval_shape(faults.watched(compute))[0])
    if any(jax.export.is_symbolic_dim(x.size) for x in shapes):
        return compute()
    if any(x.size > MAX_HOST_ELEMENTS for x in shapes):
        raise ValueError(f"a size depends on a constant of over {MAX_HOST_ELEMENTS:,} elements")
    with jax.ensure_compile_time_eval():
        return jax.tree.map(np.asarray, compute())


def _as_static(ctx: Context, result: Any, dtype: Any = None) -> Any:
    """The result with arrays for NumPy's scalars. Symbolic sizes without a type get `dtype`."""
    if isinstance(result, tuple | list):
        return type(result)(_as_static(ctx, item, dtype) for item in result)
    if result is None or isinstance(result, jnp.ndarray | dict):
        return result
    result = np.asarray(result, static.STRING if isinstance(result, str) else None)
    if not is_symbolic(result):
        return result
    result = static.from_dims(result, static.type_of(result, dtype))
    return to_device(result) if is_symbolic(result) and _may_wrap(ctx, result) else result


def _may_wrap(ctx: Context, x: np.ndarray) -> bool:
    """Whether a symbolic size may not fit its type. `jax.export` keeps its own within int32."""
    sizes, limits = ctx.setup.sizes, jnp.iinfo(static.type_of(x))
    ends = (end for dim in x.flat for end in (sizes.range(dim) if sizes else [dim]))
    return any(
        limits.bits < 32 if jax.export.is_symbolic_dim(end) else not limits.min <= end <= limits.max
        for end in ends
    )


def _advice_on_symbols(error: Exception, args: Sequence[Value]) -> str:
    """How to constrain the sizes of `jax.export`, if the node that failed has symbolic ones."""
    dims = (d for x in args for d in (x.flat if is_symbolic(x) else getattr(x, "shape", ())))
    if not (sizes := list(filter(jax.export.is_symbolic_dim, dims))):
        return ""
    example = next((f" such as '{text}'" for text in _likely_constraints(error, sizes)), "")
    return (
        f". The symbolic sizes may need a constraint{example}: pass constraints=[...] "
        f"to jax.export.symbolic_shape, or --constraint on the command line"
    )


def _likely_constraints(error: Exception, sizes: Sequence[Any]) -> Iterator[str]:
    """Constraints against the usual causes: a size that a slice clamps, or that may be negative."""
    for size in sizes:
        largest = bisect_left(range(2**31), True, key=partial(is_ordered, size))
        clamped = (n for n in sizes if n != size and jax.core.min_dim(n, largest) == size)
        yield from (f"{n} <= {largest}" for n in clamped)
    if isinstance(error, jax.errors.InconclusiveDimensionOperation):
        yield from (f"{size} >= 0" for size in sizes if not is_ordered(0, size))
