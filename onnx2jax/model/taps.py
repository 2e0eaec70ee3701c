"""Taps, which read a tensor of the main graph, and patches, which replace one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onnx2jax.errors import InputError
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
    among, patches = tensors_of(graph, weights), as_mapping("patches", patches)
    tapped = resolve(graph, "taps", as_names("taps", taps) or (), among)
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
    codes = probe.functions & twinned(graph) if probe.functions else frozenset()
    renamed = {name: internal(name, "patched") for name in sorted(probe.patched)}
    graph = redirected(graph.replace(outputs=(*graph.outputs, *probe.taps)), renamed)
    patches, built_in = [], dict(probe.built_in)
    for name, new in renamed.items():
        result = internal(name, "patched codes") if name in codes else new
        inputs, own = (name, _key(name)), {}
        if name in built_in:
            inputs, own = (name, ""), {"built_in": built_in[name]}
        patches.append(Node(name, "Patch", inputs, (result,), own, _PATCH))
        if name in codes:
            patches.append(Node(name, "Patch", (name, result), (new,), {"name": name}, _NO_SLOPE))
    max_dims = {} if probe.between_stages else graph.max_dims
    return prune(graph.replace(nodes=(*graph.nodes, *patches), max_dims=max_dims))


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
