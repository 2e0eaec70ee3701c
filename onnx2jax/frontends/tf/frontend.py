"""TensorFlow models, as the rest of the package sees them."""

import dataclasses

from onnx2jax.frontends.source import Frontend
from onnx2jax.frontends.tf import builder, reader, writer

TENSORFLOW = Frontend(
    formats=("graph_def", "saved_model", "function"),
    runtime="tensorflow",
    read_bytes=reader.read_bytes,
    read_text=reader.read_text,
    read_object=reader.read_live,
    build=builder.build,
    write=writer.write,
)

KERAS_IN_TRAINING = dataclasses.replace(
    TENSORFLOW,
    read_bytes=reader.read_for_training,
    read_text=lambda *_: None,
    read_object=reader.read_for_training,
)
