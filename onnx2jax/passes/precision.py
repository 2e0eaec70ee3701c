"""The `dtype=` option: products compute in a narrower float, and all else keeps its type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from onnx2jax.core.dtypes import is_float
from onnx2jax.core.graph import Graph
from onnx2jax.passes.rewriting import Wrapping, map_nodes, rule_of


def narrow_products(graph: Graph, dtype: DTypeLike) -> Graph:
    narrowed = Wrapping(partial(_narrowed, jnp.dtype(dtype)))
    return map_nodes(graph, lambda node: [narrowed(node) if rule_of(node).product else node])


def _narrowed(dtype: Any, function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    def is_wider(x: Any) -> bool:
        return isinstance(x, jax.Array) and is_float(x) and x.dtype.itemsize > dtype.itemsize

    def narrowed(x: Any) -> Any:
        return x.astype(dtype) if is_wider(x) else x

    own = next((x.dtype for x in inputs if is_wider(x)), None)
    results = function(*map(narrowed, inputs), **attributes)
    if own is None:
        return results
    return jax.tree.map(lambda y: y.astype(own) if y.dtype == dtype else y, results)
