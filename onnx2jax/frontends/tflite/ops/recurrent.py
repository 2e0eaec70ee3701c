"""Fused recurrent layers. After its own output, each gives the next values of its state.

`states` tells how each of those is quantised, and a `hybrid` layer has only integer weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.tflite.ops.activations import FUSED
from onnx2jax.frontends.tflite.ops.quantization import dynamically_rounded, rounded
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.numerics import normalization, rnn
from onnx2jax.numerics.elementwise import clamp
from onnx2jax.numerics.kernels import materialized

States = Sequence[dict[str, Any] | None]
Product = Callable[[Array, Array], Array]


def _product(hybrid: bool, asymmetric: bool) -> Product:
    """By weights `[outputs, inputs]`."""
    rounding = partial(dynamically_rounded, symmetric=not asymmetric, axes=(-1,))
    return lambda x, w: (rounding(x) if hybrid else x) @ w.T


def _activation(name: str) -> rnn.Activation:
    if name != "NONE" and name not in FUSED:
        raise ValueError(f"the activation {name} is not supported")
    return FUSED.get(name, jnp.positive)


def _stored(x: Array, how: dict[str, Any] | None) -> Array:
    return rounded(x, **how) if how else x


def _clipped(x: Array, limit: float) -> Array:
    return clamp(x, -limit, limit) if limit > 0 else x


def _unrolled(cell: rnn.Cell, x: Array, state: rnn.State, time_major: bool) -> tuple[Array, ...]:
    """An input without a time axis is one step."""
    steps = x[None] if x.ndim == 2 else x if time_major else x.swapaxes(0, 1)
    y, last = rnn.unroll(cell, steps, tuple(s.reshape(steps.shape[1], -1) for s in state))
    y = y[0] if x.ndim == 2 else y if time_major else y.swapaxes(0, 1)
    return y, *(new.reshape(old.shape) for new, old in zip(last, state, strict=True))


@op("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", product=True)
def lstm(
    x: Array,
    *operands: Any,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    asymmetric_quantize_inputs: bool,
    states: States,
    hybrid: bool,
    time_major: bool = True,
    kernel_type: str = "FULL",
    diagonal_recurrent_tensors: bool = False,
) -> tuple[Array, ...]:
    """The gates are input, forget, cell and output. Without the first, it takes what it forgets."""
    if kernel_type != "FULL" or len(operands) not in (19, 23):
        raise ValueError("only the full kernel, with 20 or 24 inputs, is supported")
    w, r, peepholes, biases = operands[:4], operands[4:8], operands[8:11], operands[11:15]
    projection, projection_bias, *state = operands[15:19]
    norms, peepholes = operands[19:] or (None,) * 4, (*peepholes[:2], None, peepholes[2])
    product, activation = (
        _product(hybrid, asymmetric_quantize_inputs),
        _activation(fused_activation_function),
    )
    first = int(w[0] is None)
    recurrent = jnp.concatenate(
        [jnp.diag(m) if diagonal_recurrent_tensors else m for m in r[first:]]
    )

    def cell(state: rnn.State, projected: Array) -> rnn.State:
        h, c = state
        sums = jnp.split(materialized(projected + product(h, recurrent)), 4 - first, -1)

        def gate(i: int, c: Array) -> Array:
            y = sums[i - first] if peepholes[i] is None else sums[i - first] + peepholes[i] * c
            y = y if norms[i] is None else normalization.layer_norm(y, norms[i], None, -1, 1e-8)
            return (activation if i == 2 else jax.nn.sigmoid)(y + biases[i])

        forget = gate(1, c)
        c = forget * c + (1 - forget if first else gate(0, c)) * gate(2, c)
        c = _stored(_clipped(c, cell_clip), states[1])
        h = gate(3, c) * activation(c)
        if projection is not None:
            h = product(h, projection)
            h = _clipped(h if projection_bias is None else h + projection_bias, proj_clip)
        return _stored(h, states[0]), c

    return _unrolled(cell, product(x, jnp.concatenate(w[first:])), tuple(state), time_major)


@op("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", product=True)
def simple_rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    h: Array,
    *,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
    states: States,
    hybrid: bool,
    time_major: bool = True,
) -> tuple[Array, ...]:
    product, activation = (
        _product(hybrid, asymmetric_quantize_inputs),
        _activation(fused_activation_function),
    )

    def cell(state: rnn.State, projected: Array) -> rnn.State:
        return (_stored(activation(projected + product(state[0], r)), states[0]),)

    return _unrolled(cell, product(x, w) + bias, (h,), time_major)


@op("SVDF", product=True)
def svdf(
    x: Array,
    features: Array,
    times: Array,
    bias: Array | None,
    memory: Array,
    *,
    rank: int,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
    states: States,
    hybrid: bool,
) -> tuple[Array, Array]:
    """Each filter weighs its last results over time, and each output sums `rank` filters."""
    newest = _stored(_product(hybrid, asymmetric_quantize_inputs)(x, features), states[0])
    history = jnp.concatenate([memory.reshape(-1, *times.shape)[..., 1:], newest[..., None]], -1)
    y = (history * times).reshape(x.shape[0], len(times) // rank, -1).sum(-1)
    y = _activation(fused_activation_function)(y if bias is None else y + bias)
    return y, history.reshape(memory.shape)
