"""Marks each gradient function with its slots and captures, from a SavedModel's object graph."""

from collections.abc import Iterator, Mapping

from onnx2jax.frontends.tf.marks import CAPTURES, HOLDERS, MAIN, OVERRIDE, SLOTS
from onnx2jax.frontends.tf.protos import Message


def captures_variables(meta: Message) -> bool:
    """Whether any stored gradient function captures a variable."""
    objects = meta.object_graph_def.nodes
    bound = (index for _, _, saved in _described(meta) for index in saved.bound_inputs)
    return any(objects[index].HasField("variable") for index in bound)


def annotate(meta: Message, variables: Mapping[int, str]) -> set[str]:
    """Marks the gradient functions, and returns the main graph's nodes that they capture.

    `variables` maps the index of a saved object to the node of its variable.
    """
    users = {
        (function.signature.name, node.attr[OVERRIDE].s.decode(errors="replace"))
        for function in meta.graph_def.library.function
        for node in function.node_def
        if OVERRIDE in node.attr
    }

    def place(op_type: str, index: int) -> tuple[str, str]:
        saved = meta.object_graph_def.nodes[index]
        if not saved.HasField("captured_tensor"):
            return MAIN, variables.get(index, saved.constant.operation)
        # TensorFlow copies a function that it differentiates, and names only one of the copies.
        holder = saved.captured_tensor.concrete_function
        return "" if (holder, op_type) in users else holder, saved.captured_tensor.name

    needed = set()
    for op_type, function, saved in _described(meta):
        results = saved.output_signature
        items = results.list_value.values or results.tuple_value.values or [results]
        kinds = [item.WhichOneof("value") for item in items]
        if set(kinds) <= {"none_value", "tensor_spec_value"}:
            places = [place(op_type, index) for index in saved.bound_inputs]
            notes = function.attr
            notes[SLOTS].list.i[:] = [i for i, kind in enumerate(kinds) if kind != "none_value"]
            notes[HOLDERS].list.s[:] = [holder.encode() for holder, _ in places]
            notes[CAPTURES].list.s[:] = [name.encode() for _, name in places]
            needed |= {name for holder, name in places if holder == MAIN}
    return needed


def _described(meta: Message) -> Iterator[tuple[str, Message, Message]]:
    """For each gradient, its registered name, its FunctionDef and its SavedConcreteFunction."""
    library, described = meta.graph_def.library, meta.object_graph_def.concrete_functions
    functions = {function.signature.name: function for function in library.function}
    for entry in library.registered_gradients:
        if (name := entry.gradient_func) in functions and name in described:
            yield entry.registered_op_type, functions[name], described[name]
