"""The optimiser steps of ai.onnx.preview.training."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import training


@training("Adagrad")
def adagrad(
    rate: Array,
    count: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    rate = rate / (1 + count.astype(rate.dtype) * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        squares = squares + gradient**2
        return x - rate * gradient / (jnp.sqrt(squares) + epsilon), squares

    return _update_all(update, tensors, 3, norm_coefficient)


@training("Adam")
def adam(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    steps = jnp.maximum(count, 1).astype(rate.dtype)
    rate = rate * jnp.where(count > 0, jnp.sqrt(1 - beta**steps) / (1 - alpha**steps), 1)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient**2
        x = x - rate * mean / (jnp.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_all(update, tensors, 4, norm_coefficient)


@training("Momentum")
def momentum(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        velocity = alpha * velocity + jnp.where(count > 0, beta, 1) * gradient
        step = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - rate * step, velocity

    return _update_all(update, tensors, 3, norm_coefficient)


def _update_all(
    update: Callable[..., tuple[Array, ...]], tensors: Sequence[Array], kinds: int, decay: float
) -> tuple[Array, ...]:
    """Updates each weight. Tensors are listed by kind: weights, gradients, then each state."""
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise ValueError(f"it takes {kinds} tensors for each weight, but has {len(tensors)}")
    rows = []
    for x, gradient, *states in (tensors[i::count] for i in range(count)):
        rows.append([y.astype(x.dtype) for y in update(x, gradient + decay * x, *states)])
    return tuple(y for kind in zip(*rows, strict=True) for y in kind)
