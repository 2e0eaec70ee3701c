"""ONNX models, as the rest of the package sees them."""

from onnx2jax.frontends.onnx import additions, building, reading, writing
from onnx2jax.frontends.source import Frontend

ONNX = Frontend(
    formats=("onnx",),
    runtime="onnxruntime",
    read_bytes=reading.read_bytes,
    read_object=reading.read_message,
    build=building.build,
    write=writing.write,
    with_additions=additions.with_additions,
)
