"""Reads what an ONNX graph declares about its tensors."""

import dataclasses

import onnx
from onnx import ModelProto, TensorShapeProto, TypeProto
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from onnx2jax.frontends.onnx.tensors import dtype_of, stored_tensors
from onnx2jax.graph.graph import TensorSpec


def spec_of(name: str, declared: TypeProto) -> TensorSpec:
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return dataclasses.replace(spec_of(name, declared.optional_type.elem_type), optional=True)
    if kind == "sequence_type":
        return dataclasses.replace(spec_of(name, declared.sequence_type.elem_type), kind="sequence")
    if kind == "map_type":
        return TensorSpec(name, kind="map")
    tensor = declared.sparse_tensor_type if kind == "sparse_tensor_type" else declared.tensor_type
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(name, dtype, shape)


def _dimension(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?") else str(dim.dim_param)


def inferred_types(model: ModelProto, tensors: list) -> dict[str, TypeProto]:
    """The types that ONNX's inference finds for the main graph's inner tensors."""
    copy = ModelProto()
    copy.CopyFrom(model)
    # Inference reads small tensors, such as target shapes, whose bytes were taken out.
    for place, x in zip(stored_tensors(copy), tensors, strict=True):
        is_small = x is not None and x.size <= 64 and x.dtype.kind in "if"
        if is_small and isinstance(place, onnx.TensorProto):
            place.CopyFrom(onnx.numpy_helper.from_array(x, place.name))
    try:
        graph = infer_shapes(copy).graph
    except (InferenceError, ValidationError, ValueError, RuntimeError):
        return {}  # Inferred types are only hints: tracing finds the true ones.
    return {value.name: value.type for value in (*graph.value_info, *graph.output)}
