"""ONNX models, as the rest of the package sees them."""

from onnx2jax.frontends.onnx import (
    adapter_nodes,
    builder,
    cutting,
    merging,
    reader,
    reshaping,
    training,
    writer,
)
from onnx2jax.frontends.source import Frontend

ONNX = Frontend(
    formats=("onnx",),
    runtime="onnxruntime",
    read_bytes=reader.read_bytes,
    read_text=reader.read_text,
    read_object=reader.read_message,
    build=builder.build,
    write=writer.write,
    with_additions=adapter_nodes.with_additions,
    merged=merging.merged,
    with_weights=reshaping.with_weights,
    with_shapes=reshaping.with_shapes,
    cut=cutting.cut,
    in_mode=training.in_mode,
)
