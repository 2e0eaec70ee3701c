"""What is done to a traced stage or loop body, once its shapes are known."""

from typing import Any

from onnx2jax.core.context import Setup
from onnx2jax.numerics.derivatives import guarded
from onnx2jax.numerics.division import exact_division
from onnx2jax.numerics.jaxprs import Closure
from onnx2jax.numerics.kernels import kernel_p, plainly


def finished(setup: Setup, function: Closure, *args: Any) -> Any:
    """Calls the function with true divisions, the chosen kernels and guarded derivatives."""
    kernels = {} if setup.optimise else {kernel_p: plainly}
    return guarded(function, {**exact_division(function.code), **kernels}, *args)
