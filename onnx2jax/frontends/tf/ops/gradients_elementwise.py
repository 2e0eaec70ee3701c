"""The gradient kernels of elementwise operators, and the shape arithmetic of gradients."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.tf.ops.activations import SELU_ALPHA, SELU_SCALE
from onnx2jax.frontends.tf.ops.functions import multiply_no_nan
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, cast, from_dims, ints, scalar, type_of

kernel = partial(op, elementwise=True)


def _with_pole(slope: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    """A kernel that keeps a zero gradient zero at the pole. Only these kernels conjugate `y`."""
    return lambda y, dy: multiply_no_nan(slope(y.conj()), dy)


# These kernels get only the operator's result `y`, so they cannot be derived from its rule.
kernel("TanhGrad")(lambda y, dy: (1 - y * y) * dy)
kernel("SigmoidGrad")(lambda y, dy: y * (1 - y) * dy)
kernel("SqrtGrad")(_with_pole(lambda y: 0.5 / y))
kernel("RsqrtGrad")(_with_pole(lambda y: -0.5 * y**3))
kernel("ReciprocalGrad", "InvGrad")(_with_pole(lambda y: -y * y))
kernel("EluGrad")(lambda dy, y: jnp.where(y < 0, y + 1, 1) * dy)
kernel("SeluGrad")(lambda dy, y: jnp.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE) * dy)

kernel("ReluGrad")(lambda dy, x: jnp.where(x > 0, dy, 0))
kernel("Relu6Grad")(lambda dy, x: jnp.where((x > 0) & (x < 6), dy, 0))
kernel("LeakyReluGrad")(lambda dy, x, *, alpha=0.2: jnp.where(x > 0, dy, alpha * dy))
kernel("SoftplusGrad")(lambda dy, x: lax.logistic(x) * dy)
kernel("SoftsignGrad")(lambda dy, x: dy / (1 + jnp.abs(x)) ** 2)
kernel("IgammaGradA")(lambda a, x: lax.igamma_grad_a(*jnp.broadcast_arrays(a, x)))


@op("BiasAddGrad")
def bias_add_grad(dy: Array, *, data_format: str = "NHWC") -> Array:
    return Layout(data_format).to_last(dy).sum(range(dy.ndim - 1))


@op("BroadcastGradientArgs", static=["first", "second"], folds=True)
def broadcast_axes(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """For each of two shapes, the axes to sum over to undo their broadcast."""
    rank, differ = max(len(first), len(second)), ints(first) != ints(second)
    shapes = ((1,) * (rank - len(shape)) + ints(shape) for shape in (first, second))
    axes = ([a for a, n in enumerate(shape) if differ and n == 1] for shape in shapes)
    return tuple(np.array(found, type_of(first)) for found in axes)


@op("ConcatOffset", static=["axis", "shapes"], folds=True)
def concat_offsets(axis: Tensor, *shapes: Tensor, shape_type: np.dtype = INT32) -> tuple:
    rank = len(shapes[0])
    along = normalize_axis_index(scalar(axis), rank)
    starts = accumulate((ints(shape)[along] for shape in shapes[:-1]), initial=0)
    offsets = ([start if a == along else 0 for a in range(rank)] for start in starts)
    return tuple(cast(from_dims(offset), shape_type) for offset in offsets)
