"""Fourier transforms over the last one, two or three axes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints


def _complex(transform: Callable[..., Array], rank: int) -> Callable[..., Array]:
    return lambda x: transform(x, axes=range(-rank, 0))


def _real(transform: Callable[..., Array], rank: int) -> Callable[..., Array]:
    def rule(x: Array, lengths: Tensor) -> Array:
        if lengths.shape != (rank,):
            raise ValueError(f"it needs {rank} lengths, not {list(ints(lengths))}")
        return transform(x, ints(lengths), range(-rank, 0))

    return rule


for _rank, _suffix in enumerate(["", "2D", "3D"], 1):
    op(f"FFT{_suffix}")(_complex(jnp.fft.fftn, _rank))
    op(f"IFFT{_suffix}")(_complex(jnp.fft.ifftn, _rank))
    op(f"RFFT{_suffix}", static=["lengths"])(_real(jnp.fft.rfftn, _rank))
    op(f"IRFFT{_suffix}", static=["lengths"])(_real(jnp.fft.irfftn, _rank))
