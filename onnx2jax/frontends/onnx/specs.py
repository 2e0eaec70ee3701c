"""Reads what an ONNX graph declares about its tensors."""

import dataclasses

import onnx
from onnx import ModelProto, TensorShapeProto, TypeProto, ValueInfoProto, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from onnx2jax.errors import ModelError
from onnx2jax.frontends.onnx.tensors import code_of, dtype_of, stored_tensors
from onnx2jax.graph.graph import Shape, TensorSpec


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


def declaration(spec: TensorSpec, old: ValueInfoProto | None) -> ValueInfoProto:
    """What a file declares for a spec. All but the shape is as in an `old` one that has a type."""
    value = ValueInfoProto(name=spec.name)
    if old is not None and spec_of(spec.name, old.type) != TensorSpec(spec.name):
        value.CopyFrom(old)
    elif spec.dtype is None:
        raise ModelError(
            f"the type of '{spec.name}' cannot be inferred. Nothing was written; declare it in "
            f"the source's value_info"
        )
    else:
        kind = helper.make_tensor_type_proto(code_of(spec.dtype), None)
        is_list = spec.kind == "sequence"
        value.type.CopyFrom(helper.make_sequence_type_proto(kind) if is_list else kind)
    declare_shape(value, spec.shape)
    return value


def declare_shape(value: ValueInfoProto, shape: Shape | None) -> None:
    """Sets the shape of a tensor, or of those in a sequence or an optional."""
    declared = value.type
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        declared = getattr(declared, kind).elem_type
    if kind == "tensor_type":
        declared.CopyFrom(helper.make_tensor_type_proto(declared.tensor_type.elem_type, shape))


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
