"""ATen, which wraps the PyTorch operators that an exporter could not express in ONNX.

The functions here have PyTorch's parameters. Old exporters give settings as attributes, and newer
ones as inputs, so the inputs fill in order the parameters that no attribute names.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import aten, op
from onnx2jax.graph.static import ints, is_static, is_symbolic, scalar, to_device
from onnx2jax.numerics import normalization
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.ranges import require_between
from onnx2jax.numerics.quantized.linear import with_slope_of

Setting = Any
"""A number or a list that must be known while tracing."""


def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: Setting = 0,
    mode: Setting = 0,
    sparse: Setting = 0,
    per_sample_weights: Array | None = None,
    include_last_offset: Setting = 0,
    padding_idx: Setting = -1,
) -> Array:
    check_choice("mode", mode := scalar(mode), (0, 1, 2))
    indices, offsets = indices.ravel(), offsets.ravel()
    require_between(offsets, 0, indices.size, "the offset {} is not between 0 and {}", indices.size)
    count = offsets.size - scalar(include_last_offset)
    bags = jnp.searchsorted(offsets, jnp.arange(indices.size), side="right") - 1
    if scalar(padding_idx) >= 0:
        bags = jnp.where(indices == scalar(padding_idx), count, bags)
    rows = _embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    sizes = jax.ops.segment_sum(jnp.ones_like(indices), bags, count)[:, None]
    if mode == 2:
        return jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0)
    sums = jax.ops.segment_sum(rows, bags, count)
    return sums / jnp.maximum(sizes, 1).astype(sums.dtype) if mode else sums


def _embedding(
    weight: Array,
    indices: Array,
    padding_idx: Setting = -1,
    scale_grad_by_freq: Setting = 0,
    sparse: Setting = 0,
) -> Array:
    """Rows of `weight`. The padding's has no gradient; `scale_grad_by_freq` averages the rest."""
    rows = indexing.take(weight, indices, 0, from_end=False)
    if scalar(padding_idx) >= 0:
        rows = jnp.where(indices[..., None] == scalar(padding_idx), lax.stop_gradient(rows), rows)
    if scalar(scale_grad_by_freq):
        counts = jnp.zeros(weight.shape[0], np.int32).at[indices].add(1)[indices, None]
        rows = with_slope_of(jnp.divide, lax.stop_gradient(rows), rows, counts.astype(rows.dtype))
    return rows


def _layer_norm(
    x: Array,
    normalized_shape: Setting,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Setting = 1e-5,
    cudnn_enable: Setting = 0,
) -> Array:
    axes = range(x.ndim - len(ints(normalized_shape)), x.ndim)
    return normalization.layer_norm(x, weight, bias, tuple(axes), scalar(eps))


def _group_norm(
    x: Array,
    num_groups: Setting,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Setting = 1e-5,
    cudnn_enabled: Setting = 0,
) -> Array:
    weight = jnp.ones(x.shape[1], x.dtype) if weight is None else weight
    bias = jnp.zeros(x.shape[1], x.dtype) if bias is None else bias
    return normalization.group_norm(x, weight, bias, scalar(num_groups), scalar(eps))


def _cumsum(x: Array, dim: Setting) -> Array:
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return jnp.cumsum(x, scalar(dim), None if is_inexact else np.int64)


def _triu(x: Array, diagonal: Setting = 0) -> Array:
    return jnp.triu(x, scalar(diagonal))


def _tril(x: Array, diagonal: Setting = 0) -> Array:
    return jnp.tril(x, scalar(diagonal))


def _diagonal(x: Array, offset: Setting = 0, dim1: Setting = 0, dim2: Setting = 1) -> Array:
    return jnp.diagonal(x, scalar(offset), scalar(dim1), scalar(dim2))


def _unfold(x: Array, dimension: Setting, size: Setting, step: Setting) -> Array:
    axis, size = scalar(dimension) % x.ndim, scalar(size)
    starts = jnp.arange(0, x.shape[axis] - size + 1, scalar(step))
    return jnp.moveaxis(jnp.take(x, starts[:, None] + jnp.arange(size), axis), axis + 1, -1)


def _index(x: Array, *indices: Array | None) -> Array:
    if any(index is not None and index.dtype in (jnp.bool_, jnp.uint8) for index in indices):
        raise ValueError("indexing with a mask is not supported; export it at opset 11 or later")
    axes = zip(indices, x.shape[: len(indices)], strict=True)
    index = tuple(slice(None) if i is None else indexing.checked(i, size) for i, size in axes)
    return x.at[index].get(mode="clip")


_OPERATORS: dict[str, Callable[..., Array]] = {
    "cumsum": _cumsum,
    "diagonal": _diagonal,
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "group_norm": _group_norm,
    "index": _index,
    "layer_norm": _layer_norm,
    "tril": _tril,
    "triu": _triu,
    "unfold": _unfold,
}


@aten("ATen", maybe_static=["inputs"], learnt=["inputs"])
@op("ATen", maybe_static=["inputs"], learnt=["inputs"])
def aten_operator(*inputs: Any, operator: str, overload_name: str = "", **settings: Any) -> Array:
    function = _OPERATORS.get(operator.removeprefix("aten::").lstrip("_"))
    if function is None:
        raise ValueError(
            f"the PyTorch operator '{operator}' is not supported; those that are: "
            f"{', '.join(_OPERATORS)}. Export the model at a newer opset, or convert it with rules="
        )
    if function is _index:
        return _index(
            to_device(inputs[0]), *(to_device(i) if is_symbolic(i) else i for i in inputs[1:])
        )
    parameters = inspect.signature(function).parameters
    names = [name for name in parameters if name not in settings]
    if any(x is not None for x in inputs[len(names) :]):
        raise ValueError(f"this form of the PyTorch operator '{operator}' has too many inputs")
    for name, x in zip(names, inputs, strict=False):
        if x is None:
            continue
        is_setting = parameters[name].annotation is Setting
        if is_setting and not is_static(x):
            raise ValueError(f"the '{name}' of the PyTorch operator '{operator}' must be constant")
        settings[name] = x if is_setting else to_device(x)
    return function(**settings)
