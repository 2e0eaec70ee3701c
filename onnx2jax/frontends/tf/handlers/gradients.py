"""Builds the nodes for a graph's custom gradients, and for SymbolicGradient."""

import dataclasses
from collections.abc import Callable, Sequence

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.shared.control_cleanup import simplified
from onnx2jax.frontends.tf.marks import OVERRIDE
from onnx2jax.frontends.tf.ops import gradients_custom
from onnx2jax.frontends.tf.parsing.operations import ARGUMENT, Function, Gradient, Operation, ref_of
from onnx2jax.frontends.tf.registry import op as rules
from onnx2jax.frontends.tf.scope import DOMAIN, Scope, Value, Variable
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.validation import unsupported_operators

Call = Callable[[Scope, Function, Sequence[Value]], list[Value]]

_WITHOUT_RULE = ("Identity", "IdentityN", "PartitionedCall", "StatefulPartitionedCall")
# An override may name an operator. TensorFlow computes these gradients from the inputs.
_BY_INPUTS = """Abs Add AddV2 Cos Erf Identity LeakyRelu Log Maximum Minimum Mul Neg RealDiv Sin
Softplus Softsign Square StopGradient Sub""".split()  # noqa: SIM905
# These come from the output, which the gradient's kernel takes first (1) or last (-1).
_BY_OUTPUT = dict.fromkeys(["Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh"], 1)
_BY_OUTPUT |= dict.fromkeys(["Elu", "Relu", "Relu6", "Selu"], -1)


def is_overridden(function: Function, operation: Operation) -> bool:
    if OVERRIDE not in operation.attributes or _is_swish(function, operation):
        return False
    return operation.op in _WITHOUT_RULE or bool(rules.find(operation.op))


def _is_swish(function: Function, operation: Operation) -> bool:
    """Whether the operation is `tf.nn.silu`, whose custom gradient only saves memory."""
    if operation.op != "IdentityN" or len(operation.inputs) not in (2, 3):
        return False
    gradient, (y, x, *beta) = operation.attributes[OVERRIDE], operation.inputs
    if isinstance(gradient, Gradient):
        ops = {o.op for o in gradient.function.operations}
        if not ops >= {"Sigmoid", "Square", "Sum"}:
            return False
    for op, first in [("Mul", (x,)), ("Sigmoid", ()), *(("Mul", (factor,)) for factor in beta)]:
        producer = function.by_name.get(y[0])
        inputs = producer.inputs if producer and producer.op == op else ()
        if not inputs or inputs[:-1] != first:
            return False
        y = inputs[-1]
    return y == x


def override(
    scope: Scope, operation: Operation, args: list[Value], results: list[Value], call: Call
) -> list[Value]:
    """The results, with the custom gradient. If that cannot be built, differentiating raises."""
    places = [i for i, x in enumerate(results) if isinstance(x, str) or x.is_reference]
    inputs = [scope.read(results[i]) for i in places]
    attributes: dict[str, Graph | str]
    try:
        gradient = operation.attributes[OVERRIDE]
        gradient = _of_operator(gradient, len(args)) if isinstance(gradient, str) else gradient
        backward = _backward(scope, operation, gradient, args, results, places, call)
        inputs += [scope.read(args[slot]) for slot in gradient.slots]
        rule, attributes = gradients_custom.CUSTOM, {"backward": backward}
    except (ModelError, ValueError, LookupError) as error:
        rule, attributes = gradients_custom.UNKNOWN, {"reason": summary(error)}
        if (DOMAIN, operation.op) in scope.store.replaced:
            rule, attributes = gradients_custom.USERS, {}
    names = {i: scope.name(operation.name, i) for i in places}
    if names:
        outputs = tuple(names.values())
        scope.nodes.append(
            Node(operation.name, "CustomGradient", tuple(inputs), outputs, attributes, rule)
        )
    return [names.get(i, x) for i, x in enumerate(results)]


def _of_operator(op: str, count: int) -> Gradient:
    """The gradient that TensorFlow registers for an operator, on a node with `count` inputs."""
    *xs, dy = [(str(index), ARGUMENT) for index in range(count + 1)]
    slots = tuple(range(count))
    if op in _BY_OUTPUT and count == 1:
        kernel = Operation("dx", f"{op}Grad", (*xs, dy)[:: _BY_OUTPUT[op]])
        return Gradient(Function((*xs, dy), (kernel,), (("dx", 0),)), slots, "outputs")
    if op not in _BY_INPUTS:
        raise LookupError(f"the file does not hold '{op}'")
    forward = Function(tuple(xs), (Operation("y", op, tuple(xs)),), (("y", 0),))
    derived = Operation("dx", "SymbolicGradient", (*xs, dy), attributes={"f": forward})
    function = Function((*xs, dy), (derived,), tuple(("dx", slot) for slot in slots))
    return Gradient(function, slots, "inputs")


def _backward(
    scope: Scope,
    operation: Operation,
    gradient: Gradient,
    args: list[Value],
    results: list[Value],
    places: list[int],
    call: Call,
) -> Graph:
    """The graph from the gradients of the results at `places` to the gradients of the slots."""
    inner = dataclasses.replace(scope.subgraph(operation.name), is_private=True)
    given = {index: inner.name("dy", index) for index in places}
    first = {"": [], "inputs": args, "outputs": results}[gradient.first]
    cotangents = [given.get(index, x) for index, x in enumerate(results)]
    captured = [_captured(inner, place, call) for place in gradient.captures]
    slopes = call(inner, gradient.function, [*first, *cotangents, *captured])
    outputs = tuple(map(inner.read, slopes))
    graph = simplified(Graph(tuple(inner.nodes), tuple(given.values()), outputs))
    if unknown := unsupported_operators(graph):
        raise ValueError(f"there is no rule for {', '.join(unknown)}")
    if missing := [name for name in graph.captures if name not in scope.store.taken]:
        raise ValueError(f"it needs {missing[0]}")
    if inner.assigned != scope.assigned or len(slopes) != len(gradient.slots):
        raise ValueError("it assigns a variable, or has too few or too many results")
    return graph


def _captured(scope: Scope, place: Operation | tuple[str, str], call: Call) -> Value:
    if isinstance(place, Operation):
        main = dataclasses.replace(scope, prefix="")
        return call(main, Function((), (place,), ((place.name, 0),)), [])[0]
    values, ref = scope.running.get(place[0], {}), ref_of(place[1])
    if value := values.get(ref) or values.get((ref[0], ARGUMENT)):
        return value
    raise ValueError(f"it needs the tensor '{place[1]}', which is not computed before the node")


def symbolic(scope: Scope, operation: Operation, args: Sequence[Value], call: Call) -> list[Value]:
    """Adds a SymbolicGradient, whose inputs are a function's arguments and results' gradients."""
    function, inner = operation.attributes.get("f"), scope.subgraph(operation.name)
    if stored := operation.attributes.get("gradient"):
        return call(scope.inlined(operation.name), stored, args)
    if not isinstance(function, Function):
        raise ValueError("an attribute that should name a function does not")
    count = len(function.arguments)
    inputs = [inner.name(f"{operation.name}/x", index) for index in range(count)]
    pairs = list(zip(args, inputs, strict=False))
    inner.assigned |= {x: name for x, name in pairs if isinstance(x, Variable)}
    results = call(inner, function, [x if isinstance(x, Variable) else name for x, name in pairs])
    graph = Graph(tuple(inner.nodes), tuple(inputs), tuple(map(inner.read, results)))
    outputs = tuple(scope.name(operation.name, index) for index in range(count))
    given, rule = tuple(map(scope.read, args)), gradients_custom.SYMBOLIC
    scope.nodes.append(
        Node(operation.name, operation.op, given, outputs, {"f": graph}, rule, DOMAIN)
    )
    return list(outputs)
