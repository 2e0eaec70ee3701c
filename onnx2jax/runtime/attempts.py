"""The ways in which a stage tries a node: as it is, as a repeat, with a guess, or with a count."""

import contextlib
from collections.abc import Hashable

import jax

from onnx2jax.errors import OperatorError, printable
from onnx2jax.graph import static
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import Value
from onnx2jax.jax_support import faults
from onnx2jax.runtime.context import Context, Pause, values_of
from onnx2jax.runtime.interpreter import evaluate
from onnx2jax.sizes.bounded_stage import CHEAP
from onnx2jax.sizes.guesses import assuming, guesses
from onnx2jax.sizes.max_sizes import cut_to
from onnx2jax.sizes.symbols import Bound, Sizes, is_bounded


def attempt(ctx: Context) -> Pause | None:
    """Computes the node, or tells why it must wait."""
    # A value that stayed outside the jitted function stands here as an empty map.
    if any(isinstance(ctx.env[name], dict) for name in ctx.node.reads):
        return Pause.for_host(ctx.node)
    try:
        evaluate(ctx)
    except Pause as pause:
        return pause.with_traceback(None)
    return None


def attempt_guessing(sizes: Sizes, ctx: Context) -> Pause | None:
    """`attempt`, under the first guess about sizes that the node needs. The call checks it."""
    if _repeats(ctx):
        return None
    try:
        return attempt(ctx)
    except OperatorError:
        if ctx.node.subgraphs or rule_of(ctx.node).foreign:
            raise
        inputs = values_of(ctx.node.reads, ctx.env)
        for guess in guesses(sizes, list(inputs.values())):
            if all(old == new for old, new in guess.items()):
                continue
            env = ctx.env | {key: assuming(guess, x) for key, x in inputs.items()}
            with contextlib.suppress(OperatorError):
                pause = attempt(ctx.replace(env=env))
                ctx.env.update(env | inputs)
                sizes.zeros += [old - new for old, new in guess.items()]
                return pause
        raise


def _repeats(ctx: Context) -> bool:
    """Gives the node the results of an earlier one that made the same indices or mask, if any did.

    Each `x[mask]` counts the mask anew. This way the counts have one symbol, and need no guess.
    """
    node, rule = ctx.node, rule_of(ctx.node)
    inputs = [ctx.env[name] for name in node.reads]
    may_differ = rule.foreign or (rule.takes_context and not rule.sized) or node.subgraphs
    if may_differ or node.bound is not None or all(map(static.is_static, inputs)):
        return False
    names = [name and _identity(ctx.env[name]) for name in node.inputs]
    if (first := ctx.env.setdefault((rule, node.settings, *names), node)) is node:
        return False
    results: list[Value] = [ctx.env.get(name) for name in first.writes]
    if not all(isinstance(x, jax.Array) and (is_integer(x) or x.dtype == bool) for x in results):
        return False
    if any(fault.place == printable(first) for fault in faults.so_far()):
        return False  # A fault spoils only the results of the node that reports it.
    ctx.env.update(zip(node.writes, results, strict=True))
    return True


def _identity(x: Value) -> Hashable:
    if static.is_static(x) and x.size <= static.SMALL:
        return static.type_of(x), x.shape, repr(x.tolist())
    return id(x)


def is_countable(sizes: Sizes, ctx: Context) -> bool:
    """Whether the node waits in `Context.trim` to cut one short vector of a bounded size."""
    shapes = [x.shape for x in ctx.env.get((ctx.node, "padded"), ())]
    is_vector = list(map(len, shapes)) == [1] and ctx.node.bound is None
    return is_vector and is_bounded(shapes[0][0]) and sizes.capacity(shapes[0][0]) <= CHEAP


def attempt_counting(sizes: Sizes, ctx: Context, pause: Pause) -> Pause | None:
    """`attempt` for a countable node, with a new symbol for the size that it would read."""
    ((key, count),), (x,) = pause.reads.items(), ctx.env[ctx.node, "padded"]
    (x,) = cut_to(sizes, Bound(0, sizes.capacity(x.shape[0])), count, [x], [0])
    ctx.env.update({key: static.from_dims(x.shape[0]), (ctx.node, "padded"): [x]})
    return attempt(ctx)
