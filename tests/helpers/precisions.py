"""Reads the precision that a function's products ask for, and rounds them as accelerators do."""

import jax
from jax import lax

from onnx2jax.jax_support.kernel import kernel_p, plainly
from onnx2jax.transforms.jaxprs import Closure, bind, bind_through, trace

TF32, BFLOAT16 = 10, 7
"""The bits of mantissa that a GPU and a TPU keep of a float32 factor by default."""


def with_rounded_factors(function, mantissa):
    """The function as on a device that rounds the factors of products of default precision."""

    def product(eqn, *factors):
        if eqn.params["precision"] is None and factors[0].dtype == "float32":
            factors = [lax.reduce_precision(x, 8, mantissa) for x in factors]
        return bind(eqn, *factors)

    def apply(eqn, *args):
        if eqn.primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
            return product(eqn, *args)
        if eqn.primitive is kernel_p:
            return run(trace(lambda: plainly(eqn, *args)))
        if eqn.primitive.name == "custom_jvp_call":
            return run(Closure.of(eqn.params["call_jaxpr"]), *args)
        return bind_through(run, eqn, *args)

    def run(closure, *args):
        results = closure.code.run([*closure.captured, *jax.tree.leaves(args)], apply)
        return jax.tree.unflatten(closure.code.structure, results)

    def rounded(*args):
        closure = trace(function, *args)
        with jax.enable_x64(True):
            return run(closure, *args)

    return jax.jit(rounded)


def product_precisions(function, *args):
    """Whether each product in the lowering for CUDA is of the highest precision."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = ("stablehlo.dot_general", "stablehlo.convolution")
    return ["HIGHEST" in line for line in text.splitlines() if any(p in line for p in products)]
