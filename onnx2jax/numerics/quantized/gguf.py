"""GGUF's block formats. A decoder maps uint8[blocks, bytes] to float32[blocks, elements]."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from onnx2jax.numerics.quantized.bits import regroup

_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _float(b: Array, offset: int, dtype: DTypeLike = jnp.float16) -> Array:
    """The float that each block holds at an offset, as a column."""
    size = np.dtype(dtype).itemsize
    bits = regroup(b[:, offset : offset + size], 8, 8 * size, 1, np.dtype(f"u{size}"))
    return lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)


def _signed(b: Array) -> Array:
    return lax.bitcast_convert_type(b, jnp.int8)


def _fields(b: Array, bits: int, run: int = 1) -> Array:
    """Bit fields. Each `run` bytes give all their lowest fields, then all their next ones."""
    runs = b.astype(jnp.int32).reshape(len(b), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.int32)[:, None]
    return (runs >> shifts & (2**bits - 1)).reshape(len(b), -1)


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    """Scales equal parts of each block, and subtracts their minima."""
    parts = codes.astype(jnp.float32).reshape(*scales.shape, -1) * scales[..., None]
    return (parts if minima is None else parts - minima[..., None]).reshape(codes.shape)


def _five_bits(b: Array) -> Array:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1) << 4


def _q2_k(b: Array) -> Array:
    scales, minima = _float(b, 80) * (b[:, :16] & 15), _float(b, 82) * (b[:, :16] >> 4)
    return _scaled(_fields(b[:, 16:80], 2, 32), scales, minima)


def _q3_k(b: Array) -> Array:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _float(b, 108) * (scales - 32))


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Scales the codes of Q4_K or Q5_K, which hold eight scales and minima in twelve bytes."""

    def six_bits(first: Array, low_half: Array) -> Array:
        return jnp.concatenate([first & 63, low_half | first >> 6 << 4], 1)

    scales, minima = six_bits(b[:, 4:8], b[:, 12:16] & 15), six_bits(b[:, 8:12], b[:, 12:16] >> 4)
    return _scaled(codes, _float(b, 0) * scales, _float(b, 2) * minima)


def _q5_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _float(b, 208) * _signed(b[:, 192:208]))


def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4
    return _scaled(jnp.take(_NONLINEAR, _fields(b[:, 8:], 4, 16)), _float(b, 0) * (scales - 32))


def _tq1_0(b: Array) -> Array:
    def trits(run: Array, count: int) -> Array:
        # A byte is a fraction in base 3, and the wrapping product drops its leading digits.
        fractions = run[:, None] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        return (fractions.astype(jnp.int32) * 3 >> 8).reshape(len(b), -1)

    runs = [trits(b[:, :32], 5), trits(b[:, 32:48], 5), trits(b[:, 48:52], 4)]
    return _float(b, 52) * (jnp.concatenate(runs, 1) - 1)


def _mxfp4(b: Array) -> Array:
    halves = (2.0 ** np.arange(-128, 128)).astype(np.float32)
    return jnp.take(halves, b[:, :1]) * jnp.take(_TWICE_E2M1, _fields(b[:, 1:], 4, 16))


def _nvfp4(b: Array) -> Array:
    exponent, mantissa = np.divmod(np.arange(256) % 128, 8)
    halves = np.ldexp(mantissa + 8 * (exponent > 0), np.maximum(exponent, 1) - 11)
    halves[127] = 0
    scales = jnp.take(halves.astype(np.float32), b[:, :4])
    return _scaled(jnp.take(_TWICE_E2M1, _fields(b[:, 4:], 4, 8)), scales)


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[Array], Array]


FORMATS = {
    "q1_0": Format(128, 18, lambda b: _float(b, 0) * (2 * _fields(b[:, 2:], 1) - 1)),
    "q2_0": Format(64, 18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 2) - 1)),
    "q4_0": Format(32, 18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "q4_1": Format(32, 20, lambda b: _float(b, 0) * _fields(b[:, 4:], 4, 16) + _float(b, 2)),
    "q5_0": Format(32, 22, lambda b: _float(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "q5_1": Format(32, 24, lambda b: _float(b, 0) * _five_bits(b[:, 4:]) + _float(b, 2)),
    "q8_0": Format(32, 34, lambda b: _float(b, 0) * _signed(b[:, 2:])),
    "q8_1": Format(32, 36, lambda b: _float(b, 0) * _signed(b[:, 4:])),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b: _float(b, 0, jnp.float32) * _signed(b[:, 4:260])),
    "iq4_nl": Format(
        32, 18, lambda b: _float(b, 0) * jnp.take(_NONLINEAR, _fields(b[:, 2:], 4, 16))
    ),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b: _float(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}
