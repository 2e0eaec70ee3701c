"""Taps, which read a tensor of the main graph or of a branch, and patches, which replace one."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onnx2jax.errors import InputError
from onnx2jax.graph.branches import Inner, inner_tensors
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import internal, redirected
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Value, describe, survives
from onnx2jax.jax_support.faults import require
from onnx2jax.model.graph_options import resolve, tensors_of
from onnx2jax.model.options import as_mapping, as_names
from onnx2jax.numerics.quantized.linear import Codes, Quantized, centered, with_slope_of
from onnx2jax.passes.twins import twinned
from onnx2jax.runtime.context import Context, Pause, unrounded
from onnx2jax.sizes.padded import Padded
from onnx2jax.transforms.x64 import put


class Probe(NamedTuple):
    """Which tensors a call taps and patches."""

    taps: tuple[str, ...]
    patched: frozenset[str]
    between_stages: bool  # Some patch runs there, on arrays of their true sizes.
    functions: frozenset[str]  # The patched tensors that are not simply given a value.
    # The patches that become a part of the graph, which then serves one call alone.
    built_in: tuple[tuple[str, Callable[[Value], Value]], ...]


def probe_of(
    graph: Graph, weights: Collection[str], taps: Any, patches: Any, can_pause: bool
) -> tuple[Probe, dict[str, Any]]:
    """The probe, and its patches as further weights of the `probed` graph.

    JAX cannot see what a plain function closes over, and that may have changed since the last
    call. So such a patch runs between stages if the call `can_pause`, and else is built in.
    """
    patches, taps = as_mapping("patches", patches), as_names("taps", taps) or ()
    among = tensors_of(graph, weights)
    if not all(graph.aliases.get(name, name) in among for name in (*taps, *patches)):
        among = ChainMap(among, inner_tensors(graph))  # type: ignore[arg-type]
    tapped = resolve(graph, "taps", taps, among)
    names = resolve(graph, "patches", patches, among)

    def as_pytree(patch: Any) -> Any:
        if isinstance(patch, Partial):
            return patch
        if not callable(patch):
            value = patch if isinstance(patch, jax.Array | Padded) else _as_array(patch)
            # A value has the true sizes, which `max_dims=` would hide.
            patch = Partial(_given, value)
            return _Outside(patch) if can_pause and graph.max_dims else patch
        return _Outside(patch)

    given = dict(zip(names, patches.values(), strict=True))
    functions = {name: x for name, x in given.items() if callable(x)}
    built_in = {n: f for n, f in functions.items() if not (can_pause or isinstance(f, Partial))}
    trees = {_key(name): as_pytree(x) for name, x in given.items() if name not in built_in}
    pauses = any(isinstance(tree, _Outside) for tree in trees.values())
    probe = Probe(
        tuple(tapped), frozenset(names), pauses, frozenset(functions), (*built_in.items(),)
    )
    return probe, trees


def probed(graph: Graph, probe: Probe) -> Graph:
    """The graph with the patches, and the taps as last outputs. A tap sees a patch's result."""
    inner, codes = inner_tensors(graph), twinned(graph) if probe.functions else frozenset()
    tapped = {name: inner[name] for name in probe.taps if name in inner}

    def opened(node: Node) -> Node:
        node = _with_taps(node, {name: x for name, x in tapped.items() if x.choice is node})
        return node.with_subgraphs(patched_branch) if inner else node

    def patched_branch(branch: Graph) -> Graph:
        owns = ((inner[name].name_in(branch), name) for name in probe.patched if name in inner)
        return _patched(branch, {own: name for own, name in owns if own}, probe, codes)

    graph = graph.replace(
        nodes=tuple(map(opened, graph.nodes)), outputs=(*graph.outputs, *probe.taps)
    )
    graph = _patched(graph, {name: name for name in probe.patched - inner.keys()}, probe, codes)
    return prune(graph.replace(max_dims={} if probe.between_stages else graph.max_dims))


def _with_taps(choice: Node, taps: Mapping[str, Inner]) -> Node:
    """The choice with tensors of its branches as further outputs."""
    if names := [name for name, x in taps.items() if len(x.names) < len(choice.subgraphs)]:
        raise InputError(f"taps cannot name '{names[0]}', since only one branch of {choice} has it")

    def giving(branch: Graph) -> Graph:
        own = branch.outputs[: len(choice.outputs)]
        return branch.replace(outputs=(*own, *(x.name_in(branch) for x in taps.values())))

    return (
        replace(choice.with_subgraphs(giving), outputs=(*choice.outputs, *taps)) if taps else choice
    )


def _patched(graph: Graph, names: Mapping[str, str], probe: Probe, codes: Collection[str]) -> Graph:
    """The graph with a patch after each key of `names`. A value is the user's name for it."""
    renamed = {own: internal(own, "patched") for own in sorted(names)}
    graph, patches, built_in = redirected(graph, renamed), [], dict(probe.built_in)
    for own, new in renamed.items():
        name = names[own]
        is_codes = name in probe.functions and own in codes
        result = internal(own, "patched codes") if is_codes else new
        inputs, attributes = (own, _key(name)), {}
        if name in built_in:
            inputs, attributes = (own, ""), {"built_in": built_in[name]}
        patches.append(Node(name, "Patch", inputs, (result,), attributes, _PATCH))
        if is_codes:
            patches.append(Node(name, "Patch", (own, result), (new,), {"name": name}, _NO_SLOPE))
    return graph.replace(nodes=(*graph.nodes, *patches))


def _key(name: str) -> str:
    return internal(name, "patch")


def _as_array(value: Any) -> Value:
    x = np.array(value)
    if x.dtype.kind in "OSTU":
        raise InputError(f"a patch is a function or an array of numbers, not {value!r}")
    return put(x)


def _given(value: Value, x: Value) -> Value:
    """The patch that gives `value` for `x`. Like a tap, the value may have a padded capacity."""
    is_padded = isinstance(value, Padded) or any(map(jax.export.is_symbolic_dim, jnp.shape(x)))
    array: Value = value.array if isinstance(value, Padded) else value
    return jax.lax.slice(array, [0] * x.ndim, x.shape) if is_padded and array.ndim else array


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class _Outside:
    """A patch that runs between stages, so that all such patches share compiled code."""

    function: Callable[[Value], Value] | None

    def __call__(self, x: Value) -> Value:
        if self.function is None:
            raise Pause("a patch runs between stages")
        return self.function(x)

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> "_Outside":
        return cls(None)


def _patch(ctx: Context, x: Value, patch: Any, *, built_in: Any = None) -> Value:
    (name, _), (result,) = ctx.node.inputs, ctx.node.outputs
    y = (built_in if patch is None else patch)(ctx.env.get(unrounded(name), x))
    if not isinstance(x, jax.Array):
        return y
    if not isinstance(y, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise ValueError(f"it must return an array, not {type(y).__name__}")
    y = jnp.asarray(y)
    kinds = jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating
    new, old = ([jnp.issubdtype(a.dtype, kind) for kind in kinds].index(True) for a in (y, x))
    if y.shape not in (x.shape, ()) or new > old:
        raise ValueError(f"it must return {describe(x)} or a scalar, not {describe(y)}")
    if is_integer(x) and y.dtype != x.dtype:
        is_kept = survives(y, y.astype(x.dtype))
        require(is_kept, f"it returns a value that does not fit in {x.dtype}")
    y = jnp.broadcast_to(y, x.shape)
    if unrounded(name) in ctx.env:
        ctx.env[unrounded(result)] = y.astype(np.float32)
    return y.astype(x.dtype)


def _without_slope(before: Quantized, after: jax.Array, *, name: str) -> Codes:
    """The patched codes. A derivative that would have to pass them is an error, and not zero."""

    def refuse(_: jax.Array) -> jax.Array:
        raise InputError(
            f"no gradient can pass a function that patches the quantised codes '{name}'; "
            f"patch the floats before or after them"
        )

    return Codes(after, with_slope_of(refuse, centered(after), centered(before)))


_NO_SLOPE = Rule(_without_slope, codes=["before"], twin_at=1)
_PATCH = Rule(_patch, foreign=True, maybe_static=["patch"])
