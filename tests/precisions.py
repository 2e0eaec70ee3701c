"""Reads the precision that a function's products ask of a GPU."""

import jax


def product_precisions(function, *args):
    """Whether each product in the lowering for CUDA is of the highest precision."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = ("stablehlo.dot_general", "stablehlo.convolution")
    return ["HIGHEST" in line for line in text.splitlines() if any(p in line for p in products)]
