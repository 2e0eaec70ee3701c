"""Turns a subgraph into nodes, and handles the operators that call subgraphs or name values."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from onnx2jax.errors import ModelError, UnsupportedError
from onnx2jax.frontends.tflite import call_graph, hash_tables, state
from onnx2jax.frontends.tflite.operators import add_operator
from onnx2jax.frontends.tflite.ops.stablehlo import COMBINERS
from onnx2jax.frontends.tflite.row_updates import with_row_updates
from onnx2jax.frontends.tflite.schema import Operator
from onnx2jax.frontends.tflite.scope import Scope, Value
from onnx2jax.frontends.tflite.state import Handle
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.registry import alias


def run(scope: Scope) -> None:
    for operator in with_row_updates(scope.subgraph, scope.store.stored):
        is_handled = not operator.is_custom or operator.op.startswith("Flex")
        handler = HANDLERS.get(operator.op) if is_handled else None
        try:
            (handler or add_operator)(scope, operator)
        except (ValueError, KeyError, IndexError):
            raise ModelError(
                f"a {operator.op} operator has wrong inputs, outputs or options"
            ) from None


def _call(scope: Scope, args: Sequence[Value], codes: Collection[int] = ()) -> list[Value]:
    """Runs a subgraph on real numbers and handles. The arguments at `codes` are quantised."""
    for at, (index, value) in enumerate(zip(scope.subgraph.inputs, args, strict=True)):
        if at in codes:
            scope.values[index] = value
        else:
            scope.bind(index, value)
    run(scope)
    return list(map(scope.operand, scope.subgraph.outputs))


def _tensors(values: Sequence[Value]) -> tuple[str, ...]:
    names = tuple(value for value in values if value and isinstance(value, str))
    if len(names) < len(values):
        raise ValueError("a handle or nothing stands for a tensor")
    return names


def _state(scope: Scope) -> list[Handle]:
    """The variables that a subgraph may assign, and so returns."""
    return [handle for handle in scope.variables if handle in scope.starts]


def _add_caller(
    scope: Scope, kind: str, inputs: Sequence[str], written: Sequence[int], graphs: dict[str, Graph]
) -> None:
    """Adds a branch or a loop. Its results are the `written` tensors, and then the variables."""
    results = list(map(scope.target, written))
    variables = {handle: scope.store.claim(f"{handle.name} (next)") for handle in _state(scope)}
    scope.variables.update(variables)
    if outputs := [*results, *variables.values()]:
        scope.add(outputs[0], kind, inputs, outputs, **graphs)
        scope.settle(written, results, outputs[0])


def _if(scope: Scope, operator: Operator) -> None:
    condition, *args = map(scope.operand, operator.inputs)
    branches = {}
    for side in ("then", "else"):
        inner = scope.inner(operator.options[f"{side}_subgraph_index"])
        outputs = [x for x, _ in zip(_call(inner, args), operator.outputs, strict=True)]
        outputs += [inner.variables[handle] for handle in _state(scope)]
        branches[f"{side}_branch"] = Graph(tuple(inner.nodes), (), _tensors(outputs))
    _add_caller(scope, "IF", _tensors([condition]), operator.outputs, branches)


def _while(scope: Scope, operator: Operator) -> None:
    """Adds a loop. Its subgraphs capture what it does not change, so that weights stay weights."""
    cond, body = (scope.inner(operator.options[f"{x}_subgraph_index"]) for x in ("cond", "body"))
    args, handles = list(map(scope.operand, operator.inputs)), _state(scope)
    pairs = zip(body.subgraph.inputs, body.subgraph.outputs, args, strict=True)
    carried = [i for i, (a, b, x) in enumerate(pairs) if a != b and not isinstance(x, Handle)]
    init = _tensors([*(args[i] for i in carried), *(scope.variables[x] for x in handles)])

    def graph(inner: Scope, is_body: bool) -> Graph:
        inputs = tuple(scope.store.claim(f"{name} (carried)") for name in init)
        inner.variables.update(zip(handles, inputs[len(carried) :], strict=True))
        given = dict(zip(carried, inputs, strict=False))
        outputs = _call(inner, [given.get(i, x) for i, x in enumerate(args)])
        if is_body:
            outputs = [*(outputs[i] for i in carried), *(inner.variables[x] for x in handles)]
        elif len(outputs) != 1:
            raise ValueError("a condition has one result")
        return Graph(tuple(inner.nodes), inputs, _tensors(outputs))

    graphs = {"cond": graph(cond, False), "body": graph(body, True)}
    ends = dict(enumerate(zip(operator.outputs, args, strict=True)))
    _add_caller(scope, "WHILE", init, [ends.pop(i)[0] for i in carried], graphs)
    for index, unchanged in ends.values():
        scope.assign(index, unchanged)


def _inline(scope: Scope, index: int, inputs: Sequence[int]) -> list[Value]:
    """Runs a subgraph in place. Where it takes the codes that it is given, weights stay packed."""
    inner = scope.inner(index)
    inner.nodes, inner.variables = scope.nodes, scope.variables
    pairs = enumerate(zip(inputs, inner.subgraph.inputs, strict=True))
    codes = [
        at
        for at, (given, taken) in pairs
        if scope.quantization(given) and inner.quantization(taken)
        if scope.tensors[given].type == inner.tensors[taken].type
    ]
    args = [scope.read(i) if at in codes else scope.operand(i) for at, i in enumerate(inputs)]
    return _call(inner, args, codes)


def _composite(scope: Scope, operator: Operator) -> None:
    """Inlines the subgraph that spells out a named group of operators."""
    results = _inline(scope, operator.options["decomposition_subgraph_index"], operator.inputs)
    for index, result in zip(operator.outputs, results, strict=True):
        scope.assign(index, result)


def _combining(scope: Scope, operator: Operator) -> None:
    """Adds a scatter or a reduction, with the name of what its subgraph does to two values."""
    (index,) = call_graph.callees(scope.store.file, operator)
    body = scope.store.file.subgraphs[index]
    steps = [(o.op, sorted(o.inputs), o.outputs) for o in body.operators if _is_plain(o)]
    if not body.operators and body.outputs == body.inputs[1:]:
        combine = "replace"
    elif len(body.operators) == 1 and steps and steps[0][1:] == (sorted(body.inputs), body.outputs):
        combine = COMBINERS[steps[0][0]]
    else:
        raise UnsupportedError(
            f"a {operator.op} combines values by {[o.op for o in body.operators[:5]]}; only one "
            f"sum, product, minimum or maximum is supported"
        )
    add_operator(
        scope, dataclasses.replace(operator, options={**operator.options, "combine": combine})
    )


def _is_plain(operator: Operator) -> bool:
    activation = operator.options.get("fused_activation_function", "NONE")
    return operator.op in COMBINERS and activation == "NONE"


def _sort(scope: Scope, operator: Operator) -> None:
    inner = scope.inner(operator.options["comparator_subgraph_index"])
    inputs = tuple(scope.store.claim(inner.name(i) + " (compared)") for i in inner.subgraph.inputs)
    (is_less,) = _tensors(_call(inner, inputs))
    options = {**operator.options, "comparator": Graph(tuple(inner.nodes), inputs, (is_less,))}
    add_operator(scope, dataclasses.replace(operator, options=options))


def _call_once(scope: Scope, operator: Operator) -> None:
    """Inlines the subgraph that initialises variables. Any that a call assigns become buffers."""
    if not scope.is_main or scope.variables:
        raise ValueError("only a main graph is initialised, and before all else")
    _inline(scope, operator.options["init_subgraph_index"], [])
    store = scope.store
    assigned = state.assigned(store.file, store.file.subgraphs.index(scope.subgraph))
    for handle, start in scope.variables.items():
        if assigned is None or handle in assigned:
            if start not in store.origins:
                raise ModelError(f"the variable '{handle.name}' must start as a stored constant")
            name = store.claim(handle.name)
            key = state.key_of(name, store.origins[start])
            scope.variables[handle] = store.weight(name, key, store.weights[start])
            scope.starts[handle] = name


def _var_handle(scope: Scope, operator: Operator) -> None:
    (index,) = operator.outputs
    scope.values[index] = state.handle_of(operator)


def _read_variable(scope: Scope, operator: Operator) -> None:
    (source,), (index,) = operator.inputs, operator.outputs
    if (handle := scope.handle(source)) not in scope.variables:
        raise ModelError(f"the variable '{handle.name}' is read, but the file gives it no value")
    scope.nodes.append(alias(scope.define(index), scope.variables[handle]))


def _assign_variable(scope: Scope, operator: Operator) -> None:
    target, value = operator.inputs
    (scope.variables[scope.handle(target)],) = _tensors([scope.read(value)])


def _densify(scope: Scope, operator: Operator) -> None:
    """Passes the input on, since reading a sparse tensor has made it dense already."""
    (source,), (index,) = operator.inputs, operator.outputs
    scope.values[index] = scope.held(source)
    if source in scope.widened:
        scope.widened.add(index)


def _dequantize(scope: Scope, operator: Operator) -> None:
    (source,), (index,) = operator.inputs, operator.outputs
    (x,) = _tensors([scope.held(source)])
    if source in scope.widened:
        scope.bind(index, x)
    elif scope.quantization(source):
        node, name = scope.decoder(source), scope.define(index)
        scope.nodes.append(dataclasses.replace(node, name=name, outputs=(name,)))
    elif "FLOAT" in scope.tensors[source].type:
        add_operator(scope, dataclasses.replace(operator, op="CAST"))
    else:
        raise ValueError("its input has no scale")


def _quantize(scope: Scope, operator: Operator) -> None:
    (source,), (index,) = operator.inputs, operator.outputs
    if not scope.quantization(index):
        raise ValueError("its output has no scale")
    scope.bind(index, *_tensors([scope.real(source)]))


def _strided_slice(scope: Scope, operator: Operator) -> None:
    add_operator(scope, operator)
    if operator.options.get("offset"):  # The ends are counted from the beginnings.
        node = scope.nodes.pop()
        x, begin, end, strides = node.inputs
        end = scope.derived(node.name, "end", "ADD", begin, end)
        scope.nodes.append(dataclasses.replace(node, inputs=(x, begin, end, strides)))


HANDLERS: dict[str, Callable[[Scope, Operator], None]] = {
    "ASSIGN_VARIABLE": _assign_variable,
    "CALL_ONCE": _call_once,
    "DENSIFY": _densify,
    "DEQUANTIZE": _dequantize,
    "IF": _if,
    "QUANTIZE": _quantize,
    "READ_VARIABLE": _read_variable,
    "STABLEHLO_COMPOSITE": _composite,
    "STABLEHLO_REDUCE_WINDOW": _combining,
    "STABLEHLO_SCATTER": _combining,
    "STABLEHLO_SORT": _sort,
    "STRIDED_SLICE": _strided_slice,
    "VAR_HANDLE": _var_handle,
    "WHILE": _while,
    **hash_tables.HANDLERS,
}
