"""TFLite files, as the rest of the package sees them."""

from onnx2jax.frontends.source import Frontend
from onnx2jax.frontends.tflite import building, reading, writing

TFLITE = Frontend(
    formats=("tflite",),
    runtime="ai_edge_litert",
    read_bytes=reading.read_bytes,
    read_object=lambda _: None,
    build=building.build,
    write=writing.write,
)
