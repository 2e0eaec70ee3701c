"""Replaces the operators with which a loop writes one row of its results by a SET_ROW.

The converter writes `concatenate([x[:i], row, x[i + 1:]])`. The sizes of those slices change
on every trip, so the loop would have to be unrolled.
"""

from collections.abc import Mapping

import numpy as np

from onnx2jax.frontends.tflite import tensors
from onnx2jax.frontends.tflite.schema import Operator, Subgraph


def with_row_updates(subgraph: Subgraph, stored: Mapping[str, np.ndarray]) -> list[Operator]:
    producers = {i: o for o in subgraph.operators if not o.is_custom for i in o.outputs}

    def operands(index: int, count: int, *ops: str) -> tuple[int, ...] | None:
        """The inputs of the tensor's producer, if that is one of `ops` and has `count` inputs."""
        found = producers.get(index)
        if not found or found.options.get("fused_activation_function", "NONE") != "NONE":
            return None
        return found.inputs if found.op in ops and len(found.inputs) == count else None

    def is_all(index: int, number: int) -> bool:
        x = None if index in producers else stored.get(tensors.key_of(subgraph.tensors[index]))
        return x is not None and x.dtype.kind == "i" and bool((x == number).all())

    def first_entry(vector: int, rest: int) -> int | None:
        """The scalar `i`, if the vector is `[i, rest, rest, ...]`."""
        parts = operands(vector, 2, "CONCATENATION")
        head = parts and is_all(parts[1], rest) and operands(parts[0], 2, "RESHAPE", "EXPAND_DIMS")
        return head[0] if head and not subgraph.tensors[head[0]].shape else None

    def changed(operator: Operator) -> Operator:
        parts = operator.outputs and operands(operator.outputs[0], 3, "CONCATENATION")
        if not parts or operator.options.get("axis", 0):
            return operator
        before, after = operands(parts[0], 3, "SLICE"), operands(parts[2], 3, "SLICE")
        if not (before and after and before[0] == after[0]):
            return operator
        row, following = first_entry(before[2], -1), first_entry(after[1], 0)
        terms = None if following is None else operands(following, 2, "ADD")
        is_next = terms and terms[0] == row and is_all(terms[1], 1)
        is_one_row = (subgraph.tensors[parts[1]].signature or ())[:1] == (1,)
        spans_all = is_all(before[1], 0) and is_all(after[2], -1)
        if row is None or not (is_next and is_one_row and spans_all):
            return operator
        return Operator("SET_ROW", (before[0], parts[1], row), operator.outputs, {})

    return list(map(changed, subgraph.operators))
