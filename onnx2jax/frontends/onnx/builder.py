"""Builds a `Graph` from an ONNX source: names made unique, functions inlined, weights hoisted."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.onnx import attributes, functions, tensors
from onnx2jax.frontends.onnx import facts as _  # noqa: F401  Importing it registers the rules.
from onnx2jax.frontends.onnx.domains import REVIEWED, find_rule, schema_at
from onnx2jax.frontends.onnx.functions import Replaced, domain_of, opsets_of
from onnx2jax.frontends.onnx.host_steps import separate_host_steps
from onnx2jax.frontends.onnx.merged_params import originals
from onnx2jax.frontends.onnx.quantized import with_scales_as_buffers
from onnx2jax.frontends.onnx.scopes import scopes_of
from onnx2jax.frontends.onnx.specs import inferred_types, spec_of
from onnx2jax.frontends.source import Source, refuse_signature
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.graph.layer_paths import Path
from onnx2jax.graph.limits import check_nesting, check_node_count
from onnx2jax.graph.registry import alias

Attributes = Mapping[str, tuple[AttributeProto, "Scope"]]
"""Attributes by name, each with the scope in which it was written."""


@dataclass(frozen=True)
class Scope:
    """The names, opsets and function attributes that one graph or function body can see."""

    names: ChainMap[str, str]  # From the file's tensor names to unique ones.
    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Attributes = field(default_factory=dict)  # Those of the enclosing function.
    depth: int = 0
    in_function: bool = False
    path: Path = ()  # The layer of the node that holds the graph, or calls the function.


def build(source: Source, signature: str | None, replaced: Replaced, infer_types: bool) -> Graph:
    refuse_signature(signature)
    try:
        model = ModelProto.FromString(source.data)
        graph = _Builder(model, source, replaced).main_graph(infer_types)
        return separate_host_steps(with_scales_as_buffers(graph), model.graph)
    except (ValueError, TypeError, DecodeError) as error:  # A bad type code, name or nesting.
        raise ModelError(f"the model is malformed: {summary(error)}") from None


def located(
    model: ModelProto, source: Source, replaced: Replaced
) -> tuple[Graph, Mapping[str, tuple[GraphProto, str]]]:
    """The graph, and for each tensor outside functions, its GraphProto and its name there."""
    builder = _Builder(model, source, replaced)
    return builder.main_graph(False), builder.defined_in


class _Builder:
    def __init__(self, model: ModelProto, source: Source, replaced: Replaced) -> None:
        self.model, self.replaced = model, replaced
        self.places = tensors.stored_tensors(model)  # Kept alive, so that no id is reused.
        self.keys = {id(place): str(index) for index, place in enumerate(self.places)}
        arrays = tensors.arrays_of(self.places, source.tensors)
        self.arrays = dict(zip(self.keys.values(), arrays, strict=True))
        self.coefficients: dict[str, bool] = {}
        self.functions = functions.local_functions(model, replaced)
        self.definitions = Counter(_defined_names(model.graph, everywhere=True))
        self.taken: set[str] = set()
        self.weights: dict[str, np.ndarray] = {}
        self.stored_as: dict[str, str] = {}  # From a key of the source to the weight's name.
        self.defined_in: dict[str, tuple[GraphProto, str]] = {}
        self.node_count = 0

    def main_graph(self, infer_types: bool) -> Graph:
        proto = self.model.graph
        graph = self.graph(proto, Scope(ChainMap(), opsets_of(self.model.opset_import)))
        declared = {value.name: value.type for value in proto.value_info}
        declared |= self.inferred_types if infer_types else {}
        declared |= {v.name: v.type for v in (*proto.output, *proto.input) if v.type.ByteSize()}
        needed = declared if infer_types else {*graph.inputs, *graph.outputs} & declared.keys()
        specs = {name: TensorSpec(name, x.dtype, x.shape) for name, x in self.weights.items()}
        copies = originals(proto)
        return graph.replace(
            inputs=tuple(name for name in graph.inputs if name not in self.weights),
            weights=self.weights,
            specs=specs | {name: spec_of(name, declared[name]) for name in needed},
            overridable=frozenset(graph.inputs).intersection(self.weights),
            trainable=self.coefficients,
            merged=copies | {name: name for name in copies.values()},
            origins={name: key for key, name in self.stored_as.items()},
        )

    @cached_property
    def inferred_types(self) -> dict[str, TypeProto]:
        return inferred_types(self.model, list(self.arrays.values()))

    def graph(self, proto: GraphProto, outer: Scope, prefix: str = "") -> Graph:
        scope = replace(outer, names=outer.names.new_child(), prefix=prefix, depth=outer.depth + 1)
        self.define(scope, _defined_names(proto))
        if not scope.in_function:
            self.defined_in |= {unique: (proto, n) for n, unique in scope.names.maps[0].items()}
        nodes = []
        for dense in proto.initializer:
            nodes += self.weight(scope.names[dense.name], dense)
        for sparse in proto.sparse_initializer:
            nodes += self.weight(scope.names[sparse.values.name], sparse)
        nodes += self.nodes(proto.node, scope)
        inputs = [scope.names[value.name] for value in proto.input if value.name]
        if prefix:
            inputs = [name for name in inputs if name not in self.weights]
        outputs = [self.lookup(scope, value.name) for value in proto.output]
        declared = {scope.names[value.name]: value.type for value in proto.input if value.name}
        typed = zip(outputs, proto.output, strict=True)
        specs = {n: spec_of(n, v.type) for n, v in typed if v.type.HasField("tensor_type")}
        specs |= {name: spec_of(name, declared[name]) for name in inputs}
        return Graph(tuple(nodes), tuple(dict.fromkeys(inputs)), tuple(outputs), specs=specs)

    def define(self, scope: Scope, names: Iterable[str], always_prefix: bool = False) -> None:
        """Gives each tensor of a scope a unique name. The main graph's names do not change."""
        check_nesting(scope.depth)
        for name in names:
            if not isinstance(name, str):
                raise ModelError(f"the tensor name {name!r} is not UTF-8 text")
            if name in scope.names.maps[0]:
                raise ModelError(f"the tensor '{name}' is defined twice in one graph")
            clashes = always_prefix or self.definitions[name] != 1 or name in self.taken
            unique = scope.prefix + name if clashes else name
            if unique in self.taken or (unique != name and unique in self.definitions):
                unique = f"{unique}#{len(self.taken)}"
            self.taken.add(unique)
            scope.names[name] = unique

    def lookup(self, scope: Scope, name: str) -> str:
        """The unique name of a tensor. A name that is out of scope gets one that nothing has."""
        if name in scope.names or not name:
            return scope.names.get(name, "")
        return f"{name} (out of scope)" if name in self.definitions else str(name)

    def weight(self, name: str, place: tensors.Stored) -> list[Node]:
        """Makes a stored tensor a weight, or an alias of the weight that an earlier call made."""
        key = self.keys.get(id(place))
        if key in self.stored_as:
            return [alias(name, self.stored_as[key])]
        self.weights[name] = self.array(place)
        if key is not None:
            self.stored_as[key] = name
        return []

    def array(self, place: tensors.Stored) -> np.ndarray:
        key = self.keys.get(id(place))
        return tensors.decode(place) if key is None else self.arrays[key]

    def nodes(self, protos: Sequence[NodeProto], scope: Scope) -> list[Node]:
        self.node_count += len(protos)
        check_node_count(self.node_count)
        nodes = []
        paths = scopes_of(protos, scope.path, scope.in_function)
        for proto, path in zip(protos, paths, strict=True):
            domain = domain_of(proto)
            header = Node(
                str(proto.name),
                str(proto.op_type),
                tuple(self.lookup(scope, name) for name in proto.input),
                tuple(self.lookup(scope, name) for name in proto.output),
                domain=domain,
                version=scope.opsets.get(domain, REVIEWED.get(domain, 1)),
                scopes=path,
            )
            try:
                nodes += self.node(proto, header, scope) if any(header.outputs) else []
            except (ValueError, TypeError, KeyError) as error:
                raise ModelError(f"{header} is malformed: {summary(error)}") from None
        return nodes

    def node(self, proto: NodeProto, node: Node, scope: Scope) -> list[Node]:
        """What one node of the file becomes: itself, a weight, or a function's body."""
        given = {
            a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else (a, scope)
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.arguments
        }
        given.pop("consumed_inputs", None)  # A hint about memory, from before opset 6.
        domain, op, version = node.domain, node.op, node.version or 1
        rule, schema = None, None
        if (domain, op) not in self.replaced:
            if (domain, op) == ("", "Constant"):
                return self.constant(node.outputs[0], {name: a for name, (a, _) in given.items()})
            if function := self.functions.get((domain, op, proto.overload)):
                return self.inline(function, node, given, scope)
            rule, schema = find_rule(domain, op, version), schema_at(domain, op, version)
        if schema and rule:
            attributes.check({name: a for name, (a, _) in given.items()}, schema, rule)
            node = _fitted(node, schema)
        elif schema and (body := functions.schema_body(schema, proto, version, self.type_of)):
            values = {name: a.default_value for name, a in schema.attributes.items()}
            defaults = {name: (value, scope) for name, value in values.items() if value.type}
            return self.inline(body, node, defaults | given, scope)

        owner = node.name or node.writes[0]
        inputs = list(node.inputs)
        for place in tensors.coefficients_of(proto) if rule else ():
            inputs.append(self.coefficient(f"{owner}.{place.name}", place) if place else "")
            given.pop(place.name if place else "", None)
        decoded = {
            name: self.attribute(a, at, f"{owner}/{name}/", node) for name, (a, at) in given.items()
        }
        while inputs and not inputs[-1]:
            inputs.pop()
        return [replace(node, inputs=tuple(inputs), attributes=decoded, rule=rule)]

    def coefficient(self, name: str, place: AttributeProto) -> str:
        """Makes an attribute a param, once for all calls of its function, and gives its name."""
        if (key := self.keys[id(place)]) not in self.stored_as:
            while name in self.taken or name in self.definitions:
                name += "#"
            self.taken.add(name)
            self.coefficients[name] = True
            self.weight(name, place)
        return self.stored_as[key]

    def type_of(self, name: str) -> TypeProto:
        declared = (value.type for value in self.model.graph.input if value.name == name)
        return next(declared, None) or self.inferred_types.get(name) or TypeProto()

    def constant(self, name: str, given: Mapping[str, AttributeProto]) -> list[Node]:
        if len(given) != 1:
            raise ValueError(f"it must have one attribute with its value, but has {list(given)}")
        ((key, attribute),) = given.items()
        if attribute.HasField("t"):
            return self.weight(name, attribute.t)
        if attribute.HasField("sparse_tensor"):
            return self.weight(name, attribute.sparse_tensor)
        if id(attribute) in self.keys:
            return self.weight(name, attribute)
        self.weights[name] = tensors.listed_value(key, attributes.plain_value(attribute))
        return []

    def attribute(self, attribute: AttributeProto, scope: Scope, prefix: str, node: Node) -> Any:
        match attributes.kind_of(attribute):
            case "GRAPH":
                return self.graph(attribute.g, replace(scope, path=node.path), prefix)
            case "TENSOR":
                return self.array(attribute.t)
            case "SPARSE_TENSOR":
                return self.array(attribute.sparse_tensor)
            case "TYPE_PROTO":
                return spec_of(attribute.name, attribute.tp)
        return attributes.plain_value(attribute)

    def inline(
        self, function: FunctionProto, call: Node, given: Attributes, outer: Scope
    ) -> list[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ValueError("it has more inputs or outputs than the function that it calls")
        inputs = dict(zip_longest(function.input, call.inputs, fillvalue=""))
        arguments = {a.name: (a, outer) for a in function.attribute_proto} | dict(given)
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        prefix = f"{call.name or call.writes[0]}/"
        # A call of the model's own function is a layer, unless the exporter has told its layer.
        is_layer = call.domain and call.name and call.path == outer.path
        path = (*call.path, call.name) if is_layer else call.path
        scope = Scope(ChainMap(inputs), opsets, prefix, arguments, outer.depth + 1, True, path)
        defined = (name for node in function.node for name in node.output if name)
        self.define(scope, defined, always_prefix=True)
        results = zip(call.outputs, function.output, strict=False)
        return [
            *self.nodes(function.node, scope),
            *(alias(name, self.lookup(scope, result)) for name, result in results if name),
        ]


def _fitted(node: Node, schema: OpSchema) -> Node:
    """The node without surplus empty outputs. Raises for a missing input or a surplus output."""
    for name, formal in zip(node.inputs, schema.inputs, strict=False):
        if not name and formal.option == OpSchema.FormalParameterOption.Single:
            raise ValueError(f"it lacks the input '{formal.name}'")
    if any(node.outputs[schema.max_output :]):
        raise ValueError(f"it names {len(node.outputs)} outputs but has {schema.max_output}")
    return replace(node, outputs=node.outputs[: schema.max_output])


def _defined_names(graph: GraphProto, everywhere: bool = False) -> Iterable[str]:
    """The names of the tensors that a graph defines. `everywhere` includes its subgraphs."""
    given = [value.name for value in (*graph.input, *graph.initializer)]
    given += [sparse.values.name for sparse in graph.sparse_initializer]
    yield from dict.fromkeys(given)
    for node in graph.node:
        yield from filter(None, node.output)
        for subgraph in functions.subgraphs_of(node) if everywhere else ():
            yield from _defined_names(subgraph, everywhere)
