"""Gives a call's inputs fixed capacities, for `Padded` inputs, `max_dims=` and growing loops."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.static import Env, Value, is_host_only, is_traced
from onnx2jax.sizes.extents import Extents, Sized, bucket
from onnx2jax.sizes.padded import Padded, cut_or_padded
from onnx2jax.sizes.symbols import Bound, Sum

Limits = Mapping[Any, Mapping[int, int | None]]
"""For an input and an axis, its largest size, or `None` if it has no bound."""

Place = tuple[Any, int]


def check_max_dims(graph: Graph, values: Env) -> None:
    for name, limits in graph.max_dims.items():
        shape = getattr(getattr(values.get(name), "array", values.get(name)), "shape", ())
        for axis, limit in limits.items():
            if axis < len(shape) and isinstance(shape[axis], int) and shape[axis] > limit:
                raise InputError(
                    f"input '{name}' has {shape[axis]} entries along axis {axis}, above the bound "
                    f"of {limit} for {name_of(graph, (name, axis))!r}; raise it in max_dims="
                )


def in_buckets(graph: Graph, values: Env, limits: Limits) -> tuple[Env, Extents]:
    """The values padded to their buckets. Sizes 0 and 1 stay, as operators treat them specially."""
    sizes = {
        (name, axis): (x.shape[axis], bucket(x.shape[axis], limit))
        for name, x in values.items()
        if hasattr(x, "shape") and not is_host_only(x)
        for axis, limit in limits.get(name, {}).items()
        if axis < x.ndim and x.shape[axis] > 1
    }
    extents = Extents(spreads=True, guesses=True, counts=True)
    return _sized(graph, values, sizes, extents, lambda a, b: a == b)


def from_padded(graph: Graph, values: Env) -> tuple[Env, Extents]:
    """The values with a `Sized` array for each `Padded` one, and their true sizes.

    An axis of a plain array counts as padded if it has the name and capacity of a padded axis. The
    first stage then checks that the graph makes the two sizes equal.
    """
    arrays = {name: x.array if isinstance(x, Padded) else x for name, x in values.items()}
    sizes = {
        (name, axis): (_checked(name, x, axis), Bound(0, x.array.shape[axis]))
        for name, x in values.items()
        if isinstance(x, Padded)
        for axis in x.sizes
    }
    arrays, extents = _sized(graph, arrays, sizes, Extents(guesses=True), lambda a, b: a is b)
    named: dict[Hashable, Sum] = {}
    for (name, axis), (_, bound) in sizes.items():
        named.setdefault((name_of(graph, (name, axis)), bound.high), arrays[name].shape[axis])
    read = {*graph.results, *(name for node in graph.nodes for name in node.reads)}
    for name in filter(read.__contains__, graph.inputs):
        x = arrays.get(name)
        shape = list(getattr(x, "shape", ()))
        for axis, capacity in enumerate(shape):
            if dim := named.get((name_of(graph, (name, axis)), capacity)):
                bound = Bound(0, capacity, equals=dim, plain=(name, axis))
                extents, shape[axis] = extents.adding(bound, dim.of(extents.true))
                arrays[name] = Sized(getattr(x, "array", x), tuple(shape))
    return arrays, extents


def unpadded(results: list[Value]) -> list[Value]:
    return [
        unpadded(x) if isinstance(x, list) else x.trim() if isinstance(x, Padded) else x
        for x in results
    ]


def as_padded(graph: Graph, results: list[Value], extents: Extents) -> list[Value]:
    """Exact results, as `Padded` along the axes that the graph does not declare fixed."""

    def padded(name: str, x: Value) -> Value:
        shape = x.shape if isinstance(x, jax.Array) else ()
        declared = graph.spec(name).shape or [None] * len(shape)
        pairs = enumerate(zip(shape, declared, strict=False))
        sizes = {axis: size for axis, (size, dim) in pairs if not isinstance(dim, int)}
        return Padded(x, sizes) if sizes else x

    return list(map(padded, graph.results, results)) if extents.varies else results


def growing_axes(graph: Graph, values: Env, first: dict[str, Any]) -> Limits:
    """The axes of a loop body's inputs whose sizes differ from those noted in `first`."""
    limits = {}
    for name in graph.inputs:
        shape = getattr(values.get(name), "shape", ())
        pairs = enumerate(zip(shape, first.setdefault(name, shape), strict=False))
        if axes := [axis for axis, (now, before) in pairs if now != before]:
            limits[name] = dict.fromkeys(axes)
    return limits


def with_padded_rows(node: Node, values: Env, extents: Extents) -> Extents:
    """The extents with the true row count of a loop that ran on the host. It updates `values`."""
    if not (
        node.subgraphs and node.padded_outputs and (length := len(values[node.padded_outputs[0]]))
    ):
        return extents
    size = jax.numpy.minimum(values[node.size_output].astype(np.int32), length)
    extents, dim = extents.adding(Bound(0, length, stays=True), size)
    values |= {
        name: Sized(values[name], (dim, *values[name].shape[1:])) for name in node.padded_outputs
    }
    return extents


def name_of(graph: Graph, place: Place) -> Hashable:
    """The declared name of an input's axis, or else the place itself."""
    dims = graph.spec(place[0]).shape or ()
    return dims[place[1]] if place[1] < len(dims) and isinstance(dims[place[1]], str) else place


def _checked(name: Any, x: Padded, axis: int) -> Any:
    size, capacity = x.sizes[axis], x.array.shape[axis]
    if np.ndim(size) or jax.numpy.result_type(size).kind not in "iu":
        raise InputError(
            f"the size of '{name}' along axis {axis} must be one integer, not {size!r}"
        )
    if not is_traced(size) and not 0 <= size <= capacity:
        raise InputError(f"'{name}' has room for {capacity} entries along axis {axis}, not {size}")
    return size


def _sized(
    graph: Graph,
    arrays: Env,
    sizes: Mapping[Place, tuple[Any, Bound]],
    extents: Extents,
    is_same: Callable[[Any, Any], bool],
) -> tuple[Env, Extents]:
    """The arrays at their capacities, and the extents with their sizes.

    Axes of one name share a size if `is_same` says so, and an axis named "a + b" has a sum.
    """
    known: list[tuple[Hashable, Any, Bound, Sum]] = []
    dims: dict[Place, Sum] = {}
    for place in sorted(sizes, key=lambda place: "+" in str(name_of(graph, place))):
        name, (size, bound) = name_of(graph, place), sizes[place]
        same = (dim for n, s, b, dim in known if (n, b) == (name, bound) and is_same(s, size))
        dim = next(same, None) or _as_sum(str(name), size, known)
        if dim is None:
            extents, dim = extents.adding(bound, size if is_traced(size) else np.int32(size))
        known.append((name, size, bound, dim))
        dims[place] = dim

    def sized(name: Any, x: Value) -> Value:
        shape = [dims.get((name, axis), n) for axis, n in enumerate(getattr(x, "shape", ()))]
        if not any(isinstance(n, Sum) for n in shape):
            return x
        highs = [bound.high for bound in extents.bounds]
        return Sized(
            cut_or_padded(x, [n.of(highs) if isinstance(n, Sum) else n for n in shape]),
            tuple(shape),
        )

    return {name: sized(name, x) for name, x in arrays.items()}, extents


def _as_sum(name: str, size: Any, known: list[Any]) -> Sum | None:
    """The size of an axis named like "a + b", as a sum of `known` sizes and a constant."""
    terms = [term.strip() for term in name.split("+")]
    parts = {n: (s, dim) for n, s, _, dim in known if n in terms}
    if len(terms) < 2 or not parts or is_traced([size, *(s for s, _ in parts.values())]):
        return None
    indices = tuple(index for _, dim in parts.values() for index in dim.indices)
    return Sum(indices, int(size - sum(s for s, _ in parts.values())))
