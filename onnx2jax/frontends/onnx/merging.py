"""Makes one model of a language model's first and later decoders, as optimum's merged one is."""

import copy
import re

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from onnx2jax.errors import ModelError
from onnx2jax.frontends.onnx.functions import nodes_in, opsets_of
from onnx2jax.frontends.onnx.tensors import stored_tensors
from onnx2jax.frontends.source import Source
from onnx2jax.graph.caches import BRANCH

Weights = dict[str, tuple[TensorProto, np.ndarray]]


def merged(first: Source, later: Source) -> Source:
    """The model with an If between the two. The weights that they share are held once."""
    model, other = (ModelProto.FromString(source.data) for source in (first, later))
    start, rest = model.graph, other.graph
    opsets, more = opsets_of(model.opset_import), opsets_of(other.opset_import)
    is_sparse = start.sparse_initializer or rest.sparse_initializer
    if opsets | more != more | opsets or model.functions != other.functions or is_sparse:
        raise ModelError("the first and later decoders are too unlike to merge; export one model")
    first_arrays, later_arrays = (_arrays(*pair) for pair in ((start, first), (rest, later)))
    weights = _hoisted(start, first_arrays[0], rest, {})
    weights |= _hoisted(rest, later_arrays[0], start, weights)
    inputs = {x.name: x for x in start.input}
    inputs |= {x.name: _for_both(inputs.get(x.name, x), x) for x in rest.input}
    inputs[BRANCH] = helper.make_tensor_value_info(BRANCH, TensorProto.BOOL, [1])
    outputs = [x for x in start.output if _gives(rest, x.name)]
    branches = {
        name: helper.make_graph(graph.node, name, [], list(map(_without_shape, outputs)))
        for name, graph in (("else_branch", start), ("then_branch", rest))
    }
    choice = helper.make_node("If", [BRANCH], [x.name for x in outputs], "decoders", **branches)  # type: ignore[arg-type]
    initializers, arrays = zip(*weights.values(), strict=True) if weights else ((), ())
    graph = helper.make_graph([choice], start.name, [*inputs.values()], outputs, initializers)
    model.graph.CopyFrom(graph)
    model.opset_import.extend(helper.make_opsetid(x, more[x]) for x in more.keys() - opsets.keys())
    arrays = *arrays, *first_arrays[1], *later_arrays[1], *first_arrays[2]
    return Source("onnx", model.SerializeToString(), {str(i): x for i, x in enumerate(arrays)})


def _arrays(graph: GraphProto, source: Source) -> tuple[list[np.ndarray], ...]:
    """A source's tensors: those of the graph's initializers, of its nodes, and of functions."""
    arrays = [source.tensors[str(index)] for index in range(len(source.tensors))]
    count, end = len(graph.initializer), len(stored_tensors(ModelProto(graph=graph)))
    return arrays[:count], arrays[count:end], arrays[end:]


def _hoisted(
    graph: GraphProto, arrays: list[np.ndarray], other: GraphProto, held: Weights
) -> Weights:
    """The graph's weights that are not `held` already. It is edited to read them all by name."""
    taken = {*held, *(name for node in nodes_in(other) for name in node.output)}
    unmatched, new, names, turns = dict(held), {}, {}, []
    for tensor, x in zip(graph.initializer, arrays, strict=True):
        name = tensor.name
        likely = [name] if name in unmatched else []
        if twin := next((n for n in (*likely, *unmatched) if _equal(unmatched[n][1], x)), None):
            names[name] = unmatched.pop(twin)[0].name
        elif twin := next(
            (n for n in unmatched if x.ndim == 2 and _equal(unmatched[n][1], x.T)), None
        ):
            names[name] = f"{twin}#transposed"
            turns.append(
                helper.make_node("Transpose", [unmatched.pop(twin)[0].name], [names[name]])
            )
        else:
            names[name] = tensor.name = f"{name}#{len(held)}" if name in taken else name
            new[tensor.name] = tensor, x
    for node in nodes_in(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
    for node in turns:
        graph.node.insert(0, node)
    # Older exporters list their weights among the inputs.
    for index in reversed([i for i, x in enumerate(graph.input) if x.name in names]):
        del graph.input[index]
    return new


def _equal(x: np.ndarray, y: np.ndarray) -> bool:
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return False
    return x.flat[:16].tobytes() == y.flat[:16].tobytes() and x.tobytes() == y.tobytes()


def _gives(later: GraphProto, name: str) -> bool:
    """Whether the later decoder computes an output. A past that it only reads becomes one."""
    if any(name in node.output for node in later.node):
        return True
    pasts = {re.sub("^past(_key_values)?", "present", x.name): x.name for x in later.input}
    if name.startswith("present") and (past := pasts.get(name.replace("_key_values", ""))):
        later.node.append(helper.make_node("Identity", [past], [name]))
        return True
    return False


def _for_both(first: ValueInfoProto, later: ValueInfoProto) -> ValueInfoProto:
    """The later decoder's declaration of an input, with the first's for the sizes that it fixes."""
    dims = (x.type.tensor_type.shape.dim for x in (first, later))
    for own, dim in zip(*dims, strict=False):
        if dim.HasField("dim_value"):
            dim.CopyFrom(own)
    return later


def _without_shape(value: ValueInfoProto) -> ValueInfoProto:
    bare = copy.deepcopy(value)
    if bare.type.HasField("tensor_type"):
        bare.type.tensor_type.ClearField("shape")
    return bare
