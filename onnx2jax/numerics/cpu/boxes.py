"""Suppresses one class at a time. Side by side, each would take as many steps as the busiest."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax

from onnx2jax.numerics.spatial.boxes import EACH_CLASS


def _in_turn(boxes: Array, scores: Array, one: Callable[[Array, Array], Any]) -> Any:
    return lax.map(lambda image: lax.map(partial(one, image[0]), image[1]), (boxes, scores))


EACH_CLASS.register("cpu", _in_turn)
