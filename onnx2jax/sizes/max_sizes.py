"""Results of data-dependent size, padded to a bound that the user chose."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

from onnx2jax.errors import InputError
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import rewrite
from onnx2jax.jax_support.equations import shapes_of
from onnx2jax.jax_support.faults import require
from onnx2jax.sizes.padder import Padder, rule, with_capacity
from onnx2jax.sizes.symbols import Bound, Dim, Sizes


def sized_outputs(node: Node, fixed: Collection[str]) -> list[str]:
    """The outputs of a node whose size depends on data."""
    sized = node.rule.sized if node.rule else ()
    indices = sized(node, fixed) if callable(sized) else sized
    return [name for index, name in enumerate(node.outputs) if name and index in indices]


def set_bounds(
    graph: Graph, fixed: Collection[str], max_sizes: Mapping[str, int], max_rows: int | None
) -> Graph:
    """Gives nodes their bounds, and adds an output for the true size of each padded tensor."""
    paddable = [name for node in graph.walk() for name in sized_outputs(node, fixed)]
    for name in max_sizes:
        if name not in paddable:
            raise InputError(
                f"max_sizes names '{name}', but only these tensors can be padded: {paddable}"
            )

    def with_bound(node: Node) -> list[Node]:
        names = sized_outputs(node, fixed)
        bounds = [max_sizes[name] for name in names if name in max_sizes]
        bound = min(bounds, default=max_rows if names and node.subgraphs else None)
        if bound is None:
            return [node]
        return [
            dataclasses.replace(
                node, bound=bound, size_output=f"{names[0]}.size", padded_outputs=tuple(names)
            )
        ]

    graph = rewrite(graph, with_bound)
    padded = [node for node in graph.nodes if node.bound is not None]
    sizes = {f"{name}.size": n.size_output for n in padded for name in n.padded_outputs}
    return graph.replace(
        nodes=(*graph.nodes, *(alias(name, size) for name, size in sizes.items() if name != size)),
        outputs=(*graph.outputs, *sizes),
        specs={**graph.specs, **{name: TensorSpec(name, jnp.dtype("int64"), ()) for name in sizes}},
    )


def pad_to_bound(
    bound: int, size: Array, arrays: Sequence[Array], axes: Sequence[int], sizes: Sizes | None
) -> list[Array]:
    """Keeps the first `size` entries and pads with zeros.

    With `sizes`, the results' types have a symbol for `size`, so that no node sees the padding.
    """

    def pad(x: Array, axis: int) -> Array:
        widths = [(0, bound - n if a == axis else 0, 0) for a, n in enumerate(x.shape)]
        x = lax.pad(x, jnp.zeros((), x.dtype), widths)
        is_true = lax.broadcasted_iota(size.dtype, x.shape, axis) < size
        return jnp.where(is_true, x, jnp.zeros_like(x))

    padded = [pad(jnp.asarray(x), axis) for x, axis in zip(arrays, axes, strict=True)]
    if sizes is None or bound == 0:
        return padded
    if sizes.least:
        require(size >= sizes.least, "its result is empty, which a later node cannot take")
    return cut_to(sizes, Bound(sizes.least, sizes.range(bound)[1], stays=True), size, padded, axes)


def cut_to(
    sizes: Sizes, bound: Bound, size: Array, arrays: Sequence[Array], axes: Sequence[int]
) -> list[Array]:
    """The first `size` entries of the arrays, whose types have a new symbol for `size`."""
    index = sizes.add(bound)
    cut = partial(_cut_p.bind, index=index, dim=sizes.dim(index))
    return [cut(x, size, axis=axis) for x, axis in zip(arrays, axes, strict=True)]


def _cut_type(x: Any, _: Any, *, index: int, axis: int, dim: Dim) -> Any:
    return x.update(shape=(*x.shape[:axis], dim, *x.shape[axis + 1 :]))


_cut_p = Primitive("cut_to")
"""Takes the first `size` entries of `x`, where `size` becomes bounded size number `index`."""
_cut_p.def_abstract_eval(_cut_type)


@rule("cut_to")
def _cut(padder: Padder, eqn: JaxprEqn, x: Array, size: Array) -> Array:
    low, high, *_ = padder.sizes.bounds[eqn.params["index"]]
    padder.true[eqn.params["index"]] = jnp.clip(size, low, high).astype(jnp.int32)
    return with_capacity(x, padder.capacity(shapes_of(eqn.outvars)[0]))
