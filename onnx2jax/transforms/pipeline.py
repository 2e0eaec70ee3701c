"""The transformations that a traced stage or loop body goes through, in their order."""

from functools import partial
from typing import Any

from jax import lax

from onnx2jax.jax_support.kernel import kernel_p, plainly
from onnx2jax.transforms.division import exact_division
from onnx2jax.transforms.jaxprs import Closure, Rules, bind_through
from onnx2jax.transforms.long_attention import with_attention_kernels
from onnx2jax.transforms.remat import rematerialised
from onnx2jax.transforms.safe_gradients import guarded


def finished(function: Closure, *args: Any, optimise: bool, remat: bool) -> Any:
    """Calls the function with the chosen kernels, true divisions and guarded derivatives."""
    rules: Rules = {} if optimise else {kernel_p: plainly}
    function = with_attention_kernels(function, _of_block) if optimise else function
    rules = {**exact_division(function.code), **rules}
    if not remat:
        return guarded(function, rules, *args)

    def of_piece(piece: Closure, *inputs: Any) -> Any:
        return guarded(piece, {**rules, **inner}, *inputs, whole=function.code)

    of_body = partial(bind_through, lambda body, *inputs: rematerialised(body, of_piece, *inputs))
    inner: Rules = dict.fromkeys([lax.cond_p, lax.scan_p], of_body)
    return rematerialised(function, of_piece, *args)


def _of_block(function: Closure, *args: Any) -> Any:
    return guarded(function, exact_division(function.code), *args)
