"""Handles the operators on hash tables, which are filled once from constants."""

from collections.abc import Callable

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.shared.lookups import Table
from onnx2jax.frontends.tflite import flex, tensors
from onnx2jax.frontends.tflite.schema import Operator
from onnx2jax.frontends.tflite.scope import Scope
from onnx2jax.frontends.tflite.state import Handle


def _declare(scope: Scope, operator: Operator) -> None:
    (index,) = operator.outputs
    how = flex.attributes(operator) if operator.is_custom else operator.options
    name = how.get("table_id", how.get("shared_name") or scope.tensors[index].name)
    scope.values[index] = Handle("table", str(name))


def _fill(scope: Scope, operator: Operator) -> None:
    """Sets a table's entries, unless it has some. Of equal keys, the first counts."""
    table, *columns = operator.inputs
    keys, values = (scope.store.stored.get(tensors.key_of(scope.tensors[i])) for i in columns)
    if keys is None or values is None:
        raise ModelError("a hash table is filled with computed entries, which is not supported")
    entries = keys.ravel()[::-1], values.reshape(keys.size)[::-1]
    scope.store.tables.setdefault(scope.handle(table), Table(*entries, is_mutable=False))


def _table(scope: Scope, index: int) -> Table:
    if (handle := scope.handle(index)) not in scope.store.tables:
        raise ModelError(f"the hash table '{handle.name}' is read, but the file does not fill it")
    return scope.store.tables[handle]


def _find(scope: Scope, operator: Operator) -> None:
    (table, keys, default), (index,) = operator.inputs, operator.outputs
    inputs, name = [scope.read(keys), scope.read(default)], scope.define(index)
    scope.add(name, "HASHTABLE_FIND", inputs, [name], table=_table(scope, table))


def _size(scope: Scope, operator: Operator) -> None:
    (table,), (index,) = operator.inputs, operator.outputs
    shape = () if operator.is_custom else (1,)
    scope.store.weights[scope.define(index)] = np.full(shape, len(_table(scope, table).rows), "i8")


HANDLERS: dict[str, Callable[[Scope, Operator], None]] = {
    **dict.fromkeys(["HASHTABLE", "FlexHashTableV2"], _declare),
    **dict.fromkeys(["HASHTABLE_IMPORT", "FlexLookupTableImportV2"], _fill),
    **dict.fromkeys(["HASHTABLE_FIND", "FlexLookupTableFindV2"], _find),
    **dict.fromkeys(["HASHTABLE_SIZE", "FlexLookupTableSizeV2"], _size),
}
