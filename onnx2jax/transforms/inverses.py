"""Finds how to get a function's inputs back from results that only hold them in another layout."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from onnx2jax.jax_support.equations import CALLS, variables
from onnx2jax.transforms.jaxprs import Closure, bind_through, trace

Inverse = Callable[[Sequence[Any]], np.ndarray]
"""Computes one input with NumPy, from all the results."""

_BITS = {np.dtype(x): jnp.iinfo(x).bits for x in (jnp.int2, jnp.int4, jnp.uint2, jnp.uint4)}


def inverses(function: Closure, types: Sequence[np.dtype]) -> list[Inverse | None]:
    """For each input of a function, its inverse if one is known.

    `types` hold all the entries of the inputs, and may be narrower than theirs.
    """

    def inlined(function: Closure, *args: Any) -> Any:
        return function(*args, rules=dict.fromkeys(CALLS, partial(bind_through, inlined)))

    code = trace(partial(inlined, function), *(var.aval for var in function.code.inputs)).code
    places = {var: i for i, var in enumerate(code.outputs) if isinstance(var, Var)}
    readers = defaultdict(list)
    for eqn in code.eqns:
        for var in variables(eqn.invars):
            readers[var].append(eqn)

    def inverse(var: Any, dtype: np.dtype) -> Inverse | None:
        """`dtype` is a type that holds all the entries of `var`."""
        if var in places:
            return partial(_result, places[var])
        rows = {}
        for eqn in readers[var]:
            result, params = eqn.outvars[0], eqn.params
            is_bits = eqn.primitive.name == "bitcast_convert_type"
            undo, span = _undoing(eqn, var, dtype), _rows_of(eqn)
            if (undo or span) and (
                later := inverse(result, params["new_dtype"] if is_bits else dtype)
            ):
                if undo:
                    return partial(_then, later, undo)
                rows[span] = later
        ends = [0, *(stop for _, stop in sorted(rows))]
        if rows and ends == [*(start for start, _ in sorted(rows)), var.aval.shape[0]]:
            return partial(_joined, [rows[span] for span in sorted(rows)])
        return None

    return list(map(inverse, code.inputs, types))


def _undoing(eqn: JaxprEqn, var: Any, dtype: np.dtype) -> Callable[[Any], np.ndarray] | None:
    """The function from an equation's result to its operand `var`, if nothing of it is lost."""
    params, like, other = eqn.params, var.aval, eqn.invars[-1]
    match eqn.primitive.name:
        case "reshape" | "squeeze" | "broadcast_in_dim" | "pad" if _keeps_order(eqn, var):
            return lambda y: y.reshape(like.shape)
        case "transpose":
            return lambda y: y.transpose(np.argsort(params["permutation"]))
        case "xor" if (
            isinstance(other, Literal) and like.dtype == dtype and np.ndim(other.val) == 0
        ):
            return lambda y: y ^ np.asarray(other.val, like.dtype)
        case "bitcast_convert_type" if like.dtype.kind in "iu" and params["new_dtype"].kind in "iu":
            return lambda y: np.ascontiguousarray(y).view(like.dtype).reshape(like.shape)
        case "bitcast_convert_type" if like.dtype in _BITS and params["new_dtype"] == np.uint8:
            shifts = np.arange(0, 8, _BITS[like.dtype], dtype=np.uint8)
            return lambda y: (y[..., None] >> shifts & 2 ** _BITS[like.dtype] - 1).view(like.dtype)
        case "convert_element_type" if jnp.issubdtype(dtype, jnp.floating):
            is_exact = params["new_dtype"] in (dtype, np.promote_types(dtype, np.float32))
            return (lambda y: y.astype(like.dtype)) if is_exact else None
    return None


def _keeps_order(eqn: Any, var: Any) -> bool:
    """Whether an equation that may add or move entries only gives `var` another shape."""
    is_padded = np.any(eqn.params.get("padding_config", ()))
    is_moved = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    is_as_large = eqn.invars[0] is var and eqn.outvars[0].aval.size == var.aval.size
    return is_as_large and axes == sorted(axes) and not (is_padded or is_moved)


def _rows_of(eqn: Any) -> Any:
    """The start and the stop of a slice that takes whole rows, and else `None`."""
    if eqn.primitive.name != "slice" or not (shape := eqn.invars[0].aval.shape):
        return None
    start, stop = eqn.params["start_indices"][0], eqn.params["limit_indices"][0]
    return (start, stop) if eqn.outvars[0].aval.shape == (stop - start, *shape[1:]) else None


def _result(place: int, results: Sequence[Any]) -> np.ndarray:
    return np.asarray(results[place])


def _then(first: Inverse, second: Callable[..., np.ndarray], results: Sequence[Any]) -> np.ndarray:
    return second(first(results))


def _joined(pieces: Sequence[Inverse], results: Sequence[Any]) -> np.ndarray:
    return np.concatenate([piece(results) for piece in pieces])
