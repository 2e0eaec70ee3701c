"""What a model keeps from one call to the next: variables, and the state of recurrent layers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnx2jax.frontends.tflite import call_graph
from onnx2jax.frontends.tflite.schema import File, Operator

_MARK = "state"


class Handle(NamedTuple):
    """The identity of a variable or of a hash table."""

    container: str
    name: str


def handle_of(operator: Operator) -> Handle:
    return Handle(*(str(operator.options.get(key, "")) for key in ("container", "shared_name")))


def assigned(file: File, entry: int) -> set[Handle] | None:
    """The variables that a call may assign, or `None` if it may assign any."""
    found, seen, pending = set(), {entry}, [entry]
    while pending:
        operators = file.subgraphs[pending.pop()].operators
        handles = {o.outputs: handle_of(o) for o in operators if o.op == "VAR_HANDLE"}
        for operator in operators:
            if operator.op == "ASSIGN_VARIABLE":
                if operator.inputs[:1] not in handles:
                    return None
                found.add(handles[operator.inputs[:1]])
            called = (
                set() if operator.op == "CALL_ONCE" else set(call_graph.callees(file, operator))
            )
            pending += called - seen
            seen |= called
    return found


def key_of(name: str, start: str | int) -> str:
    """The key in `Source.tensors` of state that starts as a stored constant, or as one number."""
    return f"{_MARK}\n{start}\n{name}"


def changed(stored: Mapping[str, np.ndarray]) -> list[str]:
    """The names of the state whose values differ from the file's initial values."""
    states = {key: key.split("\n", 2)[1:] for key in stored if key.startswith(_MARK)}
    return [
        name
        for key, (start, name) in states.items()
        if not np.all(stored[key] == (stored[start] if start in stored else int(start)))
    ]
