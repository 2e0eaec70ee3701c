"""Fused recurrent cells."""

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.elementwise import clamp


@op("LSTMBlockCell", product=True)
def lstm_block_cell(
    x: Array,
    cell: Array,
    hidden: Array,
    w: Array,
    peep_input: Array,
    peep_forget: Array,
    peep_output: Array,
    bias: Array,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> tuple[Array, ...]:
    def gate(value: Array, state: Array, peephole: Array) -> Array:
        return lax.logistic(value + state * peephole if use_peephole else value)

    i, candidate, f, o = jnp.split(jnp.concatenate([x, hidden], 1) @ w + bias, 4, 1)
    i, f = gate(i, cell, peep_input), gate(f + forget_bias, cell, peep_forget)
    candidate = jnp.tanh(candidate)
    cell = candidate * i + cell * f
    cell = clamp(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
    o, squashed = gate(o, cell, peep_output), jnp.tanh(cell)
    return i, cell, f, o, candidate, squashed, squashed * o


@op("GRUBlockCell", product=True)
def gru_block_cell(
    x: Array, hidden: Array, w_gates: Array, w_candidate: Array, b_gates: Array, b_candidate: Array
) -> tuple[Array, ...]:
    gates = lax.logistic(jnp.concatenate([x, hidden], 1) @ w_gates + b_gates)
    reset, update = jnp.split(gates, 2, 1)
    candidate = jnp.tanh(jnp.concatenate([x, hidden * reset], 1) @ w_candidate + b_candidate)
    return reset, update, candidate, update * (hidden - candidate) + candidate
