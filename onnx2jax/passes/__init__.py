"""Rewrites of a graph for speed. Each is optional: the graph means the same without it."""

from jax.typing import DTypeLike

from onnx2jax.core.graph import Graph
from onnx2jax.passes.barriers import keep_shared_results
from onnx2jax.passes.batch_norm import fold_batch_norms
from onnx2jax.passes.divisions import relax_divisions
from onnx2jax.passes.layout import keep_channels_last
from onnx2jax.passes.precision import narrow_products


def optimise(graph: Graph, dtype: DTypeLike | None) -> Graph:
    for rewrite in (fold_batch_norms, relax_divisions, keep_shared_results, keep_channels_last):
        graph = rewrite(graph)
    return graph if dtype is None else narrow_products(graph, dtype)
