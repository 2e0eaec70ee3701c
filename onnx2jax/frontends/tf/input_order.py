"""Finds the order in which a model's author passed its inputs, which a signature loses."""

from collections.abc import Mapping

from onnx2jax.frontends.tf.operations import Function, Ref
from onnx2jax.frontends.tf.protos import Message

_WRAPPER = "__inference_signature_wrapper"


def authors_order(graph: Message, main: Function, inputs: Mapping[Ref, str]) -> tuple[str, ...]:
    """The names of `inputs` in the author's order, or nothing if that is their order already."""
    # In TensorFlow 1, it is the order in which the placeholders were made.
    positions = {node.name: index for index, node in enumerate(graph.node)}
    order = sorted(inputs, key=lambda ref: (positions.get(ref[0], 0), ref[1]))
    # TensorFlow 2 wraps the author's function in one that takes sorted keywords.
    for call in main.operations:
        wrapper = call.attributes.get("f")
        if isinstance(wrapper, Function) and wrapper.name.startswith(_WRAPPER):
            outer = dict(zip(wrapper.arguments, call.inputs, strict=False))
            passed = [outer[x] for inner in wrapper.operations for x in inner.inputs if x in outer]
            order = [ref for ref in dict.fromkeys([*passed, *order]) if ref in inputs]
    names = tuple(inputs[ref] for ref in order)
    return () if names == tuple(inputs.values()) else names
