"""Lookups in tables. Tables of numbers compile, and tables of text stay on the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnx2jax.frontends.shared.registry import TENSORFLOW, both
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Node
from onnx2jax.graph.static import Tensor, is_static, namespace, to_device
from onnx2jax.numerics.indices.lookup import positions


@dataclass(frozen=True, eq=False)
class Table:
    """A lookup table's contents. Of equal keys, the last counts."""

    keys: np.ndarray
    values: np.ndarray
    is_mutable: bool

    @cached_property
    def rows(self) -> dict[Any, int]:
        return {key: row for row, key in enumerate(self.keys.tolist())}


def _holds_text(node: Node) -> bool:
    return STRING in (node.attributes["table"].keys.dtype, node.attributes["table"].values.dtype)


@both("LookupTableFindV2", "HASHTABLE_FIND", host=_holds_text, folds=True, maybe_static=["default"])
def find(keys: Tensor, default: Tensor, *, table: Table) -> Tensor:
    # One more row stands for the keys that are not there, which gives an empty table a row too.
    blank = np.zeros_like(table.values, shape=(1, *table.values.shape[1:]))
    values = np.concatenate([table.values, blank])
    if is_static(keys):
        found = [table.rows.get(key, -1) for key in keys.ravel().tolist()]
        rows: Tensor = np.array(found, np.int64).reshape(keys.shape)
    else:
        rows, values = positions(table.keys, keys), to_device(values)
    default = default if is_static(keys) else to_device(default)
    is_known = (rows >= 0).reshape(rows.shape + (1,) * (values.ndim - 1))
    return namespace(keys).where(is_known, values[rows, ...], default)


@TENSORFLOW("LookupTableSizeV2", folds=True)
def size(*, table: Table) -> Tensor:
    return np.int64(len(table.rows))
