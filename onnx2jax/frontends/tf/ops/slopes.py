"""The gradient kernels of elementwise operators, and the shape arithmetic of gradients."""

from collections.abc import Callable
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.shared.shapes import INT32
from onnx2jax.frontends.tf.ops.activations import SELU_ALPHA, SELU_SCALE
from onnx2jax.frontends.tf.ops.functions import multiply_no_nan
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, cast, from_dims, ints, scalar, type_of

Slope = Callable[[Array], Array]

# These kernels get only the operator's result, so they cannot be derived from its rule.
FROM_RESULT: dict[str, Slope] = {"Tanh": lambda y: 1 - y * y, "Sigmoid": lambda y: y * (1 - y)}
WITH_POLE: dict[str, Slope] = {
    "Sqrt": lambda y: 0.5 / y,
    "Rsqrt": lambda y: -0.5 * y**3,
    "Reciprocal": lambda y: -y * y,
    "Inv": lambda y: -y * y,
}


def _from_result(slope: Slope) -> Callable[[Array, Array], Array]:
    return lambda y, dy: slope(y) * dy


def _with_pole(slope: Slope) -> Callable[[Array, Array], Array]:
    """A kernel that keeps a zero gradient zero at the pole. Only these kernels conjugate `y`."""
    return lambda y, dy: multiply_no_nan(slope(y.conj()), dy)


for _name, _slope in FROM_RESULT.items():
    op(f"{_name}Grad", elementwise=True)(_from_result(_slope))
for _name, _slope in WITH_POLE.items():
    op(f"{_name}Grad", elementwise=True)(_with_pole(_slope))


@op("ReluGrad", elementwise=True)
def relu_grad(dy: Array, x: Array) -> Array:
    return jnp.where(x > 0, dy, 0)


@op("Relu6Grad", elementwise=True)
def relu6_grad(dy: Array, x: Array) -> Array:
    return jnp.where((x > 0) & (x < 6), dy, 0)


@op("LeakyReluGrad", elementwise=True)
def leaky_relu_grad(dy: Array, x: Array, *, alpha: float = 0.2) -> Array:
    return jnp.where(x > 0, dy, alpha * dy)


@op("EluGrad", elementwise=True)
def elu_grad(dy: Array, y: Array) -> Array:
    return jnp.where(y < 0, y + 1, 1) * dy


@op("SeluGrad", elementwise=True)
def selu_grad(dy: Array, y: Array) -> Array:
    return jnp.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE) * dy


@op("SoftplusGrad", elementwise=True)
def softplus_grad(dy: Array, x: Array) -> Array:
    return lax.logistic(x) * dy


@op("SoftsignGrad", elementwise=True)
def softsign_grad(dy: Array, x: Array) -> Array:
    return dy / (1 + jnp.abs(x)) ** 2


@op("IgammaGradA", elementwise=True)
def igamma_grad_a(a: Array, x: Array) -> Array:
    return lax.igamma_grad_a(*jnp.broadcast_arrays(a, x))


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
