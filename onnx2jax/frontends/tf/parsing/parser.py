"""Turns the nodes and functions of a GraphDef into `Operation` and `Function` records."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.frontends.tf import marks, tensors
from onnx2jax.frontends.tf.parsing.frames import structured
from onnx2jax.frontends.tf.parsing.operations import (
    ARGUMENT,
    Function,
    Gradient,
    Operation,
    Ref,
    ref_of,
)
from onnx2jax.frontends.tf.parsing.operator_outputs import OUTPUT_NAMES
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.graph.limits import check_nesting

_KEPT = (marks.SOURCE_NAME, marks.TRAINABLE, marks.UNSET, "_output_shapes")
_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21


class Parser:
    """Parses the graph of a MetaGraphDef, and each function when it is first called."""

    def __init__(self, meta: Message, arrays: Mapping[str, np.ndarray]) -> None:
        self.graph, self.arrays = meta.graph_def, arrays
        self.library = {f.signature.name: f for f in self.graph.library.function}
        defined = [*meta.meta_info_def.stripped_op_list.op]
        defined += [function.signature for function in self.library.values()]
        self.output_names = {d.name: [a.name for a in d.output_arg] for d in defined} | OUTPUT_NAMES
        self.functions: dict[str, Function] = {}
        self.callers: list[str] = []
        library = self.graph.library
        self.gradients = {x.function_name: x.gradient_func for x in library.gradient}
        self.overrides = {
            x.registered_op_type: x.gradient_func for x in library.registered_gradients
        }

    def whole(self) -> Function:
        return structured((), self._operations(self.graph.node, "", ref_of), ())

    def part(
        self, arguments: Sequence[Ref], results: Sequence[Ref], targets: Iterable[str] = ()
    ) -> Function:
        """What TensorFlow would run to fetch `results` and `targets`, with `arguments` fed."""
        names = needed_nodes(self.graph, [*targets, *(name for name, _ in results)], arguments)
        nodes = [node for node in self.graph.node if node.name in names]
        return structured(tuple(arguments), self._operations(nodes, "", ref_of), tuple(results))

    def function(self, name: str) -> Function:
        if name in self.callers:
            raise ModelError(f"the function '{name}' calls itself, and JAX has no recursion")
        if name not in self.library:
            raise ModelError(f"the graph calls the function '{name}', which it does not define")
        if name not in self.functions:
            self.callers.append(name)
            try:
                check_nesting(len(self.callers))
                function = self._function(self.library[name])
            finally:
                self.callers.pop()
            self.functions[name] = dataclasses.replace(function, name=name)
        return self.functions[name]

    def _function(self, proto: Message) -> Function:
        ops = {node.name: node.op for node in proto.node_def}

        def parse_ref(text: str) -> Ref:
            """Parses `argument` or `node:output:index`."""
            node, output, index = [*text.split(":"), "", ""][:3]
            if not output:
                return node, ARGUMENT
            names = self.output_names.get(ops.get(node, ""), [output])
            if output not in names or not (index or "0").isdecimal():
                raise ModelError(f"the function '{proto.signature.name}' has no tensor '{text}'")
            return node, names.index(output) + int(index or 0)

        return structured(
            tuple((argument.name, ARGUMENT) for argument in proto.signature.input_arg),
            self._operations(proto.node_def, proto.signature.name, parse_ref),
            tuple(parse_ref(proto.ret.get(a.name, a.name)) for a in proto.signature.output_arg),
        )

    def _operations(
        self, nodes: Iterable[Message], function: str, parse_ref: Callable[[str], Ref]
    ) -> list[Operation]:
        operations: dict[str, Operation] = {}
        for node in nodes:
            if node.name in operations or not node.name:
                raise ModelError(f"the node name '{node.name}' is empty or used twice")
            try:
                operations[node.name] = Operation(
                    node.name,
                    "PartitionedCall" if node.op in self.library else node.op,
                    tuple(parse_ref(text) for text in node.input if not text.startswith("^")),
                    tuple(text[1:] for text in node.input if text.startswith("^")),
                    self.attributes(node, function) | self._override(node),
                )
            except ValueError as error:
                raise ModelError(f"node '{node.name}' is malformed: {summary(error)}") from None
        return list(operations.values())

    def _override(self, node: Message) -> dict[str, Gradient | str]:
        callee = node.attr["f"].func.name if "f" in node.attr else node.op
        stated = node.attr.get(marks.OVERRIDE)
        name = node.op if stated is None else stated.s.decode(errors="replace")
        # TensorFlow names a gradient on every call, even where it is the usual one.
        if name == node.op or name.startswith("PartitionedCall"):
            if callee not in self.gradients or node.op == "SymbolicGradient":
                return {}
            name = stored = self.gradients[callee]
        else:
            stored = self.overrides.get(name, "")
        try:
            return {marks.OVERRIDE: self._gradient(stored, "inputs" if name == stored else "")}
        except (ModelError, LookupError, ValueError):
            return {marks.OVERRIDE: name}

    def _gradient(self, name: str, first: str) -> Gradient:
        function, notes = self.function(name), self.library[name].attr
        if first:
            return Gradient(function, tuple(range(len(function.results))), first)
        if marks.SLOTS not in notes:
            raise LookupError(name)
        holders, names = self._value(notes[marks.HOLDERS]), self._value(notes[marks.CAPTURES])
        places = list(zip(holders, names, strict=True))
        nodes = (node for node in self.graph.node if (marks.MAIN, node.name) in places)
        outer = {o.name: o for o in self._operations(nodes, "", ref_of)}
        captures = tuple(outer[x] if holder == marks.MAIN else (holder, x) for holder, x in places)
        return Gradient(function, self._value(notes[marks.SLOTS]), "", captures)

    def attributes(self, node: Message, function: str) -> dict[str, Any]:
        if node.op in self.library:
            return {"f": self.function(node.op)}
        if node.op in ("Const", "HostConst"):
            key = tensors.constant_key(function, node.name)
            return {"key": key, "value": self.arrays.get(key)}
        attributes = {
            name: self._value(node.attr[name])
            for name in sorted(node.attr)
            if not name.startswith("_") or name in _KEPT
        }
        if node.op == "SymbolicGradient" and node.attr["f"].func.name in self.gradients:
            attributes["gradient"] = self.function(self.gradients[node.attr["f"].func.name])
        is_old = self.graph.versions.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS
        if is_old and node.op == "Placeholder" and attributes.get("shape") == ():
            attributes["shape"] = None
        return attributes

    def _value(self, attribute: Message) -> Any:
        kind = attribute.WhichOneof("value")
        if kind == "list":
            fields = attribute.list.ListFields()
            return tuple(self._item(field.name, item) for field, items in fields for item in items)
        return self._item(kind, getattr(attribute, kind)) if kind else None

    def _item(self, kind: str, value: Any) -> Any:
        match kind:
            case "s":
                return value.decode(errors="backslashreplace")
            case "type":
                return tensors.dtype_of(value)
            case "shape":
                return tensors.shape_of(value)
            case "func":
                return self.function(value.name)
            case "tensor":
                return None  # Only Const needs a tensor, and the reader has taken those out.
        return value


def needed_nodes(graph: Message, roots: Iterable[str], fed: Collection[Ref] = ()) -> set[str]:
    """The nodes of a GraphDef that `roots` depend on, short of the `fed` tensors."""
    needs = {
        node.name: [ref[0] for text in node.input if (ref := ref_of(text.lstrip("^"))) not in fed]
        for node in graph.node
    }
    return reachable(roots, needs)
