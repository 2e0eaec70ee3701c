"""Turns a file's float16 weights into float32 ones, where tuning has outgrown float16."""

from collections.abc import Collection

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import tensors
from onnx2jax.frontends.tflite.editor import Editor
from onnx2jax.frontends.tflite.schema import Subgraph


def fits(x: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(x, x.astype(np.float16), equal_nan=True)


def widen(editor: Editor, number: int, subgraph: Subgraph, keys: Collection[str]) -> None:
    """Declares the constants with these keys float32, and drops their DEQUANTIZE operators."""
    wide = {i: i for i, x in enumerate(subgraph.tensors) if tensors.key_of(x) in keys}
    dropped: dict[int, int] = {}
    for at, operator in enumerate(subgraph.operators):
        for position, index in enumerate(operator.inputs):
            if index in dropped:
                editor.set_input(number, at, position, dropped[index])
            elif index in wide and operator.op == "DENSIFY":
                wide |= dict.fromkeys(operator.outputs, wide[index])
            elif index in wide and operator.op == "DEQUANTIZE":
                dropped |= dict.fromkeys(operator.outputs, index)
                editor.drop_operator(number, at)
            elif index in wide:
                raise _refusal(subgraph, wide[index], f"{operator.op} reads")
    for index in subgraph.outputs:
        if (source := dropped.get(index, index)) in wide:
            raise _refusal(subgraph, wide[source], "the file returns")
    for index in wide:
        editor.set_float32(number, index)


def _refusal(subgraph: Subgraph, index: int, use: str) -> ModelError:
    return ModelError(
        f"{use} the weight '{subgraph.tensors[index].name}' from float16, which cannot hold its "
        f"new values. Nothing was written; round it with w.astype('float16') first"
    )
