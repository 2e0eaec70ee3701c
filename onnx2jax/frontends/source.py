"""`Source`, a model as it was read, and `Frontend`, the interface of a model format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.graph.dense_sites import Addition, Repetition
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Shape

Arrays = Mapping[str, np.ndarray]

Redeclare = Callable[[str | None, Shape], Shape]
"""From a tensor's name, or `None` outside the main graph, and its declared shape to a new shape."""


@dataclass(frozen=True, eq=False)
class Source:
    """All that a frontend needs to build a model's graph, or to write the model back.

    Pickles hold these fields, so a frontend keeps reading every `format` and key it ever wrote.
    """

    format: str  # "onnx", "graph_def", "saved_model", "function" or "tflite"
    data: bytes  # The format's own message, less the contents of `tensors`.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Frontend:
    """The functions through which the rest of the package handles one kind of model."""

    formats: tuple[str, ...]
    runtime: str  # The package that such models usually run in.
    # The readers give `None` for another frontend's model. The path locates a model's other files.
    # The frontend that takes a file may release the view of its bytes, and so free them.
    read_bytes: Callable[[memoryview, Path | None], Source | None]
    # Raises `SyntaxError` for text that is meant for this frontend, and does not parse.
    read_text: Callable[[str, Path | None], Source | None]
    read_object: Callable[[Any], Source | None]
    # Takes a source, `signature=`, the user's `rules=`, and whether to infer inner tensors' types.
    build: Callable[[Source, str | None, Any, bool], Graph]
    write: Callable[[Source, Path], None]
    # Gives the source with nodes for its adapters. Takes the source, the user's `rules=`, and a
    # function that lists the adapters of a graph.
    with_additions: (
        Callable[[Source, Any, Callable[[Graph], Iterable[Addition | Repetition]]], Source] | None
    ) = None
    # Gives one source for a language model's first and later decoders.
    merged: Callable[[Source, Source], Source] | None = None
    # These three give a changed source, and first take a source and `signature=`.
    # Then the user's `rules=`, and arrays of any shape by the names of the graph's weights.
    with_weights: Callable[[Source, str | None, Any, Arrays], Source] | None = None
    with_shapes: Callable[[Source, str | None, Redeclare], Source] | None = None
    # Then the user's `rules=`, the part of the graph that is to stay, and the fixed inputs.
    cut: Callable[[Source, str | None, Any, Graph, Arrays], Source] | None = None
    # Gives the graph as it runs in training, or in inference.
    in_mode: Callable[[Source, Graph, bool], Graph] | None = None


def bytes_of(content: memoryview) -> bytes:
    """The bytes that `Frontend.read_bytes` gets a view of, without a copy."""
    return cast(bytes, content.obj)


def refuse_floats_for_codes(name: str, new: np.ndarray, old: np.ndarray) -> None:
    if is_float(new) and not is_float(old):
        raise InputError(
            f"weights['{name}'] holds floats, but the file stores {old.dtype}. Give integers, with "
            f"their scales if they are quantised, or convert the model's float version"
        )


def refuse_signature(signature: str | None) -> None:
    if signature is not None:
        raise InputError("signature= applies only to a TensorFlow SavedModel or a TFLite file")
