"""Widens a model's inputs to their declared types, and narrows its results if x64 is off."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.errors import InputError, OperatorError
from onnx2jax.graph.dtypes import X64_ADVICE, is_integer
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Env, Value, is_static, is_traced, survives
from onnx2jax.jax_support.faults import require, watched
from onnx2jax.jax_support.settings import NARROWER, is_wide
from onnx2jax.transforms import provenance
from onnx2jax.transforms.jaxprs import Closure, trace


def widened(graph: Graph, values: Mapping[Any, Value]) -> Env:
    """The values, with each input and weight that JAX holds in 32 bits as the model's type."""
    declared = {name: graph.spec(name).dtype for name in (*graph.inputs, *graph.overridable)}
    declared |= {name: x.dtype for name, x in graph.narrowed.items()}
    changed: Env = {
        name: jax.tree.map(partial(_widened, dtype, graph.narrowed.get(name)), values[name])
        for name, dtype in declared.items()
        if dtype in NARROWER and name in values and not isinstance(values[name], dict)
    }
    return {name: strong(x) for name, x in {**values, **changed}.items()}


def strong(x: Value) -> Value:
    """The value without JAX's weak type, which x64 would widen to 64 bits."""
    return x.astype(x.dtype) if getattr(x, "weak_type", False) else x


def _widened(dtype: Any, stored: np.ndarray | None, x: Value) -> Value:
    if getattr(x, "dtype", None) != NARROWER[dtype]:
        return x
    wide = x.astype(dtype)
    if stored is None or is_integer(x) or x.shape != stored.shape:
        return wide
    # An entry that was not tuned has all the digits of the file, as it does when it is saved.
    rounded = stored.astype(x.dtype)
    rest = np.subtract(stored, rounded, np.zeros_like(stored), where=np.isfinite(stored))
    return wide + jnp.where(lax.stop_gradient(x) == rounded, rest, 0) if rest.any() else wide


def narrowed(graph: Graph, results: Sequence[Value], fitting: Sequence[bool] = ()) -> list[Value]:
    """The results in 32 bits. `fitting` marks the first leaves that are known to fit."""
    known = iter(fitting)

    def narrow(name: Hashable, x: Value) -> Value:
        fits = next(known, False)
        if not is_wide(x):
            return x
        with np.errstate(all="ignore"):
            y = x.astype(NARROWER[x.dtype])
        if not fits:
            require(
                survives(x, y),
                f"a value of its type {x.dtype} does not fit in 32 bits; {X64_ADVICE}",
                place=f"the result '{name}'",
                tensors=(("result", name),),
                error=OperatorError,
            )
        return jnp.asarray(y) if is_static(y) else y

    def of_result(name: Hashable, x: Value) -> Value:
        return jax.tree.map(partial(narrow, name), x, is_leaf=lambda x: isinstance(x, dict))

    return list(map(of_result, graph.results, results))


def for_32_bits(
    graph: Graph, keys: Sequence[Hashable], is_main: bool, stage: Closure, args: Any
) -> tuple[Closure, frozenset[Hashable]]:
    """The stage with `narrowed` results, if they leave the model.

    The second result names the inputs that came in 32 bits, and that meet larger constants.
    """
    progress, results = stage.result_types[0]
    wide = {name for name in graph.inputs if is_wide(graph.spec(name))}
    labels = [
        key if key in wide and not is_wide(x) else None
        for key, value in zip(keys, args[0], strict=True)
        for x in jax.tree.leaves(value)
    ]
    narrows = is_main and progress is None and any(map(is_wide, jax.tree.leaves(results)))
    if not (narrows or any(labels)):
        return stage, frozenset()
    fitting, compared = provenance.follow(stage.code, labels)

    def with_narrow_results(*args: Any) -> Any:
        (_, results), found, *extents = stage(*args)
        results, more = watched(narrowed)(graph, results, fitting)
        return (None, results), found + more, *extents

    return trace(with_narrow_results, *args) if narrows else stage, frozenset(compared)


def check_wide_enough(graph: Graph, compared: Env) -> None:
    """Refuses the inputs named by `for_32_bits`, if the caller's trace may have cut their bits."""
    for name, x in compared.items():
        if is_traced(x):
            raise InputError(
                f"the model compares the input {graph.spec(str(name))} with constants beyond 32 "
                f"bits, but jax.jit or jax.vmap has narrowed it. Call the model outside them with "
                f"a NumPy array, or {X64_ADVICE}"
            )
