"""Finds the layer of an ONNX node whose name does not tell it."""

import ast
from collections.abc import Iterator, Sequence
from itertools import takewhile

from onnx import GraphProto, NodeProto

from onnx2jax.graph.layer_paths import MAX_DEPTH, Path, path_in_name, path_of_modules

_KEY = "pkg.torch.onnx.name_scopes"
"""Where PyTorch's dynamo exporter lists the modules around a node, and then the node's own name."""

_REWRITES = "pkg.onnxscript.rewriter.rule_name"


def scopes_of(nodes: Sequence[NodeProto], outer: Path, in_function: bool) -> Iterator[Path]:
    """Each node's `scopes`. `outer` is the layer of what holds its graph or calls its function."""
    readers: dict[str, list[NodeProto]] = {}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    for node in nodes:
        own = _scopes(node, outer, in_function)
        if node.op_type == "DynamicQuantizeLinear" and node.output:
            # onnxruntime names it for the layer before, but it is a part of those that read it.
            users = readers.get(node.output[0], ())
            paths = (_scopes(x, outer, in_function) or path_in_name(str(x.name)) for x in users)
            shared = takewhile(lambda names: len({*names}) == 1, zip(*paths, strict=False))
            own = tuple(names[0] for names in shared) or own
        yield own


def is_fused_with_norm(node: NodeProto) -> bool:
    """Whether PyTorch's dynamo exporter has merged a batch norm into the node."""
    rewrites = (entry.value for entry in node.metadata_props if entry.key == _REWRITES)
    return any("FuseBatchNormInto" in str(names) for names in rewrites)


def metadata(proto: GraphProto | NodeProto, key: str) -> str:
    """What an exporter noted under a key, or nothing."""
    return str({entry.key: entry.value for entry in proto.metadata_props}.get(key, ""))


def _scopes(node: NodeProto, outer: Path, in_function: bool) -> Path:
    modules = _modules(text) if (text := metadata(node, _KEY)) else []
    if is_fused_with_norm(node):
        # The exporter gives the merged node the batch norm's module, but keeps the weight's name.
        weights = (name for name in map(str, node.input[1:2]) if name.endswith(".weight"))
        modules += [name.removesuffix(".weight") for name in weights]
    stated = path_of_modules(modules)
    if not outer:
        return stated
    named = path_in_name(str(node.name))
    if in_function:  # Its calls share the names in a function's body.
        return (*outer, *named)[:MAX_DEPTH]
    return stated or (() if named else outer)


def _modules(text: str) -> list[str]:
    try:
        root, *modules, _ = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return []
    # A node that is in no module has a placeholder for the root's empty name.
    return modules if root == "" and {*map(type, modules)} == {str} else []
