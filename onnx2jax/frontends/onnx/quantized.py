"""What a quantised graph needs beyond a rule for each node.

Gradients pass through the codes that a graph computes and consumes, because each such tensor gets a
float32 twin (see `numerics.quantization`) that goes the same way. The tensor itself keeps its name,
type and producer, and XLA drops the twins from a program that takes no derivative.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from jax import Array
from onnx import TensorProto

from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.ordering import prune
from onnx2jax.core.registry import Function, Registry, Rule
from onnx2jax.frontends.onnx.domains import find_rule
from onnx2jax.numerics.quantization import Codes, centered, straight_through


class _Use(NamedTuple):
    codes: Collection[str]
    twin_at: Callable[[Node], int | None]


_USES: dict[Callable[..., Any], _Use] = {}
_DECODERS: dict[Callable[..., Any], Rule] = {}

# Operators that act on codes as they would on floats, with the inputs that hold codes.
_FIRST_INPUT = """DepthToSpace Expand Flatten Gather GatherElements GatherND Identity MaxPool
    ReduceMax ReduceMin Relu Reshape Resize Slice SpaceToDepth Split Squeeze Tile Transpose
    Unsqueeze"""
_TRANSPARENT = {
    **dict.fromkeys(_FIRST_INPUT.split(), slice(1)),
    **dict.fromkeys(["Add", "Clip", "Concat", "Max", "Min", "Mul", "Sub"], slice(None)),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_INTEGER_TYPES = [code for name, code in TensorProto.DataType.items() if "INT" in name]
_AS_FLOAT = Rule(centered, elementwise=True)
_WITH_TANGENT = Rule(straight_through, elementwise=True)


def quantized(
    registry: Registry,
    *ops: str,
    codes: Collection[str] = (),
    twin_at: int | Callable[[Node], int | None] | None = None,
    **facts: Any,
) -> Callable[[Function], Function]:
    """Registers a rule whose `codes` inputs are quantised, and may arrive as `Codes`.

    `twin_at` is the position, after the operator's own outputs, of the first one's twin. Weights
    that are codes, scales or zero points become buffers.
    """

    def register(function: Function) -> Function:
        names = inspect.signature(function).parameters
        buffers = [*codes, *(name for name in names if name.endswith(("scale", "zero_point")))]
        _USES[function] = _Use(codes, twin_at if callable(twin_at) else lambda node: twin_at)
        return registry(*ops, buffers=buffers, **facts)(function)

    return register


def decoded_by(decode: Callable[..., Array]) -> Callable[[Function], Function]:
    """Marks a rule that is `a @ decode(*weights, **attributes)`, plus its input `bias` if any.

    The decoding becomes a node of its own, so that it is done once and not in every call.
    """

    def register(function: Function) -> Function:
        _DECODERS[function] = Rule(decode)
        return function

    return register


def with_scales_as_buffers(graph: Graph) -> Graph:
    """Marks the scales of integer products, which a dynamic quantiser applies with a plain Mul."""
    producers = {name: node for node in graph.walk() for name in node.writes}

    def operands(name: str, *ops: str) -> tuple[str, ...]:
        return producers[name].inputs if name in producers and producers[name].op in ops else ()

    def is_product(name: str) -> bool:
        return any(operands(x, "MatMulInteger", "ConvInteger") for x in operands(name, "Cast"))

    factors = [operands(name, "Mul") for name in producers]
    found = {x for pair in factors if any(map(is_product, pair)) for x in pair if not is_product(x)}
    pending = list(found)
    while pending:
        name = pending.pop()
        sources = {*operands(name, "Mul"), *operands(name, "Cast", "Identity", "Reshape")[:1]}
        pending += sources - found
        found |= sources
    scales = dict.fromkeys(found.intersection(graph.weights), False)
    return graph.replace(trainable={**scales, **graph.trainable}) if scales else graph


def rewrite(graph: Graph) -> Graph:
    """The graph with twins and decoding nodes. It must be cut and validated already."""
    functions = {node.rule.function for node in graph.walk() if node.rule}
    return graph if functions.isdisjoint([*_USES, *_DECODERS]) else prune(_rewrite(graph, {}))


def _rewrite(graph: Graph, twins: dict[str, str]) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        node = node.with_subgraphs(lambda subgraph: _rewrite(subgraph, twins))
        assert node.rule is not None
        # A lowering of the user's own may do anything.
        is_standard = not node.domain and node.rule is find_rule("", node.op, node.version or 1)
        if node.rule.function in _USES:
            nodes.append(_with_twins(node, node.rule, twins))
        elif node.rule.function in _DECODERS:
            nodes += _decoded(node, node.rule)
        elif is_standard and node.op == "Cast" and node.inputs[0] in twins:
            nodes += _cast(node, twins)
        elif is_standard and node.op in _TRANSPARENT:
            nodes += [node, *_repeated_for_twins(node, twins)]
        else:
            nodes.append(node)
    return graph.replace(nodes=tuple(nodes))


def _new_twin(name: str, twins: dict[str, str]) -> str:
    return twins.setdefault(name, f"{name} (twin)")


def _with_twins(node: Node, rule: Rule, twins: dict[str, str]) -> Node:
    """A quantised operator that also reads its inputs' twins, and writes its result's."""
    use, count, outputs = _USES[rule.function], len(node.inputs), node.outputs
    paired = [i for i, x in enumerate(node.inputs) if x in twins and rule.slot(i) in use.codes]

    def call(*inputs: Any, **attributes: Any) -> Any:
        given: list[Any] = list(inputs[:count])
        for index, twin in zip(paired, inputs[count:], strict=True):
            given[index] = Codes(given[index], twin)
        return rule.function(*given, **attributes)

    position = use.twin_at(node)
    if position and outputs[0]:
        outputs = (*outputs, *[""] * (position - len(outputs)), _new_twin(outputs[0], twins))
    inputs = (*node.inputs, *(twins[node.inputs[i]] for i in paired))
    return dataclasses.replace(
        node, inputs=inputs, outputs=outputs, rule=Rule(call) if paired else rule
    )


def _cast(node: Node, twins: dict[str, str]) -> list[Node]:
    """A cast to a float takes the tangent over from the twin, and one to an integer keeps it."""
    (result,), twin = node.outputs, twins[node.inputs[0]]
    if node.attributes["to"] in _INTEGER_TYPES:
        twins[result] = twin
    if node.attributes["to"] not in _FLOAT_TYPES:
        return [node]
    plain = f"{result} (no tangent)"
    return [
        dataclasses.replace(node, outputs=(plain,)),
        Node(node.name, "StraightThrough", (plain, twin), (result,), rule=_WITH_TANGENT),
    ]


def _repeated_for_twins(node: Node, twins: dict[str, str]) -> Iterator[Node]:
    inputs = list(node.inputs)
    positions = [i for i in range(len(inputs))[_TRANSPARENT[node.op]] if inputs[i]]
    if not any(inputs[i] in twins for i in positions):
        return
    for i in positions:
        inputs[i] = twins.get(inputs[i], f"{node.writes[0]} (float input {i})")
        if node.inputs[i] not in twins:
            yield Node(node.name, "AsFloat", (node.inputs[i],), (inputs[i],), rule=_AS_FLOAT)
    results = node.outputs if node.op == "Split" else node.outputs[:1]
    outputs = tuple(name and _new_twin(name, twins) for name in results)
    if any(outputs):
        yield dataclasses.replace(node, inputs=tuple(inputs), outputs=outputs)


def _decoded(node: Node, rule: Rule) -> list[Node]:
    def standard(op: str, inputs: tuple[str, ...], output: str) -> Node:
        return Node(node.name, op, inputs, (output,), rule=find_rule("", op, 14), version=14)

    named = {rule.slot(i): name for i, name in enumerate(node.inputs)}
    result, bias = node.outputs[0], named.get("bias")
    matrix, product = f"{result} (matrix)", f"{result} (product)" if bias else result
    weights = tuple(name for slot, name in named.items() if slot not in ("a", "bias"))
    decode = _DECODERS[rule.function]
    return [
        dataclasses.replace(node, inputs=weights, outputs=(matrix,), rule=decode),
        standard("MatMul", (named["a"], matrix), product),
        *([standard("Add", (product, bias), result)] if bias else []),
    ]
