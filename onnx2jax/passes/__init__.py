"""Rewrites of a graph. They match the facts of rules, and know no format."""

from onnx2jax.graph.graph import Graph
from onnx2jax.passes.barriers import keep_shared_results
from onnx2jax.passes.batch_norm import fold_batch_norms
from onnx2jax.passes.layout import keep_channels_last
from onnx2jax.passes.packed_factors import keep_factors_packed


def optimised(graph: Graph) -> Graph:
    """The graph means the same without these."""
    for rewrite in (fold_batch_norms, keep_factors_packed, keep_shared_results, keep_channels_last):
        graph = rewrite(graph)
    return graph
