"""Gives each of PyTorch's parameters its own tensor, where its exporter has stored equal ones once.

In a new network, the scales of all norms are equal, and so are layers that were copied. As one
weight they would share their gradients. A copy notes its original in its `doc_string`, so that an
untouched model is written as it was.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from onnx2jax.frontends.onnx.functions import nodes_in
from onnx2jax.frontends.onnx.scopes import metadata, scopes_of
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
    """The source as it is written: without the notes, and with the copies only if some differ."""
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
    """Removes the notes, and the copies too if they all equal their originals."""
    copies = [x for x in graph.initializer if x.doc_string[: len(_COPY_OF)] == _COPY_OF]
    idle = {x.output[0]: x for x in graph.node if x.op_type == "Identity" and x.output}
    aliases = {x.name: idle[x.name + _IDLE] for x in copies if x.name + _IDLE in idle}
    old, outputs = originals(graph), {value.name for value in graph.output}

    def is_needless(name: str) -> bool:
        if name not in old or name in outputs:
            return False
        x, y = arrays[name], arrays[old[name]]
        return x.shape == y.shape and x.tobytes() == y.tobytes()

    if not all(is_needless(x.name) for x in copies):
        for tensor in copies:
            tensor.ClearField("doc_string")
        for node in aliases.values():
            graph.node.remove(node)
        return True
    for node in nodes_in(graph):
        for index, name in enumerate(node.input):
            if name in old and (node.op_type == "Identity" or name not in aliases):
                node.input[index] = old[name]
    for name, node in aliases.items():
        node.output[0] = name
    for tensor in copies:
        graph.initializer.remove(tensor)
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
    signature = metadata(graph, "pkg.torch.export.ExportedProgram.graph_signature")
    targets = dict(re.findall(r"^([pb]_\w+): \w+ target='([^']+)'", signature, re.MULTILINE))
    if not targets:
        return
    layers = {target.rpartition(".")[0] for target in targets.values()}
    uses: dict[str, dict[Hashable, list[tuple[NodeProto, int]]]] = defaultdict(dict)
    for node, path in zip(graph.node, scopes_of(graph.node, (), False), strict=True):
        stored = [index for index, name in enumerate(node.input) if name in floats]
        taken, layer = [targets.get(name) for name in _taken_by(node)], ".".join(path)
        for place, index in enumerate(stored if node.output else ()):
            x, owner = floats[name := node.input[index]], None
            if not x.ndim and name not in targets.values():
                continue
            if len(taken) == len(stored):
                owner = taken[place]
            elif taken and x.ndim:  # The call became several nodes. It took its bias last.
                owner = taken[-(x.ndim == 1)]
            elif not is_fill(x):
                continue
            # A fill that names no parameter is a constant, or was folded from one of its layer's.
            key = owner or (x.size > 1 and layer in layers and path)
            uses[name].setdefault(key, []).append((node, index))
    names = {*(x.name for x in graph.initializer), *(n for x in graph.node for n in x.output)}
    for original, by_owner in uses.items():
        keeper = original if original in by_owner else next(iter(by_owner))
        for number, owner in enumerate(owner for owner in by_owner if owner != keeper):
            is_named = original in by_owner and isinstance(owner, str) and owner not in names
            name = str(owner) if is_named else f"{original}.{number + 1}"
            if name not in names:
                names.add(name)
                yield _Copy(original, name, by_owner[owner])


def _taken_by(node: NodeProto) -> list[str]:
    """The parameters and buffers of the call that a node comes from, if the node may read them."""
    call = metadata(node, "pkg.torch.onnx.fx_node")
    has_dummies = node.op_type == "InstanceNormalization" and "group_norm" in call
    return [] if has_dummies else re.findall(r"%([pb]_\w+)", call)
