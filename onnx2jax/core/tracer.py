"""The interpreter: it applies each node's rule to the values in an environment."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.core import static
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.limits import MAX_HOST_ELEMENTS
from onnx2jax.core.padding import pad_to_bound
from onnx2jax.core.registry import Rule
from onnx2jax.core.static import Value, is_host_only, is_static, is_symbolic, to_device
from onnx2jax.errors import Onnx2JaxError, OperatorError, printable, summary

Env = dict[Hashable, Value]
"""Values by tensor name. A key `(node, label)` holds what a paused node left for its next try."""


class Pause(Exception):
    """A node cannot go on in this stage.

    It is tried again in the next one, where `reads` are static and `keeps` are at hand. With
    nothing to read, it runs between the stages instead.
    """

    def __init__(
        self, node: Node, reason: str, reads: Env | None = None, keeps: Env | None = None
    ) -> None:
        super().__init__(f"{node} {reason}")
        self.node, self.reason, self.reads, self.keeps = node, reason, reads or {}, keeps or {}


class Ambient(NamedTuple):
    """Run-time values that reach every node without being one of its inputs."""

    rng: Array | None = None
    # The trip number of each enclosing loop, so that every trip draws other random numbers.
    trips: tuple[Array, ...] = ()
    # Under `vmap`, branches not taken and finished loops still run. False stops the loops in them.
    live: Array | None = None


@dataclass(frozen=True)
class Context:
    """What a rule can ask of the tracer."""

    node: Node
    env: Env
    ambient: Ambient = field(default_factory=Ambient)
    # Tensors that some size is computed from, and that are worth computing on the host.
    wanted: Collection[str] = ()
    # Between stages, this runs a subgraph as stages of its own. Inside one it is `None`.
    run_stages: Callable[[Graph, Env, Sequence[Value], Ambient], list[Value]] | None = None

    def replace(self, **changes: Any) -> Context:
        return dataclasses.replace(self, **changes)

    def call(self, graph: Graph, *args: Value) -> list[Value]:
        """Runs a subgraph of the node."""
        env: Env = {name: self.env[name] for name in graph.captures}
        if self.run_stages:
            return self.run_stages(graph, env, args, self.ambient)
        env.update(zip(graph.inputs, args, strict=True))
        try:
            for node in graph.nodes:
                evaluate(Context(node, env, self.ambient, self.wanted))
        except Pause as pause:
            # A stage cannot end inside a subgraph, so the whole node runs between stages.
            raise Pause(pause.node, pause.reason) from None
        return [env[name] for name in graph.outputs]

    def read(self, x: Value, reason: str) -> np.ndarray:
        """The static value of `x`, which ends the stage if need be. A rule may read once."""
        if is_static(x) or self.run_stages:
            return static.to_host(x)
        if (self.node, "read") not in self.env:
            raise Pause(self.node, reason, {(self.node, "read"): x})
        return self.env[self.node, "read"]

    def trim(self, size: Value, padded: Sequence[Value], axes: Sequence[int]) -> list[Value]:
        """Cuts arrays down to their first `size` entries, or pads them to the user's bound."""
        if self.node.bound is not None:
            self.env[self.node.size_output] = size
            return pad_to_bound(self.node, self.node.bound, to_device(size), padded, axes)
        try:
            size = static.scalar(self.read(size, "has a result whose size depends on data"))
        except Pause as pause:
            pause.keeps[self.node, "padded"] = list(padded)
            raise
        # What the last stage computed is reused; XLA drops the copy that was traced again.
        padded = self.env.get((self.node, "padded"), padded)
        return [x[(slice(None),) * a + (slice(size),)] for x, a in zip(padded, axes, strict=True)]

    def key(self, seed: float | None = None) -> Array:
        """A random key for this node and loop trip: from `rng=`, else from the node's `seed`."""
        if self.ambient.rng is not None:
            key = jax.random.fold_in(self.ambient.rng, zlib.crc32(self.node.writes[0].encode()))
        elif seed is not None:
            key = jax.random.key(zlib.crc32(repr(seed).encode()) >> 1)
        else:
            raise ValueError("it draws random numbers and has no seed; pass rng=jax.random.key(0)")
        for trip in self.ambient.trips:
            key = jax.random.fold_in(key, trip)
        return key


def evaluate(ctx: Context) -> None:
    """Computes `ctx.node` and stores its outputs in `ctx.env`."""
    node = ctx.node
    assert node.rule is not None
    args = [ctx.env[name] if name else None for name in node.inputs]
    try:
        with jax.named_scope(printable(node.name or node.op)):
            results = _apply(ctx, node.rule, args)
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise ValueError(f"it names {len(node.outputs)} outputs but has {len(results)}")
    except Pause:
        raise
    except Exception as error:
        if isinstance(error, Onnx2JaxError) and node.subgraphs:
            raise
        inputs = ", ".join(map(static.describe, args))
        cause = f"{node} with inputs ({inputs}): {summary(error)}"
        # A traceback prints its cause as it is, and that may quote text from the model.
        shown = error if str(error).replace("\n", "").isprintable() else None
        raise OperatorError(cause + _advice_on_symbols(cause, args)) from shown
    ctx.env.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)


def _advice_on_symbols(cause: str, args: Sequence[Value]) -> str:
    dims = (d for x in args for d in (x.flat if is_symbolic(x) else getattr(x, "shape", ())))
    if not any(map(jax.export.is_symbolic_dim, dims)):
        return ""
    if bound := re.search(r"min\((\w+), (\d+)\)", cause):
        example = f" such as '{bound[1]} <= {bound[2]}'"
    elif undecided := re.search(r"comparison '([^']+)' ([<>]=) '([^']+)'", cause):
        example = f" such as '{' '.join(undecided.groups())}'"
    else:
        example = ""
    return (
        f". The symbolic sizes may need a constraint{example}: pass constraints=[...] "
        f"to jax.export.symbolic_shape, or --constraint on the command line"
    )


def _apply(ctx: Context, rule: Rule, args: list[Value]) -> Any:
    """Calls a rule with each input on the host or on the device, as the rule and values allow."""

    def call(args: Sequence[Value]) -> Any:
        return rule.function(*[ctx] * rule.takes_context, *args, **ctx.node.attributes)

    def call_on_device() -> Any:
        kept = {*rule.static, *rule.maybe_static}
        return call([x if rule.slot(i) in kept else to_device(x) for i, x in enumerate(args)])

    if rule.shape_only:
        return _as_static(call(args))
    if rule.on_host(ctx.node) or (any(map(is_host_only, args)) and not ctx.node.subgraphs):
        if not ctx.run_stages and static.namespace(*args) is not np:
            raise Pause(ctx.node, "works on strings or maps")
        with jax.ensure_compile_time_eval():  # The rule may use JAX for a part, such as indices.
            return _as_static(call(static.to_host(args)))

    args = _with_static_inputs(ctx, rule, args)
    given = [x for x in args if x is not None]
    if not all(map(is_static, given)) or ctx.node.subgraphs:
        return call_on_device()
    wanted, symbolic = ctx.node.writes[0] in ctx.wanted, any(map(is_symbolic, given))
    native = all(x.dtype.isbuiltin == 1 for x in given)
    if rule.folds and native and (rule.sized or all(x.size <= static.SMALL for x in given)):
        try:
            with np.errstate(all="ignore"):
                results = _as_static(call(args))
            if not wanted or symbolic or all(map(is_static, jax.tree.leaves(results))):
                return results
        except Exception:
            if not symbolic:  # What cannot be decided on symbols is decided at run time.
                raise
    if wanted and given and not symbolic and not rule.takes_context:
        return _fold_with_jax(call_on_device)
    return call_on_device()


def _with_static_inputs(ctx: Context, rule: Rule, args: list[Value]) -> list[Value]:
    """The inputs, with the value of each that the rule needs statically."""
    args, reads = list(args), {}
    for index, x in enumerate(args if rule.static else ()):
        if x is None or is_static(x) or rule.slot(index) not in rule.static:
            continue
        key: Hashable = (ctx.node, index)
        if ctx.run_stages or key in ctx.env:
            args[index] = static.to_host(ctx.env.get(key, x))
        else:
            reads[key] = x
            reason = f"needs the value of its input '{ctx.node.inputs[index]}'"
    if reads:
        raise Pause(ctx.node, reason, reads)
    return args


def _fold_with_jax(compute: Callable[[], Any]) -> Any:
    """Computes a static result at once. It is slow, so it serves only what NumPy rules leave."""
    shapes = jax.tree.leaves(jax.eval_shape(compute))
    if any(jax.export.is_symbolic_dim(x.size) for x in shapes):
        return compute()
    if any(x.size > MAX_HOST_ELEMENTS for x in shapes):
        raise ValueError(f"a size depends on a constant of over {MAX_HOST_ELEMENTS:,} elements")
    with jax.ensure_compile_time_eval():
        return jax.tree.map(np.asarray, compute())


def _as_static(result: Any) -> Any:
    """Makes arrays of the scalars that NumPy returns, and plain integers of constant symbols."""
    if isinstance(result, tuple | list):
        return type(result)(map(_as_static, result))
    if result is None or isinstance(result, jnp.ndarray | dict):
        return result
    result = np.asarray(result, static.STRING if isinstance(result, str) else None)
    return static.from_dims(result) if is_symbolic(result) else result
