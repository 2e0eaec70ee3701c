"""Reads the precision that a function's products ask for, and rounds them as accelerators do."""

import jax
from jax import lax

from onnx2jax.jax_support.equations import bind
from onnx2jax.jax_support.kernel import kernel_p, plainly
from onnx2jax.transforms.jaxprs import trace

TF32, BFLOAT16 = 10, 7
"""The bits of mantissa that a GPU and a TPU keep of a float32 factor by default."""


def with_rounded_factors(function, mantissa):
    """The function as on a device that rounds the factors of products of default precision."""

    def product(eqn, *factors):
        if eqn.params["precision"] is None and factors[0].dtype == "float32":
            factors = [lax.reduce_precision(x, 8, mantissa) for x in factors]
        return bind(eqn, *factors)

    def kernel(eqn, *args):
        return trace(lambda: plainly(eqn, *args))(rules=rules)

    rules = {lax.dot_general_p: product, lax.conv_general_dilated_p: product, kernel_p: kernel}

    def rounded(*args):
        closure = trace(function, *args)
        with jax.enable_x64(True):
            return closure(*args, rules=rules)

    return jax.jit(rounded)


def product_precisions(function, *args):
    """Whether each product in the lowering for CUDA is of the highest precision."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = ("stablehlo.dot_general", "stablehlo.convolution")
    return ["HIGHEST" in line for line in text.splitlines() if any(p in line for p in products)]
