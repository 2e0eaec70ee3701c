"""The registries of TensorFlow's and TFLite's rules, and two decorators for such rules."""

import inspect
from collections.abc import Callable
from typing import Any

from onnx2jax.graph.registry import Function, Registry

TENSORFLOW, TFLITE = Registry(), Registry()


def both(tensorflow: str, tflite: str, **facts: Any) -> Callable[[Function], Function]:
    """A decorator that registers a rule under each format's names, which spaces separate."""
    first, second = TENSORFLOW(*tensorflow.split(), **facts), TFLITE(*tflite.split(), **facts)
    return lambda function: second(first(function))


def with_attributes_of(callee: Callable[..., Any]) -> Callable[[Function], Function]:
    """A decorator that declares `callee`'s keywords as attributes, in place of a rule's `**`."""

    def declare(rule: Any) -> Any:
        *own, _ = inspect.signature(rule).parameters.values()
        passed = inspect.signature(callee).parameters.values()
        attributes = [p for p in passed if p.kind is p.KEYWORD_ONLY]
        rule.__signature__ = inspect.Signature([*own, *attributes])
        return rule

    return declare
