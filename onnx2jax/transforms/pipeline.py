"""The transformations that a traced stage or loop body goes through, in their order."""

from functools import partial
from typing import Any

from jax import lax

from onnx2jax.jax_support.kernel import kernel_p, plainly
from onnx2jax.transforms import rolling  # noqa: F401  It registers a lowering.
from onnx2jax.transforms.division import exact_division
from onnx2jax.transforms.jaxprs import Closure, Code, Rules, bind_through
from onnx2jax.transforms.long_attention import with_attention_kernels
from onnx2jax.transforms.remat import rematerialised
from onnx2jax.transforms.repetition import (
    derived_expanded,
    has_repetitions,
    inlined,
    scanned_if_small,
)
from onnx2jax.transforms.safe_gradients import guarded
from onnx2jax.transforms.thin_products import thin_kernels
from onnx2jax.transforms.vector_products import with_vector_kernels


def finished(function: Closure, *args: Any, optimise: bool, remat: bool) -> Any:
    """Calls the function with the chosen kernels, true divisions and guarded derivatives."""
    if optimise:
        function = with_vector_kernels(with_attention_kernels(function, _of_block))
    if not has_repetitions(function.code):
        return _guarded(function, *args, optimise=optimise, remat=remat)

    def as_repetitions(function: Closure, *args: Any) -> Any:
        return function(*args, rules=_rules(function.code, optimise))

    # A checkpoint around a scan would compute each block a third time.
    derived = partial(_guarded, optimise=optimise, remat=remat)
    return derived_expanded(
        as_repetitions, derived, inlined if remat else scanned_if_small, function, *args
    )


def _rules(code: Code, optimise: bool) -> Rules:
    return {**exact_division(code), **(thin_kernels(code) if optimise else {kernel_p: plainly})}


def _guarded(function: Closure, *args: Any, optimise: bool, remat: bool) -> Any:
    rules = _rules(function.code, optimise)
    if not remat:
        return guarded(function, rules, *args)

    def of_piece(piece: Closure, *inputs: Any) -> Any:
        return guarded(piece, {**rules, **inner}, *inputs, whole=function.code)

    of_body = partial(bind_through, lambda body, *inputs: rematerialised(body, of_piece, *inputs))
    inner: Rules = dict.fromkeys([lax.cond_p, lax.scan_p], of_body)
    return rematerialised(function, of_piece, *args)


def _of_block(function: Closure, *args: Any) -> Any:
    return guarded(function, exact_division(function.code), *args)
