"""What is done to a traced stage or loop body, once its shapes are known."""

from functools import partial
from typing import Any

from jax import lax

from onnx2jax.core.context import Setup
from onnx2jax.numerics.derivatives import guarded
from onnx2jax.numerics.division import exact_division
from onnx2jax.numerics.jaxprs import Closure, Rules, bind_through
from onnx2jax.numerics.kernels import kernel_p, plainly
from onnx2jax.numerics.long_attention import with_attention_kernels
from onnx2jax.numerics.remat import rematerialised


def finished(setup: Setup, function: Closure, *args: Any) -> Any:
    """Calls the function with the chosen kernels, true divisions and guarded derivatives."""
    rules: Rules = {} if setup.optimise else {kernel_p: plainly}
    function = with_attention_kernels(function, _of_block) if setup.optimise else function
    rules = {**exact_division(function.code), **rules}
    if not setup.remat:
        return guarded(function, rules, *args)

    def of_piece(piece: Closure, *inputs: Any) -> Any:
        return guarded(piece, {**rules, **inner}, *inputs, whole=function.code)

    of_body = partial(bind_through, lambda body, *inputs: rematerialised(body, of_piece, *inputs))
    inner: Rules = dict.fromkeys([lax.cond_p, lax.scan_p], of_body)
    return rematerialised(function, of_piece, *args)


def _of_block(function: Closure, *args: Any) -> Any:
    return guarded(function, exact_division(function.code), *args)
