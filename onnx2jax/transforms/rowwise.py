"""Equations that treat each position along an axis, or row, alone, and so can take fewer rows."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import ELEMENTWISE, bind, result_type, shapes_of
from onnx2jax.jax_support.kernel import dimension_numbers

_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


def operand_axes(eqn: JaxprEqn, axis: int) -> Sequence[int | None] | None:
    """For each operand, its axis for the rows of the result's `axis`, or `None` if it has none.

    The whole answer is `None` if the equation mixes the rows, or its primitive is not known.
    """
    if len(eqn.outvars) != 1:
        return None
    params, result, shapes = eqn.params, result_type(eqn).shape, shapes_of(eqn.invars)
    if numbers := dimension_numbers(eqn):
        return _factor_axes(numbers, shapes, axis)
    in_place = [axis if shape and shape[axis:][:1] == (result[axis],) else None for shape in shapes]
    match eqn.primitive.name:
        case name if name in ELEMENTWISE:
            return in_place
        case "concatenate" | "slice" if in_place[0] is not None:
            return in_place
        case "pad" if not any(params["padding_config"][axis]):
            return in_place
        case "transpose":
            return [params["permutation"][axis]]
        case "reduce_max" | "reduce_sum" | "squeeze":
            return [_others(shapes[0], params.get("axes", params.get("dimensions", ())))[axis]]
        case "broadcast_in_dim":
            places = zip(params["broadcast_dimensions"], shapes[0], strict=True)
            return [next((a for a, to in enumerate(places) if to == (axis, result[axis])), None)]
        case "reshape" if params["dimensions"] is None:
            wanted, old = (math.prod(result[:axis]), result[axis]), shapes[0]
            return [a for a, n in enumerate(old) if (math.prod(old[:a]), n) == wanted] or None
    return None


def bind_rows(eqn: JaxprEqn, axis: int, count: int, *args: Array) -> Array:
    """The equation's result for operands that have only `count` of the rows."""
    changes = {}
    if name := _SHAPES.get(eqn.primitive.name):
        changes[name] = tuple(count if a == axis else n for a, n in enumerate(eqn.params[name]))
    y = bind(eqn, *args, **changes)
    return y[0] if eqn.primitive.multiple_results else y


def _others(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def _factor_axes(numbers: Any, shapes: Sequence[Any], axis: int) -> Sequence[int | None]:
    summed, batch = numbers
    left, right = (_others(shapes[side], (*summed[side], *batch[side])) for side in (0, 1))
    shared = zip(*batch, strict=True)
    return [*shared, *((a, None) for a in left), *((None, a) for a in right)][axis]
