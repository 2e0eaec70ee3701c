"""TensorFlow models, as the rest of the package sees them."""

import dataclasses

from onnx2jax.frontends.source import Frontend
from onnx2jax.frontends.tf import building, reading, writing

TENSORFLOW = Frontend(
    formats=("graph_def", "saved_model", "function"),
    runtime="tensorflow",
    read_bytes=reading.read_bytes,
    read_object=reading.read_live,
    build=building.build,
    write=writing.write,
)

KERAS_IN_TRAINING = dataclasses.replace(
    TENSORFLOW, read_bytes=reading.read_for_training, read_object=reading.read_for_training
)
