"""Gives each of PyTorch's parameters its own tensor, where its exporter has stored equal ones once.

In a new network, the scales of all norms are equal, and so are layers that were copied. As one
weight they would share their gradients. A copy notes its original in its `doc_string`, and is
merged again as it is written, unless it has come to differ.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from onnx2jax.frontends.onnx.functions import nodes_in
from onnx2jax.frontends.onnx.tensors import arrays_of, stored_tensors
from onnx2jax.frontends.source import Source
from onnx2jax.graph.dtypes import is_fill, is_float
from onnx2jax.graph.layer_paths import path_in_name
from onnx2jax.graph.limits import check_expansion

_COPY_OF, _IDLE = "onnx2jax: a copy of ", " (merged)"
_FOLDED = "onnx::"
"""How TorchScript's names begin for what it computed from a parameter, such as a transpose."""

Arrays = dict[str, np.ndarray]
"""The values of the main graph's initializers."""


class _Copy(NamedTuple):
    original: str
    name: str
    uses: Sequence[tuple[NodeProto, int]]  # The nodes' inputs that are to read it.


def unmerged(source: Source, model: ModelProto) -> Source:
    """The source with the copies. `model` is its message, which this changes."""
    is_pytorch = model.producer_name == "pytorch" and model.ir_version >= 4
    return _edited(source, model, _add_copies) if is_pytorch else source


def remerged(source: Source) -> Source:
    """The source without the notes, and without the copies that still equal their originals."""
    if _COPY_OF.encode() not in source.data:
        return source
    return _edited(source, ModelProto.FromString(source.data), _drop_copies)


def originals(graph: GraphProto) -> dict[str, str]:
    """For each copy, the name of its original."""
    names, notes = ([getattr(x, key) for x in graph.initializer] for key in ("name", "doc_string"))
    noted = {f"{_COPY_OF}{name}": name for name in names}
    return {name: noted[note] for name, note in zip(names, notes, strict=True) if note in noted}


def _edited(
    source: Source, model: ModelProto, edit: Callable[[GraphProto, Arrays], bool]
) -> Source:
    """The source after `edit` has changed the main graph's initializers, if it says so."""
    values, count = arrays_of(stored_tensors(model), source.tensors), len(model.graph.initializer)
    arrays = {x.name: value for x, value in zip(model.graph.initializer, values, strict=False)}
    if len(arrays) < count or not edit(model.graph, arrays):
        return source
    values = [*(arrays[x.name] for x in model.graph.initializer), *values[count:]]
    return Source("onnx", model.SerializeToString(), {str(i): x for i, x in enumerate(values)})


def _add_copies(graph: GraphProto, arrays: Arrays) -> bool:
    inputs = {value.name for value in graph.input}
    floats = {name: x for name, x in arrays.items() if is_float(x) and name not in inputs}
    copies = [*_behind_aliases(graph, floats), *_by_signature(graph, floats)]
    check_expansion(sum(arrays[copy.original].size for copy in copies))
    tensors = {x.name: x for x in graph.initializer}
    for original, name, uses in copies:
        graph.initializer.append(tensors[original])
        graph.initializer[-1].MergeFrom(TensorProto(name=name, doc_string=_COPY_OF + original))
        arrays[name] = arrays[original]
        for node, index in uses:
            if node.output[0] == name:  # The alias stays in its place, in case it is needed again.
                node.output[0] += _IDLE
            else:
                node.input[index] = name
    return bool(copies)


def _drop_copies(graph: GraphProto, arrays: Arrays) -> bool:
    copies, nodes = originals(graph), list(nodes_in(graph))
    aliases = {x.output[0]: x for x in graph.node if x.op_type == "Identity" and x.output}
    outputs, renamed = {value.name for value in graph.output}, {}
    for tensor in [x for x in graph.initializer if x.doc_string[: len(_COPY_OF)] == _COPY_OF]:
        tensor.ClearField("doc_string")
        alias, x = aliases.get(tensor.name + _IDLE), arrays[tensor.name]
        old = arrays.get(copies.get(tensor.name, ""))
        is_equal = old is not None and (x.shape, x.tobytes()) == (old.shape, old.tobytes())
        if is_equal and tensor.name not in outputs:
            renamed[tensor.name] = copies[tensor.name], alias
            graph.initializer.remove(tensor)
        elif alias:
            graph.node.remove(alias)
    for node in nodes:
        for index, name in enumerate(node.input):
            if name in renamed and (node.op_type == "Identity" or not renamed[name][1]):
                node.input[index] = renamed[name][0]
    for name, (_, alias) in renamed.items():
        if alias:
            alias.output[0] = name
    return True


def _behind_aliases(graph: GraphProto, floats: Arrays) -> Iterator[_Copy]:
    """The copies for the TorchScript exporter, which writes an Identity for each equal tensor.

    One with a parameter's name is a parameter of its own. A folded one may come from a shared
    parameter, so it is another layer's only if it is a fill, or that layer has such an alias.
    """
    outputs = {value.name for value in graph.output}
    aliases = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", str(node.name))
        if len(node.input) == len(node.output) == 1 and isinstance(node.output[0], str)
        if node.input[0] in floats and node.output[0] not in outputs
    }
    readers = [x for x in reversed(graph.node) if x.op_type != "Identity"] if aliases else []
    layers = defaultdict(str, {n: _layer(node) for node in readers for n in node.input})
    distinct = {layers[name] for name in aliases if not name.startswith(_FOLDED)}
    seen = {(node.input[0], layers[name]) for name, node in aliases.items()}
    owned: dict[tuple[str, str], list[NodeProto]] = defaultdict(list)
    for name, node in aliases.items():
        original, layer = node.input[0], layers[name]
        called = re.sub(r"_\d+$", "", layer)  # A layer's later calls have a number.
        layer = called if called == layers[original] or (original, called) in seen else layer
        if not name.startswith(_FOLDED):
            yield _Copy(original, name, [(node, 0)])
        elif layer != layers[original] and (layer in distinct or is_fill(floats[original])):
            owned[original, layer].append(node)
    for (original, _), nodes in owned.items():
        yield _Copy(original, nodes[0].output[0], [(node, 0) for node in nodes])


def _layer(node: NodeProto) -> str:
    return "/".join(path_in_name(str(node.name)))


def _by_signature(graph: GraphProto, floats: Arrays) -> Iterator[_Copy]:
    """The copies for the dynamo exporter, whose nodes still name the parameters that they took."""
    signature = _metadata(graph, "pkg.torch.export.ExportedProgram.graph_signature")
    targets = dict(re.findall(r"^([pb]_\w+): \w+ target='([^']+)'", signature, re.MULTILINE))
    uses: dict[str, dict[Hashable, list[tuple[NodeProto, int]]]] = defaultdict(dict)
    for node in graph.node if targets else ():
        stored = [index for index, name in enumerate(node.input) if name in floats]
        taken = re.findall(r"%([pb]_\w+)", _metadata(node, "pkg.torch.onnx.fx_node"))
        for place, index in enumerate(stored if taken and node.output else ()):
            # A call that became several nodes took its matrix first, and its bias last.
            x = floats[node.input[index]]
            if len(taken) == len(stored) or x.ndim:
                owner = taken[place if len(taken) == len(stored) else -(x.ndim == 1)]
                uses[node.input[index]].setdefault(targets.get(owner), []).append((node, index))
    names = {*(x.name for x in graph.initializer), *(n for x in graph.node for n in x.output)}
    for original, by_owner in uses.items():
        keeper = original if original in by_owner else next(iter(by_owner))
        for number, owner in enumerate(owner for owner in by_owner if owner != keeper):
            is_named = original in by_owner and owner and owner not in names
            name = str(owner) if is_named else f"{original}.{number + 1}"
            if name not in names:
                names.add(name)
                yield _Copy(original, name, by_owner[owner])


def _metadata(proto: GraphProto | NodeProto, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")
