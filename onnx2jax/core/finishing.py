"""What is done to a traced stage or loop body, once its shapes are known."""

from functools import partial
from typing import Any

from onnx2jax.core.context import Setup
from onnx2jax.numerics.derivatives import guarded
from onnx2jax.numerics.division import exact_division
from onnx2jax.numerics.jaxprs import Closure, Rules
from onnx2jax.numerics.kernels import kernel_p, plainly
from onnx2jax.numerics.long_attention import with_attention_kernels


def finished(setup: Setup, function: Closure, *args: Any) -> Any:
    """Calls the function with the chosen kernels, true divisions and guarded derivatives."""
    if not setup.optimise:
        return _exactly({kernel_p: plainly}, function, *args)
    return _exactly({}, with_attention_kernels(function, partial(_exactly, {})), *args)


def _exactly(rules: Rules, function: Closure, *args: Any) -> Any:
    return guarded(function, {**exact_division(function.code), **rules}, *args)
