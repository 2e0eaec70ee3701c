"""Turns functions into nodes: a call is inlined, and a branch or loop gets subgraphs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.tf.handlers import asserts, gradients, lookup_tables, variables
from onnx2jax.frontends.tf.parsing.operations import Function, Operation, Ref
from onnx2jax.frontends.tf.parsing.operator_outputs import output_count
from onnx2jax.frontends.tf.registry import op as rules
from onnx2jax.frontends.tf.scope import DOMAIN, Scope, Value, Variable
from onnx2jax.graph import assertion_tokens
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.limits import MAX_NODES
from onnx2jax.graph.registry import IDENTITY, alias
from onnx2jax.graph.rewriter import redirected
from onnx2jax.graph.rule import Rule

_NOT_LEARNT = dataclasses.replace(IDENTITY, buffers=["x"])
_LITERAL = Rule(lambda *, value: value, folds=True, shape_only=True)


def run(scope: Scope, function: Function, args: Sequence[Value]) -> dict[Ref, Value]:
    """Adds a function's nodes to the scope. Returns the value of each of its tensors."""
    if len(args) != len(function.arguments):
        raise ValueError(f"it passes {len(args)} arguments, not {len(function.arguments)}")
    given = dict(zip(function.arguments, args, strict=True))
    values: dict[Ref, Value] = dict(given)
    scope = dataclasses.replace(scope, running={**scope.running, function.name: values, "": values})
    waits: dict[str, frozenset[str]] = {}
    for operation in function.operations:
        inputs = [lookup(values, ref) for ref in operation.inputs]
        used = function.widths.get(operation.name, 0)
        before = _union([scope.waits, *(waits[name] for name in operation.needs if name in waits)])
        own = scope if before is scope.waits else dataclasses.replace(scope, waits=before)
        first_node, first_token = len(scope.nodes), len(scope.tokens)
        try:
            if gradients.is_overridden(function, operation) and not scope.store.is_loading:
                results = _with_gradient(own, operation, inputs, used)
            else:
                results = _evaluate(own, operation, inputs, used)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ModelError(f"{operation} is malformed: {summary(error)}") from None
        for name in (name for node in scope.nodes[first_node:] for name in node.writes):
            scope.store.waits.setdefault(name, before)
        waits[operation.name] = _union([before, frozenset(scope.tokens[first_token:])])
        for index, value in enumerate(results):
            ref = (operation.name, index)
            values[ref] = given.get(ref) or _named(scope, ref, value)
            scope.store.waits.setdefault(values[ref], waits[operation.name])
    return values


def _union(sets: Sequence[frozenset[str]]) -> frozenset[str]:
    """All the tokens of the sets. A set that has every token is shared and not copied."""
    largest = max(sets, key=len)
    others = [x for x in sets if x is not largest and not x <= largest]
    return largest.union(*others) if others else largest


def lookup(values: Mapping[Ref, Value], ref: Ref) -> Value:
    """The value of a tensor. A dangling reference gets a name that is an error once needed."""
    return values.get(ref) or f"{ref[0]}:{max(ref[1], 0)} (undefined)"


def _named(scope: Scope, ref: Ref, value: Value) -> Value:
    """The value, under its node's name too if it only passes through a node of the main graph."""
    if scope.prefix or scope.is_private or scope.store.is_loading or ref in scope.store.named:
        return value
    if isinstance(value, Variable) and (not value.is_reference or value.node == ref[0]):
        return value
    name = scope.name(*ref)
    scope.nodes.append(alias(name, scope.read(value)))
    if isinstance(value, Variable):
        return dataclasses.replace(value, copy=(name, scope.current(value)))
    return name


def _call(scope: Scope, function: Any, args: Sequence[Value]) -> list[Value]:
    if not isinstance(function, Function):
        raise ValueError("an attribute that should name a function does not")
    values = run(scope, function, args)
    return [lookup(values, ref) for ref in function.results]


def _evaluate(scope: Scope, operation: Operation, args: list[Value], used: int) -> list[Value]:
    name, op, attributes = operation.name, operation.op, operation.attributes
    replacement = scope.store.replaced.get((DOMAIN, op))
    if op in HANDLERS and not replacement:
        return HANDLERS[op](scope, operation, args)
    count = max(used, output_count(operation))
    if count > MAX_NODES // 16:
        raise ValueError(f"it would have {count:,} outputs")
    if replacement:
        return scope.add(name, op, args, count, **_attributes_for(replacement, attributes))
    is_gradient = op == "OptionalGetValue" and any("_grad" in x for x in (name, *scope.running))
    if is_gradient or op == "OptionalFromValue":
        attributes = {**attributes, "branch": scope.branch}
    if rules.find(op):
        return scope.add(name, op, args, count, **attributes)
    results = scope.add(name, op, args, count) if count else []
    variables.assign_unknown(scope, operation, args)
    return results


def _with_gradient(scope: Scope, operation: Operation, args: list[Value], used: int) -> list[Value]:
    # The results with the custom gradient get the name. A handler uses it only as a prefix.
    name = operation.name if operation.op in HANDLERS else f"{operation.name} (forward)"
    results = _evaluate(scope, operation.replace(name=name), args, used)
    return gradients.override(scope, operation, args, results, _call)


def _attributes_for(function: Callable[..., Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a user's rule names, or all public ones if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {
        key: x
        for key, x in attributes.items()
        if key in parameters or (takes_any and not key.startswith("_"))
    }


def _constant(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    """Makes a constant a weight. All calls of a function share the constants in its body."""
    store, key, x = scope.store, operation.attributes.get("key"), operation.attributes["value"]
    if x is None:
        reason = "a constant that holds neither numbers nor UTF-8 text"
        return [scope.missing(scope.name(operation.name), reason)]
    if scope.is_private and key not in store.stored_as:
        name = scope.name(operation.name)
        scope.nodes.append(Node(name, "Const", (), (name,), {"value": np.asarray(x)}, _LITERAL))
        return [name]
    name = store.stored_as.get(key or "") or scope.weight(
        scope.name(operation.name), np.asarray(x), key
    )
    if not (store.trainable_is_stated and x.size > 1 and is_float(x)):
        return [name]
    # What a model with variables stores as a constant was not learnt, however it is used.
    output = store.claim(f"{name}/read")
    scope.nodes.append(Node(output, "Identity", (name,), (output,), rule=_NOT_LEARNT))
    return [output]


def _placeholder(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    return [scope.missing(scope.name(operation.name), "a placeholder that is no input")]


def _identity(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    return list(args)


def _inline(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    return _call(scope.inlined(operation.name), operation.attributes.get("f"), args)


def _branch(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    """Adds an If or a Case. Branches capture their arguments, and also return what they assign."""
    attributes, is_if = operation.attributes, operation.op.endswith("If")
    names = ("then_branch", "else_branch")
    functions = [attributes.get(name) for name in names] if is_if else attributes["branches"]
    scopes = [  # An If's branches are numbered as in the Case that freezing turns it into.
        dataclasses.replace(scope.subgraph(operation.name), branch=number ^ is_if)
        for number in range(len(functions))
    ]
    results = [_call(s, f, args[1:]) for s, f in zip(scopes, functions, strict=True)]
    written = [v for s in scopes for v, name in s.assigned.items() if name != scope.current(v)]
    written = list(dict.fromkeys(written))
    for inner, values in zip(scopes, results, strict=True):
        values += map(inner.current, written)

    choices = list(zip(*results, strict=True))
    varying = [index for index, values in enumerate(choices) if len(set(values)) > 1]
    has_token = any(inner.tokens for inner in scopes)

    def graph(inner: Scope, values: list[Value]) -> Graph:
        outputs = [_tensor(inner, values[i]) for i in varying]
        outputs += [inner.join(operation.name, inner.tokens)] if has_token else []
        return Graph(tuple(inner.nodes), (), tuple(outputs))

    graphs = tuple(map(graph, scopes, results))
    subgraphs = dict(zip(names, graphs, strict=True)) if is_if else {"branches": graphs}
    merged = _add_control(scope, operation, args[:1], results[0], varying, subgraphs, has_token)
    count = len(merged) - len(written)
    scope.assigned.update(zip(written, map(scope.read, merged[count:]), strict=True))
    return merged[:count]


def _loop(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    """Adds a While. It carries what the body changes, and captures the rest, which stays static."""
    known, function = list(scope.store.variables.values()), operation.attributes.get("body")
    if isinstance(function, Function):  # A reference variable may give a carried value its start.
        pairs = zip(args, function.arguments, function.results, strict=True)
        args = [x if start == end or _is_handle(x) else scope.read(x) for x, start, end in pairs]
    init = [*args, *map(scope.current, known)]

    def subgraph(key: str) -> tuple[Scope, list[Value], list[Value]]:
        inner = scope.subgraph(operation.name)
        state = [
            x if isinstance(x, Variable) else inner.name(f"{operation.name}/{key}/{index}")
            for index, x in enumerate(init)
        ]
        inner.assigned = dict(zip(known, map(inner.read, state[len(args) :]), strict=True))
        results = _call(inner, operation.attributes.get(key), state[: len(args)])
        if len(inner.assigned) > len(known):
            raise ValueError("it assigns a variable that is created inside the loop")
        return inner, state, [*results, *map(inner.current, known)]

    body, state, after = subgraph("body")
    varying = [i for i, (x, y) in enumerate(zip(state, after, strict=True)) if x != y]
    cond, cond_state, (proceed, *cond_after) = subgraph("cond")
    if cond_after != cond_state[len(args) :]:
        raise ValueError("its condition must give one value and assign no variable")

    has_token = bool(cond.tokens or body.tokens)
    if cond.tokens:
        token = cond.join(operation.name, cond.tokens)
        cond.nodes.append(assertion_tokens.after(token, _tensor(cond, proceed), [token]))
        (proceed,) = cond.nodes[-1].outputs

    def graph(inner: Scope, state: list[Value], results: list[Value]) -> Graph:
        inputs = tuple(_tensor(inner, state[i]) for i in varying)
        pairs = zip(state, map(scope.read, init), strict=True)
        outer = {x: y for x, y in pairs if isinstance(x, str) and x not in inputs}
        outputs = tuple(_tensor(inner, x) for x in results)
        inputs += (inner.token(operation.name),) if has_token else ()
        return redirected(Graph(tuple(inner.nodes), inputs, outputs), outer)

    starts, ends = [init[i] for i in varying], [after[i] for i in varying]
    if has_token:  # The loop carries the token like any other value.
        starts.append(scope.join(operation.name, ()))
        ends.append(body.join(operation.name, body.tokens))
    subgraphs = {"cond": graph(cond, cond_state, [proceed]), "body": graph(body, state, ends)}
    final = _add_control(scope, operation, starts, init, varying, subgraphs, has_token)
    for index in varying:
        if index >= len(args):
            scope.assigned[known[index - len(args)]] = scope.read(final[index])
    return final[: len(args)]


def _add_control(
    scope: Scope,
    operation: Operation,
    args: Sequence[Value],
    values: Sequence[Value],
    varying: Sequence[int],
    subgraphs: Mapping[str, Any],
    has_token: bool,
) -> list[Value]:
    """Adds the node for a branch or loop. Returns `values`, with its outputs at `varying`."""
    outputs = {index: scope.name(operation.name, index) for index in varying}
    token = [scope.token(operation.name)] if has_token else []
    scope.tokens.extend(token)
    if names := (*outputs.values(), *token):
        name, op, inputs = operation.name, operation.op, tuple(map(scope.read, args))
        node = Node(name, op, inputs, names, subgraphs, rules.find(op), DOMAIN)
        scope.nodes.append(node)
    return [outputs.get(index, x) for index, x in enumerate(values)]


def _is_handle(value: Value) -> bool:
    return isinstance(value, Variable) and not value.is_reference


def _tensor(scope: Scope, value: Value) -> str:
    if _is_handle(value):
        raise ValueError("which variable it returns depends on data")
    return scope.read(value)


HANDLERS: dict[str, Callable[[Scope, Operation, Sequence[Value]], list[Value]]] = {
    **dict.fromkeys(["Const", "HostConst"], _constant),
    **dict.fromkeys(["Placeholder", "PlaceholderV2"], _placeholder),
    **dict.fromkeys(["Identity", "IdentityN", "PlaceholderWithDefault", "RefIdentity"], _identity),
    **dict.fromkeys(["NoOp", "ControlTrigger", "DisableCopyOnRead"], lambda *_: []),
    "Assert": asserts.add_assert,
    **dict.fromkeys(["CheckNumerics", "CheckNumericsV2"], asserts.add_check_numerics),
    **dict.fromkeys(["PartitionedCall", "StatefulPartitionedCall"], _inline),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _branch),
    **dict.fromkeys(["While", "StatelessWhile"], _loop),
    **dict.fromkeys(variables.DECLARATIONS, variables.declare),
    **dict.fromkeys(variables.READS, variables.read),
    **dict.fromkeys(variables.ASSIGNMENTS, variables.assign),
    **dict.fromkeys(["VarIsInitializedOp", "IsVariableInitialized"], variables.is_initialised),
    **dict.fromkeys(lookup_tables.DECLARATIONS, lookup_tables.declare),
    **dict.fromkeys(lookup_tables.READS, lookup_tables.read),
    **dict.fromkeys(lookup_tables.WRITES, lookup_tables.write),
    "SymbolicGradient": partial(gradients.symbolic, call=_call),
}
"""The operators that need more than a rule, since they compute nothing or hold functions."""
