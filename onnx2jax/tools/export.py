"""Exports a model with `jax.export`, with its free dimensions symbolic."""

import re
from collections.abc import Sequence

import jax
import numpy as np

from onnx2jax.errors import InputError, summary
from onnx2jax.graph.dtypes import STRING, canonical
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.model.model import Model

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    model: Model, platforms: Sequence[str], constraints: Sequence[str], seed: int
) -> jax.export.Exported:
    """The model as an exported function that holds the weights, and takes inputs by position."""
    if unknown := [name for name in platforms if name not in PLATFORMS]:
        raise InputError(f"there is no platform {unknown[0]}; choose among {', '.join(PLATFORMS)}")
    try:
        scope = jax.export.SymbolicScope(constraints)
    except (ValueError, AssertionError) as error:
        raise InputError(f"cannot use the constraints: {summary(error)}") from None
    types = [_symbolic_type(spec, index, scope) for index, spec in enumerate(model.inputs)]
    function = jax.jit(lambda *inputs: model(*inputs, rng=jax.random.key(seed)))
    try:
        return jax.export.export(function, platforms=platforms)(*types)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"cannot export for {', '.join(platforms)}: {summary(error)}") from error


def _symbolic_type(
    spec: TensorSpec, index: int, scope: jax.export.SymbolicScope
) -> jax.ShapeDtypeStruct:
    if spec.kind != "tensor" or spec.dtype is None or spec.dtype == STRING or spec.shape is None:
        raise InputError(f"an exported input is a numeric tensor of known rank, unlike {spec}")

    def symbol(axis: int, dim: int | str | None) -> str:
        if dim is None:
            return "batch" if axis == 0 else f"input{index}_axis{axis}"
        return str(dim) if isinstance(dim, int) else re.sub(r"\W|^(?=\d)", "_", dim, flags=re.ASCII)

    text = ", ".join(symbol(axis, dim) for axis, dim in enumerate(spec.shape))
    shape = jax.export.symbolic_shape(text, scope=scope) if text else ()
    return jax.ShapeDtypeStruct(shape, canonical(np.dtype(spec.dtype)))
