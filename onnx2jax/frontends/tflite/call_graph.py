"""Finds the subgraphs that an operator calls, and bounds a model's size with its calls inlined."""

from collections.abc import Iterator

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite.schema import File, Operator
from onnx2jax.graph.limits import check_nesting, check_node_count

_OPERANDS_IN_A_NODE = 32
"""An operator counts as one more node for each this many operands, which take as long to build."""


def callees(file: File, operator: Operator) -> Iterator[int]:
    for key, index in operator.options.items():
        if key.endswith("subgraph_index"):
            if not 0 <= index < len(file.subgraphs):
                raise ModelError(f"{operator.op} calls the subgraph {index}, which the file lacks")
            yield index


def check_size(file: File, entry: int) -> None:
    """Refuses a model that would be too large with a copy of a subgraph for each call of it."""
    sizes: dict[tuple[int, int], int] = {}

    def size(index: int, depth: int) -> int:
        check_nesting(depth)
        if (index, depth) not in sizes:
            graph = file.subgraphs[index]
            total = 1 + (len(graph.inputs) + len(graph.outputs)) // _OPERANDS_IN_A_NODE
            for operator in graph.operators:
                total += 1 + (len(operator.inputs) + len(operator.outputs)) // _OPERANDS_IN_A_NODE
                total += sum(size(callee, depth + 1) for callee in callees(file, operator))
                check_node_count(total)
            sizes[index, depth] = total
        return sizes[index, depth]

    size(entry, 0)
