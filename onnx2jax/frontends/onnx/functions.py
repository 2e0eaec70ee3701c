"""Finds the functions that ONNX nodes call: the model's own, and the standard's."""

from collections.abc import Callable, Collection, Iterable, Iterator

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TypeProto
from onnx.defs import OpSchema

from onnx2jax.errors import ModelError
from onnx2jax.graph.limits import check_nesting, check_node_count

Key = tuple[str, str, str]
Replaced = Collection[tuple[str, str]]
"""The domain and name of each operator that the user gave a rule for."""


def domain_of(item: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def nodes_in(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """The nodes of a graph or a function, and those of their subgraphs."""
    for node in body.node:
        yield node
        for graph in subgraphs_of(node):
            yield from nodes_in(graph)


def local_functions(model: ModelProto, replaced: Replaced) -> dict[Key, FunctionProto]:
    """The model's functions. Raises if they are recursive, or expand to too many nodes."""
    found = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    found = {key: function for key, function in found.items() if key[:2] not in replaced}
    sizes: dict[Key, int] = {}

    def size(nodes: Iterable[NodeProto], callers: tuple[Key, ...], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            key = (domain_of(node), node.op_type, node.overload)
            if key in callers:
                raise ModelError(f"the function '{node.op_type}' is recursive, which ONNX forbids")
            if key in found and key not in sizes:
                sizes[key] = size(found[key].node, (*callers, key), depth + 1)
            total += 1 + sizes.get(key, 0)
            total += sum(size(graph.node, callers, depth + 1) for graph in subgraphs_of(node))
        return total

    check_node_count(size(model.graph.node, (), 1))
    return found


def schema_body(
    schema: OpSchema, node: NodeProto, opset: int, type_of: Callable[[str], TypeProto]
) -> FunctionProto | None:
    """The standard's own expansion of an operator that has no rule."""

    def newest(versions: Iterable[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_function:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(newest(schema.function_opset_versions))  # type: ignore[attr-defined]
    elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            newest(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            node.SerializeToString(),
            [type_of(name).SerializeToString() for name in node.input],
        )
    else:
        return None
    return FunctionProto.FromString(body) if body else None
