"""Keeps the nodes that a graph's results need, in an order in which they can run."""

from collections.abc import Collection

from onnx2jax.errors import ModelError
from onnx2jax.graph.graph import Graph, Node


def prune(graph: Graph) -> Graph:
    """The graph and its subgraphs sorted, without the nodes and weights that nothing needs."""
    nodes = tuple(node.with_subgraphs(prune) for node in graph.nodes)
    graph = graph.replace(nodes=nodes)
    graph = graph.replace(nodes=_needed_nodes(graph, {*graph.inputs, *graph.weights}))
    needed = {*graph.captures, *graph.updates}
    return graph.replace(weights={name: x for name, x in graph.weights.items() if name in needed})


def _needed_nodes(graph: Graph, given: Collection[str]) -> tuple[Node, ...]:
    def producers(names: Collection[str]) -> list[Node]:
        return [graph.producers[n] for n in names if n in graph.producers and n not in given]

    needed, stack = set(), producers(graph.results)
    while stack:
        node = stack.pop()
        if node not in needed:
            needed.add(node)
            stack += producers(node.reads)

    # A depth-first search from each node in turn leaves a sorted graph in its own order.
    order: dict[Node, None] = {}
    entered: set[Node] = set()
    stack = [node for node in reversed(graph.nodes) if node in needed]
    while stack:
        node = stack[-1]
        missing = [other for other in producers(node.reads) if other not in order]
        if not missing:
            order[stack.pop()] = None
        elif node in entered:
            raise ModelError(f"the graph has a cycle: {node} depends on its own output")
        else:
            entered.add(node)
            stack += missing
    return tuple(order)
