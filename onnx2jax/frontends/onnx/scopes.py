"""Finds the layer of an ONNX node whose name does not tell it."""

import ast

from onnx import NodeProto

from onnx2jax.graph.layer_paths import MAX_DEPTH, Path, path_in_name, path_of_modules

_KEY = "pkg.torch.onnx.name_scopes"
"""Where PyTorch's dynamo exporter lists the modules around a node, and then the node's own name."""


def scopes_of(node: NodeProto, outer: Path, in_function: bool) -> Path:
    """A node's `scopes`. `outer` is the layer of what holds its graph, or calls its function."""
    stated = next((_path(entry.value) for entry in node.metadata_props if entry.key == _KEY), ())
    if not outer:
        return stated
    named = path_in_name(str(node.name))
    if in_function:  # Its calls share the names in a function's body.
        return (*outer, *named)[:MAX_DEPTH]
    return stated or (() if named else outer)


def _path(text: str) -> Path:
    try:
        root, *modules, _ = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ()
    # A node that is in no module has a placeholder for the root's empty name.
    return path_of_modules(modules) if root == "" and {*map(type, modules)} == {str} else ()
