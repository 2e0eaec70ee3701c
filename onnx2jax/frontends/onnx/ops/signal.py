"""Fourier transforms, their windows, and the mel scale."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.static import Tensor, cast, namespace, scalar, to_device
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.ranges import index_type

SHORT_FRAME = 64


@op("DFT", since=17, static=["length"])
def dft(
    x: Array,
    length: np.ndarray | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if axis == x.ndim - 1:
        raise ValueError("the last axis holds real and imaginary parts, so it cannot be the axis")
    size = None if length is None else _positive("dft_length", length)
    if inverse and onesided:
        return jnp.fft.irfft(_signal(x), size, axis)[..., None].astype(x.dtype)
    transform = jnp.fft.ifft if inverse else _forward(x, onesided)
    return _pairs(transform(_signal(x), size, axis), x.dtype)


@op("DFT", since=20, static=["length", "axis"])
def dft_with_axis_input(
    x: Array, length: np.ndarray | None = None, axis: np.ndarray | None = None, **attributes: int
) -> Array:
    return dft(x, length, axis=-2 if axis is None else scalar(axis), **attributes)


@op("STFT", since=17, static=["frame_step", "frame_length"], buffers=["window"])
def stft(
    x: Array,
    frame_step: np.ndarray,
    window: Array | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int = 1,
) -> Array:
    x = x[..., None] if x.ndim == 2 else x  # As PyTorch exports a real signal.
    step, size = _positive("frame_step", frame_step), x.shape[1] if window is None else len(window)
    size = size if frame_length is None else _positive("frame_length", frame_length)
    if window is not None and window.shape != (size,):
        raise ValueError(f"the window must have the frame's length, {size}")
    if not jax.export.is_symbolic_dim(x.shape[1] - size) and x.shape[1] < size:
        raise ValueError(f"the signal is shorter than one frame of {size}")
    signal = _signal(x)
    starts = jnp.arange((x.shape[1] - size) // step + 1, dtype=index_type(x.shape[1])) * step
    frames = jax.vmap(lambda i: lax.dynamic_slice_in_dim(signal, i, size, 1), out_axes=1)(starts)
    frames = frames if window is None else frames * window
    if x.shape[-1] == 1 and not jax.export.is_symbolic_dim(size) and size <= SHORT_FRAME:
        return _short_dft(frames, size // 2 + 1 if onesided else size).astype(x.dtype)
    return _pairs(_forward(x, onesided)(frames), x.dtype)


def _short_dft(frames: Array, bins: int) -> Array:
    """The transform of real frames as a matrix product, in which no bin cancels to exactly zero.

    An FFT gives exact zeros for a steady signal, where onnxruntime leaves rounding noise. Vocoders
    take a phase as Atan(imaginary / real), and only that noise keeps the phase from being NaN.
    """
    size = frames.shape[-1]
    angles = -2 * np.pi * np.outer(np.arange(size), np.arange(bins)) / size
    basis = np.stack([np.cos(angles), np.sin(angles)], -1)
    # Two parts that add up to the basis, but that lack its symmetries.
    noise = 2**-16 * np.cos(np.arange(basis.size)).reshape(basis.shape)
    first = (basis + noise).astype(frames.dtype)
    parts = np.stack([first, (basis - first).astype(frames.dtype)])
    return jnp.tensordot(frames, parts, (-1, 1), precision="highest").sum(-3)


def _forward(x: Array, onesided: int) -> Any:
    if onesided and x.shape[-1] != 1:
        raise ValueError("a complex signal has no one-sided spectrum; set onesided=0")
    return jnp.fft.rfft if onesided else _mirrored_rfft if x.shape[-1] == 1 else jnp.fft.fft


def _mirrored_rfft(x: Array, size: Any = None, axis: int = -1) -> Array:
    """The whole spectrum of a real signal, in half the work and with its symmetry exact."""
    half, size = jnp.fft.rfft(x, size, axis), x.shape[axis] if size is None else size
    rest = lax.slice_in_dim(half, 1, (size + 1) // 2, axis=axis)
    return jnp.concatenate([half, jnp.flip(rest, axis).conj()], axis)


def _signal(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must have size 1 for a real signal, or 2 for a complex one")
    parts = jnp.unstack(widened(x), axis=-1)
    return parts[0] if len(parts) == 1 else lax.complex(*parts)


def _pairs(z: Array, dtype: np.dtype) -> Array:
    return jnp.stack([z.real, z.imag], -1).astype(dtype)


def _positive(name: str, x: np.ndarray) -> Any:
    value = scalar(x)
    if not jax.export.is_symbolic_dim(value) and value < 1:
        raise ValueError(f"{name} must be positive, not {value}")
    return value


def _cosine_window(
    coefficients: Sequence[float],
    size: np.ndarray,
    *,
    output_datatype: int = TensorProto.FLOAT,
    periodic: int = 1,
) -> Array:
    count = scalar(size)
    xp = np if isinstance(count, int) and count <= MAX_HOST_ELEMENTS else jnp  # For its float64.
    with np.errstate(invalid="ignore"):
        turns = xp.arange(count, dtype=np.float64) / (count if periodic else count - 1)
        y = sum(c * xp.cos(2 * np.pi * k * turns) for k, c in enumerate(coefficients))
        return to_device(cast(y, dtype_of(output_datatype)))


window_op = partial(op, since=17, static=["size"])
window_op("BlackmanWindow")(partial(_cosine_window, (0.42, -0.5, 0.08)))
window_op("HannWindow")(partial(_cosine_window, (0.5, -0.5)))
window_op("HammingWindow")(partial(_cosine_window, (25 / 46, -21 / 46)))


@window_op("HammingWindow", since=29)
def hamming_window(
    size: np.ndarray, *, alpha: float = 0.54, beta: float = 0.46, **attributes: int
) -> Array:
    return _cosine_window((alpha, -beta), size, **attributes)


@op(
    "MelWeightMatrix",
    since=17,
    static=["num_mel_bins", "dft_length"],
    maybe_static=["sample_rate", "lower_hertz", "upper_hertz"],
)
def mel_weight_matrix(
    num_mel_bins: np.ndarray,
    dft_length: np.ndarray,
    sample_rate: Tensor,
    lower_hertz: Tensor,
    upper_hertz: Tensor,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Array:
    count, length = scalar(num_mel_bins) + 2, _positive("dft_length", dft_length)
    if not 2 <= count <= MAX_HOST_ELEMENTS:
        raise ValueError(f"num_mel_bins cannot be {count - 2}")
    xp = namespace(sample_rate, lower_hertz, upper_hertz)
    rate, low, high = (cast(x, np.float64) for x in (sample_rate, lower_hertz, upper_hertz))
    # The mel scale is proportional to this logarithm, and only even spacing on it matters.
    low, high = xp.log1p(low / 700), xp.log1p(high / 700)
    hertz = 700 * xp.expm1(low + xp.arange(count) * (high - low) / count)
    edges = to_device(xp.floor((length + 1) * hertz / rate))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = jnp.arange(length // 2 + 1, dtype=edges.dtype)[:, None]
    width = jnp.where(bins < centre, centre - left, right - centre)
    y = jnp.maximum(1 - jnp.abs(bins - centre) / jnp.maximum(width, 1), 0)
    return cast(y, dtype_of(output_datatype))
