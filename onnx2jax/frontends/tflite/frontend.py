"""TFLite files, as the rest of the package sees them."""

from onnx2jax.frontends.source import Frontend
from onnx2jax.frontends.tflite import builder, cutting, reader, reshaping, writer

TFLITE = Frontend(
    formats=("tflite",),
    runtime="ai_edge_litert",
    read_bytes=reader.read_bytes,
    read_text=lambda *_: None,
    read_object=lambda _: None,
    build=builder.build,
    write=writer.write,
    with_weights=reshaping.with_weights,
    with_shapes=reshaping.with_shapes,
    cut=cutting.cut,
)
