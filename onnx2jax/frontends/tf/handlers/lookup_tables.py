"""Handles the operations on lookup tables, which are filled as a model is read, and then fixed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import UnsupportedError
from onnx2jax.frontends.shared.lookups import Table
from onnx2jax.frontends.tf import tensors
from onnx2jax.frontends.tf.loading import assets
from onnx2jax.frontends.tf.marks import UNSET
from onnx2jax.frontends.tf.parsing.operations import Operation
from onnx2jax.frontends.tf.scope import Scope, Value, Variable
from onnx2jax.graph.dtypes import STRING


def _versions(names: str) -> tuple[str, ...]:
    return tuple(name + version for name in names.split() for version in ("", "V2"))


DECLARATIONS = _versions("HashTable MutableHashTable MutableHashTableOfTensors")
READS = _versions("LookupTableFind LookupTableSize")
WRITES = _versions(
    "InitializeTable InitializeTableFromTextFile LookupTableImport LookupTableInsert"
)

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def declare(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    store, node = scope.store, scope.prefix + operation.name
    reason = operation.attributes.get(UNSET, "a table whose entries are not stored")
    handle = Variable(scope.missing(store.claim(f"{node} (table)"), reason), node, False)
    keys, values = map(store.arrays.get, tensors.table_keys(node))
    if keys is not None and values is not None:
        store.tables[handle] = Table(keys, values, operation.op.startswith("Mutable"))
    return [handle]


def read(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    handle, *others = args
    if handle not in scope.store.tables or handle in scope.assigned:
        return [scope.read(handle)]  # A missing tensor, whose name gives the reason.
    op = operation.op.removesuffix("V2") + "V2"
    return scope.add(operation.name, op, others, 1, table=scope.store.tables[handle])


def write(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    """Records a write during loading. A later one is refused, or ignored by an immutable table."""
    store, (handle, *others) = scope.store, args
    if not isinstance(handle, Variable):
        raise ValueError("its first input is no table")
    if store.is_loading:
        store.table_writes.append((handle, operation, list(map(scope.read, others))))
    elif handle not in store.tables or store.tables[handle].is_mutable:
        raise UnsupportedError(f"{operation} changes a table, which only loading a model may do")
    return []


def written(
    declaration: Mapping[str, Any],
    before: Sequence[np.ndarray] | None,
    operation: Operation,
    args: Sequence[np.ndarray],
    files: Mapping[str, np.ndarray],
) -> list[np.ndarray]:
    """A table's keys and values after one of the `WRITES`."""
    if "TextFile" in operation.op:
        args = _columns(assets.text_of(str(args[0].item()), files), operation.attributes.get)
    keys, values = typed(declaration, *args)
    if "Insert" in operation.op and before:
        return [np.concatenate([before[0], keys]), np.concatenate([before[1], values])]
    return [keys, values]


def typed(declaration: Mapping[str, Any], keys: Any, values: Any) -> list[np.ndarray]:
    """Keys and values in the types and shapes that a table's attributes declare."""
    keys = np.asarray(keys).astype(declaration["key_dtype"]).ravel()
    values = np.asarray(values).astype(declaration["value_dtype"])
    return [keys, values.reshape(len(keys), *declaration.get("value_shape") or ())]


def _columns(text: str, attribute: Callable[..., Any]) -> list[np.ndarray]:
    lines = text.replace("\r", "").removesuffix("\n").split("\n")
    count = attribute("vocab_size", -1)
    lines = lines if count == -1 else lines[:count]
    if len(lines) < count or "" in lines:
        raise ValueError("its file has an empty line, or fewer lines than it should")

    def column(index: int) -> np.ndarray:
        if index == _LINE_NUMBER:
            return np.arange(len(lines)) + attribute("offset", 0)
        delimiter = attribute("delimiter", "\t")
        fields = lines if index == _WHOLE_LINE else [x.split(delimiter)[index] for x in lines]
        return np.array(fields, STRING)

    return [column(attribute("key_index")), column(attribute("value_index"))]
