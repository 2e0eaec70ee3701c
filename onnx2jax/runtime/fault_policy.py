"""What a call does about faults: it raises, or else spoils the results that depend on them."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Value, is_abstract, to_host
from onnx2jax.jax_support.absorbing import absorbing_multiply
from onnx2jax.jax_support.alarms import asked, for_each_example, is_staged
from onnx2jax.jax_support.faults import Fault, any_failed
from onnx2jax.jax_support.settings import promotion
from onnx2jax.runtime.checkify import tell_checkify
from onnx2jax.sizes.padded import Padded


def settled(graph: Graph, results: Sequence[Value], found: Sequence[Fault]) -> Sequence[Value]:
    """The graph's results, after acting on the faults of the call that gave them."""
    if not (found := announced(found)):
        return results
    groups = [(name, ("result", name)) for name in graph.results]
    return list(map(spoilt, results, upstream(graph, found, groups)))


def announced(found: Sequence[Fault]) -> list[Fault]:
    """The `undecided` faults, after telling the caller's `checkify` of them."""
    if traced := undecided(found):
        tell_checkify(traced)
        if (alarms := asked()) and alarms.nans and not is_staged():
            for_each_example(undecided, traced)  # Under `vmap` the results would be NaN.
    return traced


def undecided(found: Sequence[Fault]) -> list[Fault]:
    """The faults that cannot be read. If one of the others has failed, it is raised."""
    traced = []
    for fault in found:
        if is_abstract(fault.failed):
            traced.append(fault)
        elif to_host(fault.failed):
            jax.tree.map(to_host, fault).raise_if_failed()
    return traced


def upstream(
    graph: Graph, found: Sequence[Fault], groups: Iterable[Iterable[Hashable]]
) -> list[list[Fault]]:
    """For each group of tensors, the faults that one of them depends on."""
    bits: dict[Hashable, int] = {}  # Bit `i` stands for fault `i`.

    def joined(names: Iterable[Hashable]) -> int:
        mask = 0
        for name in names:
            mask |= bits.get(name, 0)
        return mask

    for index, fault in enumerate(found):
        bits.update((name, joined([name]) | 1 << index) for name in fault.tensors or [None])
    for node in graph.nodes:
        if mask := joined(node.reads):
            bits.update((name, joined([name]) | mask) for name in node.writes)
    masks = (joined([None, *names]) for names in groups)
    return [[fault for i, fault in enumerate(found) if mask >> i & 1] for mask in masks]


def spoilt(value: Value, found: Sequence[Fault]) -> Value:
    """The value, or NaN or the least integer throughout if one of the faults has failed."""
    if not found:
        return value
    spoil = partial(_spoilt, any_failed(found))

    def of_leaf(x: Value) -> Value:
        if isinstance(x, Padded):
            return Padded(spoil(x.array), x.sizes)
        return spoil(x) if isinstance(x, jax.Array) else x

    with promotion():
        return jax.tree.map(of_leaf, value, is_leaf=lambda x: isinstance(x, Padded))


@jax.custom_jvp
def _spoilt(failed: Array, x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(failed, np.array(np.nan).astype(x.dtype), x)
    return jnp.where(failed, np.array(x.dtype != bool and jnp.iinfo(x.dtype).min, x.dtype), x)


@_spoilt.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Makes gradients NaN too, unless the result is not used."""
    (failed, x), (_, tangent) = primals, tangents
    if jnp.issubdtype(x.dtype, jnp.inexact):
        tangent = absorbing_multiply(tangent, _spoilt(failed, jnp.ones((), x.dtype)))
    return _spoilt(failed, x), tangent
