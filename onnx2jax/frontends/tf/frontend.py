"""TensorFlow models, as the rest of the package sees them."""

from pathlib import Path

from onnx2jax.errors import ModelError
from onnx2jax.frontends.source import Frontend, Source
from onnx2jax.frontends.tf import building, reading


def _refuse_to_write(source: Source, path: Path) -> None:
    raise ModelError(
        "only a model from an ONNX source can be saved. Store model.params with Orbax or "
        "numpy.savez and restore them with with_params, or export the model with jax.export"
    )


TENSORFLOW = Frontend(
    formats=("graph_def", "saved_model", "function"),
    runtime="tensorflow",
    read_bytes=reading.read_bytes,
    read_object=reading.read_live,
    build=building.build,
    write=_refuse_to_write,
)
