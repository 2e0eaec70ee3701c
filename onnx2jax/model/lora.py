"""Low-rank adapters: a weight acts as if `alpha / rank * B @ A` were added to it.

A dense layer gets the two thin products beside it, so its matrix stays as it is stored. Any other
use of a float weight, such as a convolution or a lookup, reads the sum.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.errors import InputError, ModelError, warn
from onnx2jax.graph.analysis import kind_of
from onnx2jax.graph.dense_sites import Addition, Dense, Repetition, Site, Sites
from onnx2jax.graph.dtypes import Types, is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import internal, redirected, rewrite
from onnx2jax.graph.roles.weights import uses_of
from onnx2jax.graph.rule import Rule
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.model.names import users_of
from onnx2jax.numerics.dense import widening_product
from onnx2jax.numerics.quantized.linear import Quantized, dequantize, exact, quantize

MAX_LOSS = 0.02
"""The share of an adapter's change that rounding may cost, if it is to be merged into 16 bits."""


class Adapter(NamedTuple):
    """One weight's adapter. Pickles hold the fields in order, so each must keep its meaning."""

    weight: str
    rank: int
    scale: float
    inputs: int
    outputs: int
    transposed: bool  # The weight is stored with the outputs first, like `B @ A`.
    is_merged: bool  # The weight holds floats, so the sum can be stored in its place.

    @property
    def keys(self) -> tuple[str, str]:
        return f"{self.weight}.lora_A", f"{self.weight}.lora_B"


def adapters_for(
    graph: Graph, types: Types, learnt: Collection[str], names: Sequence[str], rank: int, alpha: Any
) -> list[Adapter]:
    """An adapter for each matrix among `names`. `learnt` excludes masks, scales and the like."""
    sites, used_as, users = Sites(graph, types), uses_of(graph), users_of(graph, types)
    adapters, reached = [], set()
    for name in dict.fromkeys(name for name in names if name not in graph.updates):
        x, found = types[name], sites.of(name)
        is_merged = _holds_floats(x, used_as[name])
        if found:
            layout = *found[0].shape, found[0].transposed
        elif is_merged and _is_matrix(x) and name in learnt:
            rows = _rows(x.shape, users[name])
            layout = x.size // rows, rows, True
        else:
            continue
        adapters.append(Adapter(name, rank, alpha / rank, *layout, is_merged))
        own = {node for site in found for node in (*site.chain, site.node)}
        reached |= set(users[name]) if is_merged else own
    if not adapters:
        raise InputError(
            f"none of the weights {list(names[:5])} is a matrix that can be adapted. "
            f"`onnx2jax inspect --params` lists the weights, and model.find selects some"
        )
    matrices = (name for name in names if _is_matrix(types[name]))
    wanted = (name for name in matrices if name in learnt or not is_float(types[name]))
    if missed := [n for n in wanted if n in graph.updates or not reached.issuperset(users[n])]:
        warn(
            f"the weights {missed[:5]} get no adapter where the graph assigns them, or uses their "
            f"quantised codes outside a dense layer"
        )
    return adapters


def _holds_floats(x: Any, uses: Collection[str]) -> bool:
    """Whether a weight holds plain floats, and no codes or scales."""
    return is_float(x) and x.dtype.itemsize > 1 and "buffer" not in uses


def _is_matrix(x: jax.ShapeDtypeStruct) -> bool:
    return sum(size > 1 for size in x.shape) > 1


def _rows(shape: tuple[int, ...], users: Sequence[Node]) -> int:
    """The rows of a weight as a matrix: its output channels, or what keeps the adapter smallest."""
    if "conv" in map(kind_of, users):
        return shape[0]
    splits = (math.prod(shape[:axis]) for axis in range(len(shape)))
    return min(splits, key=lambda rows: rows + math.prod(shape) // rows)


def types_of(adapters: Sequence[Adapter], types: Types) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes and types of `A` and `B`. They have at least 32 bits, to keep small steps."""
    is_wide = any(x.dtype == np.float64 for x in types.values())
    return {
        key: jax.ShapeDtypeStruct(shape, np.float64 if is_wide else np.float32)
        for a in adapters
        for key, shape in zip(a.keys, [(a.rank, a.inputs), (a.outputs, a.rank)], strict=True)
    }


def initial(adapters: Sequence[Adapter], types: Types, rng: Array) -> dict[str, Array]:
    """The adapters' first weights: `A` is uniform within `1 / sqrt(inputs)`, and `B` is zero."""
    weights: dict[str, Array] = {}
    for adapter in adapters:
        a, b = (types[key] for key in adapter.keys)
        limit, key = adapter.inputs**-0.5, jax.random.fold_in(rng, crc32(adapter.weight.encode()))
        drawn = jax.random.uniform(key, a.shape, a.dtype, -limit, limit)
        weights.update(zip(adapter.keys, [drawn, jnp.zeros(b.shape, b.dtype)], strict=True))
    return weights


def adapted(graph: Graph, types: Types, adapters: Sequence[Adapter]) -> Graph:
    """The graph with each adapter's product beside its sites, and the sum for other readers."""
    sites = Sites(graph, types)
    found = [(adapter, site) for adapter in adapters for site in sites.of(adapter.weight)]
    # A site reads the weight through nodes of its own, since other readers get the sum.
    reading = {site.node: (adapter, site) for adapter, site in found if adapter.is_merged}
    writing = {_changed(site): (adapter, site) for adapter, site in found}

    def change(node: Node) -> Iterator[Node]:
        adapter, site = writing.get(node.writes[0], (None, None))
        if node in reading:
            *chain, node = _from_own_chain(*reading[node])
            yield from chain
        if not (adapter and site):
            yield node
            return
        base = internal(_changed(site), "base")
        yield dataclasses.replace(node, outputs=(base, *node.outputs[1:]))
        yield _adapter_node(adapter, site, base)

    floats = [adapter for adapter in adapters if adapter.is_merged]
    sums = {adapter.weight: internal(adapter.weight, "sum") for adapter in floats}
    changed = redirected(rewrite(graph, change), sums)
    changed = redirected(changed, {internal(name, "stored"): name for name in sums})
    adding = (
        Node("", "Adapter", (a.weight, *a.keys), (sums[a.weight],), {"adapter": a}, _SUM)
        for a in floats
    )
    # Tensors that no site reads any more stay, for taps.
    kept = *graph.outputs, *graph.producers
    changed = changed.replace(nodes=(*changed.nodes, *adding), outputs=kept)
    return prune(changed).replace(outputs=graph.outputs)


def as_saved(adapter: Adapter, weights: Mapping[str, Any], stored: np.dtype) -> Adapter:
    """The adapter, no longer to be merged if the `stored` type would round its change away."""
    if not adapter.is_merged or stored.itemsize > 2:
        return adapter
    w, a, b = (weights[key] for key in (adapter.weight, *adapter.keys))
    w, change = np.asarray(w, np.float32), np.asarray(_change(a, b, adapter, w.shape))
    with np.errstate(all="ignore"):
        lost = (w + change).astype(stored).astype(change.dtype) - w.astype(stored) - change
    is_lost = np.linalg.norm(lost[np.isfinite(lost)]) > MAX_LOSS * np.linalg.norm(change)
    return adapter._replace(is_merged=not is_lost)


def merged(adapters: Sequence[Adapter], weights: Mapping[str, Any]) -> dict[str, Any]:
    """The base weights, with each adapter that can be merged added to its weight."""
    own = {key for adapter in adapters for key in adapter.keys}
    sums = {
        a.weight: np.asarray(_sum(*(weights[key] for key in (a.weight, *a.keys)), adapter=a))
        for a in adapters
        if a.is_merged
    }
    return {name: x for name, x in weights.items() if name not in own} | sums


def additions(
    adapters: Sequence[Adapter], weights: Mapping[str, Any], tuned: Graph, whole: Graph
) -> Iterator[Addition | Repetition]:
    """What to add to the `whole` source for unmerged adapters. `tuned` may be a cut of it."""
    sites, used = Sites(whole, {}), Sites(tuned, weights)
    for adapter in (adapter for adapter in adapters if not adapter.is_merged):
        found = {site.y.name: site for site in sites.of(adapter.weight)}
        if lost := [site.node for site in used.of(adapter.weight) if site.y.name not in found]:
            raise ModelError(
                f"the whole source has no place for the adapter beside {lost[0]}, since other "
                f"nodes use its sums. Nothing was written; pickle the model, or store its params"
            )
        w, a, b = (np.asarray(weights[key]) for key in (adapter.weight, *adapter.keys))
        if _holds_floats(w, uses_of(whole)[adapter.weight]):
            own = {node for site in found.values() for node in (*site.chain, site.node)}
            for node in users_of(whole, [adapter.weight])[adapter.weight]:
                if node not in own:
                    change = np.asarray(_change(a, b, adapter, w.shape))
                    stored = whole.weights[adapter.weight].dtype
                    yield Repetition(node, adapter.weight, change.astype(stored))
        for site in found.values():
            down, up = _factors(a, b, site.transposed != adapter.transposed)
            yield Addition(site, down, up * (adapter.scale * site.dense.scale))


def _changed(site: Site) -> str:
    """The tensor that gets the adapter's product.

    XLA fuses the scaling of integer sums with a bias. A term between those two would change the
    last digit even if it is zero, and later quantisations would magnify that.
    """
    return site.sums[0] if site.sums else site.y.name


def _from_own_chain(adapter: Adapter, site: Site) -> Iterator[Node]:
    """Copies of a site's chain and node that read the stored weight."""
    name = internal(adapter.weight, "stored")
    for step in site.chain:
        inputs, name = (name, *step.inputs[1:]), internal(step.outputs[0], site.y.name)
        yield dataclasses.replace(step, inputs=inputs, outputs=(name,))
    inputs = tuple(name if i == site.dense.matrix else x for i, x in enumerate(site.node.inputs))
    yield dataclasses.replace(site.node, inputs=inputs)


def _adapter_node(adapter: Adapter, site: Site, base: str) -> Node:
    grids = (name for grid in (site.x.grid, site.y.grid) for name in (*grid, "", "")[:2])
    attributes = {
        "scale": adapter.scale * site.dense.scale,
        "flipped": site.transposed != adapter.transposed,
        "dense": site.dense,
    }
    rule = _BESIDE_CODES if site.x.grid else _BESIDE
    inputs = base, site.x.name, *adapter.keys, *grids, site.sums[1] if site.sums else ""
    name, scopes = site.node.name, site.node.scopes
    return Node(name, "Adapter", inputs, (_changed(site),), attributes, rule, scopes=scopes)


def _factors(a: Any, b: Any, flipped: bool) -> tuple[Any, Any]:
    """`down` and `up` for `x @ down @ up`. A tied weight may be used `flipped`."""
    return (b, a) if flipped else (a.T, b.T)


def _beside(
    y: Quantized,
    x: Quantized,
    a: Array,
    b: Array,
    x_scale: Array | None,
    x_zero_point: Array | None,
    y_scale: Array | None,
    y_zero_point: Array | None,
    unit: Array | None,
    *,
    scale: float,
    flipped: bool,
    dense: Dense,
) -> Quantized:
    """A site's result `y` plus the adapter's product. `unit` is the scale of integer sums."""
    x = exact(x) if x_scale is None else dequantize(x, x_scale.reshape(()), x_zero_point)
    down, up = _factors(a, b, flipped)
    x = x.reshape(-1, len(down)) if dense.flattens else x
    change = widening_product((x.mT if dense.x_transposed and x.ndim > 1 else x) @ down * scale, up)
    if unit is not None:
        change /= jnp.where(unit == 0, 1, unit)
    if y_scale is None:
        # For a gradient, XLA would otherwise keep both terms and add them again.
        return materialized((exact(y) + change).astype(exact(y).dtype))
    total = dequantize(y, y_scale, y_zero_point) + change
    return quantize(total, y_scale, y_zero_point, exact(y).dtype)


def _sum(w: Array, a: Array, b: Array, *, adapter: Adapter) -> Array:
    return (w + _change(a, b, adapter, w.shape)).astype(w.dtype)


def _change(a: Any, b: Any, adapter: Adapter, shape: tuple[int, ...]) -> Array:
    change = jnp.matmul(b, a, precision=lax.Precision.HIGHEST) * adapter.scale
    return (change if adapter.transposed else change.T).reshape(shape)


_SUM = Rule(_sum)
_BESIDE = Rule(_beside, product=True)
_BESIDE_CODES = Rule(
    _beside, codes=["x", "y"], typed=True, twin_at=lambda node: 1 if node.inputs[6] else None
)
