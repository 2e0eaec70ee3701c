"""Gives each layer its own copy of a fill that the converter stores once, such as a zero bias.

Other equal constants stay one weight, since no
two layers get those by chance. A fill stays one weight where it has the same position after the
same other weights, as in a layer that is applied twice, or that two signatures share.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnx2jax.frontends.tflite import ops, tensors  # noqa: F401  Importing registers the rules.
from onnx2jax.frontends.tflite.editor import Editor
from onnx2jax.frontends.tflite.registry import custom, op
from onnx2jax.frontends.tflite.schema import File, Operator, Subgraph, Tensor
from onnx2jax.graph.dtypes import is_fill
from onnx2jax.graph.limits import check_expansion

_UNPACKING = ("DENSIFY", "DEQUANTIZE")


class _Use(NamedTuple):
    """Where a subgraph reads a fill, and which of the fill's copies it is to read."""

    subgraph: int
    operator: int  # -1 if the subgraph returns the fill.
    position: int
    tensor: int
    unpacker: int | None  # The operator that makes floats of the tensor on its way.
    copy: int = 0


def unmerged(
    data: bytearray, file: File, stored: Mapping[str, np.ndarray]
) -> tuple[bytes, dict[str, str]]:
    """Edits a file to add blank copies. Gives its new head, and the key of each copy's fill."""
    uses = _numbered_uses(file, stored)
    if not any(use.copy for use in uses):
        return b"", {}
    copies = {(tensors.key_of(x := _tensor(file, use)), use.copy): x for use in uses if use.copy}
    check_expansion(sum(stored[key].size for key, _ in copies))
    editor, buffers, originals = Editor(data), {}, {}
    for (key, copy), tensor in copies.items():
        buffers[key, copy] = editor.add_buffer(bytes(file.buffers[tensor.buffer].size))
        originals[tensors.key_of(dataclasses.replace(tensor, buffer=buffers[key, copy]))] = key

    # A tensor stays with its first reader, and so keeps its name.
    first: dict[tuple[int, int], int] = {}
    added: dict[tuple[int, int, int], int] = {}
    for number, reader, position, index, unpacker, copy in uses:
        subgraph = file.subgraphs[number]
        tensor = subgraph.tensors[index]
        buffer = buffers.get((tensors.key_of(tensor), copy), tensor.buffer)
        if first.setdefault((number, index), copy) == copy:
            editor.set_buffer(number, index, buffer)
            continue
        if (number, index, copy) not in added:
            name = f"{tensor.name}.{copy}"
            added[number, index, copy] = editor.copy_tensor(number, index, name, buffer)
        read = subgraph.operators[reader].inputs[position]
        if unpacker is not None and (number, read, copy) not in added:
            name = f"{subgraph.tensors[read].name}.{copy}"
            result = added[number, read, copy] = editor.copy_tensor(number, read, name)
            editor.copy_operator(number, unpacker, added[number, index, copy], result)
        editor.set_input(number, reader, position, added[number, read, copy])
    return editor.head(), originals


def _tensor(file: File, use: _Use) -> Tensor:
    return file.subgraphs[use.subgraph].tensors[use.tensor]


def _numbered_uses(file: File, stored: Mapping[str, np.ndarray]) -> list[_Use]:
    weights = {place: tensors.key_of(x) for place, x in tensors.constants(file) if _may_be_tuned(x)}
    fills = {key for key in set(weights.values()) if is_fill(stored[key])}
    entries = {signature.subgraph for signature in file.signatures.values()}
    by_subgraph: dict[int, dict[int, str]] = defaultdict(dict)
    for (number, index), key in weights.items():
        by_subgraph[number][index] = key
    owners: dict[str, dict[Hashable, int]] = defaultdict(dict)
    uses = []
    for number, keys in by_subgraph.items():
        start = -1 if number in entries else number
        for use, owner in _owners(file.subgraphs[number], number, keys, fills, start):
            known = owners[keys[use.tensor]]
            uses.append(use._replace(copy=known.setdefault(owner, len(known))))
    return uses


def _may_be_tuned(tensor: Tensor) -> bool:
    is_real = "FLOAT" in tensor.type or ("INT" in tensor.type and tensor.quantization)
    return bool(is_real and tensor.shape and not tensor.is_variable)


def _owners(
    subgraph: Subgraph, number: int, keys: Mapping[int, str], fills: Collection[str], start: int
) -> Iterator[tuple[_Use, Hashable]]:
    """Each use of a fill, with the weights of the last layer and a count of the uses since then.

    `start` stands for the weights before the first layer.
    """
    held: dict[int, tuple[int, int | None]] = {index: (index, None) for index in keys}
    readers = []
    for at, operator in enumerate(subgraph.operators):
        unpacks = operator.op in _UNPACKING and len(operator.inputs) == len(operator.outputs) == 1
        if unpacks and operator.inputs[0] in held:
            held[operator.outputs[0]] = held[operator.inputs[0]][0], at
        else:
            readers.append((at, operator))
    sparse = {index for index in keys if subgraph.tensors[index].sparsity}
    filled = {i: x for i, x in held.items() if keys[x[0]] in fills and x[0] not in sparse}
    for index in (*subgraph.inputs, *subgraph.outputs):
        if index in filled:
            yield _Use(number, -1, 0, *filled[index]), (number, filled[index][0], "end")

    layers: dict[int, Hashable] = {-1: start}
    last_layer: dict[int, int] = {}
    counts: Counter[tuple[int, str]] = Counter()
    for at, operator in readers:
        others = [held[i][0] for i in operator.inputs if i in held and i not in filled]
        if own := [keys[i] for i in others if _marks_a_layer(operator, subgraph.tensors[i])]:
            layers[at] = tuple(own)
        layer = at if own else max((last_layer.get(i, -1) for i in operator.inputs), default=-1)
        last_layer |= dict.fromkeys(operator.outputs, layer)
        for position, index in enumerate(operator.inputs):
            if index in filled:
                counts[place := (layer, keys[filled[index][0]])] += 1
                yield _Use(number, at, position, *filled[index]), (layers[layer], counts[place])


def _marks_a_layer(operator: Operator, weight: Tensor) -> bool:
    """Whether a weight is one layer's, as a kernel or bias is, and a mask or table is not."""
    rule = (custom if operator.is_custom else op).find(operator.op)
    return bool(rule and rule.product) or sum(n > 1 for n in weight.shape) == 1
