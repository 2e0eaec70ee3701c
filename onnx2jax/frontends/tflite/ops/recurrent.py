"""Fused recurrent layers. After its own output, each gives the next values of its states.

`states` tells how each state is quantised, and a `hybrid` layer has only integer weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.tflite.ops.activations import FUSED
from onnx2jax.frontends.tflite.ops.quantization import dequantize, dynamically_rounded, quantize
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics import normalization
from onnx2jax.numerics.elementwise import clamp
from onnx2jax.numerics.sequences import rnn

Storage = dict[str, Any]  # The attributes of a QUANTIZE node.
States = Sequence[Storage | None]
Product = Callable[[Array, Array], Array]

GATE: Storage = {"scale": 2**-12, "zero_point": 0, "quantized_dimension": 0, "dtype": np.int16}
"""How an integer LSTM stores the argument of a gate's activation."""


@dataclass(frozen=True, eq=False)
class Inner:
    """How an integer LSTM stores its inner results, each of which may saturate."""

    sums: tuple[Storage, ...]  # The sums of each gate's products.
    hidden: Storage  # The result before its projection.
    result: Storage


def _product(hybrid: bool, asymmetric: bool) -> Product:
    """The product with weights `[outputs, inputs]`. A hybrid layer rounds its input first."""
    rounding = partial(dynamically_rounded, symmetric=not asymmetric, axes=(-1,))
    return lambda x, w: (rounding(x) if hybrid else x) @ w.T


def _activation(name: str) -> rnn.Activation:
    if name != "NONE" and name not in FUSED:
        raise ValueError(f"the activation {name} is not supported")
    return FUSED.get(name, jnp.positive)


def _stored(x: Array, how: Storage | None) -> Array:
    """`x` rounded to the nearest numbers that codes stand for, if it is stored as codes."""
    return _copied(x, how, how) if how else x


def _copied(x: Array, source: Storage, target: Any) -> Array:
    """What the codes of `x` stand for once they are copied to a tensor with another scale."""
    return dequantize(quantize(x, **source), **{k: v for k, v in target.items() if k != "dtype"})


def _clipped(x: Array, limit: float) -> Array:
    return clamp(x, -limit, limit) if limit > 0 else x


def _unrolled(cell: rnn.Cell, x: Array, state: rnn.State, time_major: bool) -> tuple[Array, ...]:
    """A cell's outputs over time, and its last state. An input without a time axis is one step."""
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
    inner: Inner | None = None,
) -> tuple[Array, ...]:
    """An LSTM with the gates input, forget, cell and output. The first defaults to 1 - forget."""
    if kernel_type != "FULL" or len(operands) not in (19, 23):
        raise ValueError("only the full kernel, with 20 or 24 inputs, is supported")
    w, r, peepholes, biases = operands[:4], operands[4:8], operands[8:11], operands[11:15]
    projection, projection_bias, *state = operands[15:19]
    norms, peepholes = operands[19:] or (None,) * 4, (*peepholes[:2], None, peepholes[2])
    product = _product(hybrid, asymmetric_quantize_inputs)
    activation = _activation("TANH" if inner else fused_activation_function)
    first = int(w[0] is None)
    recurrent = jnp.concatenate(
        [jnp.diag(m) if diagonal_recurrent_tensors else m for m in r[first:]]
    )

    def summed(i: int, of_x: Array, of_h: Array, c: Array) -> Array:
        """The argument of a gate's activation. Integer sums saturate after each term."""
        how = inner.sums[i] if inner else None
        y = _stored(of_x + biases[i] if norms[i] is None else of_x, how)
        y = _stored(y + of_h, how)
        y = y if peepholes[i] is None else _stored(y + peepholes[i] * c, how)
        if norms[i] is None:
            return y
        y = normalization.layer_norm(y, norms[i], biases[i], -1, 1e-8)
        return _stored(y, GATE if inner else None)

    def projected(h: Array) -> Array:
        if projection is None:
            return _copied(h, inner.hidden, states[0]) if inner else h
        h = product(_stored(h, inner.hidden if inner else None), projection)
        h = h if projection_bias is None else h + projection_bias
        if not (inner and states[0] and proj_clip > 0):
            return _stored(_clipped(h, proj_clip), states[0])
        # LiteRT clips the codes, as if their zero point were 0.
        scale, zero_point = states[0]["scale"], states[0]["zero_point"]
        most = min(int(np.float32(proj_clip) / np.float32(inner.result["scale"])), 127) or 128
        return _stored(
            clamp(h, (-most - zero_point) * scale, (most - zero_point) * scale), states[0]
        )

    def cell(state: rnn.State, of_x: Array) -> rnn.State:
        h, c = state
        terms = [jnp.split(y, 4 - first, -1) for y in (of_x, materialized(product(h, recurrent)))]

        def gate(i: int, c: Array) -> Array:
            y = summed(i, terms[0][i - first], terms[1][i - first], c)
            return (activation if i == 2 else jax.nn.sigmoid)(y)

        forget = gate(1, c)
        c = forget * c + (1 - forget if first else gate(0, c)) * gate(2, c)
        c = _stored(_clipped(c, cell_clip), states[1])
        return projected(gate(3, c) * activation(c)), c

    y, *last = _unrolled(cell, product(x, jnp.concatenate(w[first:])), tuple(state), time_major)
    return _copied(y, states[0], inner.result) if inner and states[0] else y, *last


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
    product = _product(hybrid, asymmetric_quantize_inputs)
    activation = _activation(fused_activation_function)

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
    """A layer whose outputs each sum `rank` filters, which weigh their last results over time."""
    newest = _stored(_product(hybrid, asymmetric_quantize_inputs)(x, features), states[0])
    history = jnp.concatenate([memory.reshape(-1, *times.shape)[..., 1:], newest[..., None]], -1)
    y = (history * times).reshape(x.shape[0], len(times) // rank, -1).sum(-1)
    y = _activation(fused_activation_function)(y if bias is None else y + bias)
    return y, history.reshape(memory.shape)
