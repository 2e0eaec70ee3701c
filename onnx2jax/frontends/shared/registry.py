"""The registries of TensorFlow's and TFLite's rules, and how to add a rule to both."""

from collections.abc import Callable
from typing import Any

from onnx2jax.graph.registry import Function, Registry

TENSORFLOW, TFLITE = Registry(), Registry()


def both(tensorflow: str, tflite: str, **facts: Any) -> Callable[[Function], Function]:
    """A decorator that registers a rule under each format's names, which spaces separate."""
    first, second = TENSORFLOW(*tensorflow.split(), **facts), TFLITE(*tflite.split(), **facts)
    return lambda function: second(first(function))
