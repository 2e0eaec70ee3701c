"""Loads .keras and .h5 files through Keras, since they describe layers and hold no graph.

A layer that Keras 3 loads with another meaning than it was saved with is mended or refused.
"""

import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.external_files import ExternalFiles
from onnx2jax.frontends.locations import KERAS_WEIGHTS
from onnx2jax.frontends.tf import keras_2

# How a file starts, by the suffix that Keras expects. A zip archive names a file at byte 30.
_STARTS = {
    ".h5": re.compile(rb"\x89HDF"),
    ".keras": re.compile(rb"PK.{28}(metadata\.json|config\.json|model\.weights\.h5)", re.DOTALL),
}
_OLDEST = (3, 12)  # In some earlier releases of Keras, safe mode does not cover .h5 files.
_INSTALL = (
    "this is a Keras file, and reading it needs TensorFlow and Keras 3.12 or later; "
    "pip install 'onnx2jax[keras]', or convert the folder from model.export(path)"
)


class _Description(NamedTuple):
    """What a Keras file says about itself."""

    version: str
    backend: str
    config: Any

    @property
    def is_old(self) -> bool:
        return self.version.startswith(("1.", "2."))


def load(data: bytes, path: Path | None) -> Any:
    """The model in a .keras or .h5 file, or `None` for any other file.

    The weights of an unzipped .keras file stand for the folder that `path` has them in.
    """
    suffix = next((suffix for suffix, start in _STARTS.items() if start.match(data)), None)
    if suffix is None:
        return None
    try:
        import keras
    except ImportError:
        raise ModelError(_INSTALL) from None
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _OLDEST:
        raise ModelError(_INSTALL)
    if path and path.name == KERAS_WEIGHTS and path.with_name("config.json").is_file():
        data, suffix = _zipped(path), ".keras"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"model{suffix}")
        copy.write_bytes(data)
        description = _Description("", "", None)
        try:
            description = _description(copy)
            if description.is_old and description.config:
                keras_2.check(description.config, description.backend)
            if description.is_old and suffix == ".h5":
                _drop_idle_settings(copy, description.config)
            with warnings.catch_warnings():
                if description.is_old:  # Its masks are mended below.
                    warnings.filterwarnings("ignore", ".*does not support masking")
                model = keras.saving.load_model(copy, compile=False, safe_mode=True)
        except Exception as error:  # Each layer may raise its own kind.
            if description.is_old:
                raise ModelError(
                    f"this file is from Keras {description.version}, and Keras 3 cannot load it "
                    f"as it was: {summary(error)}. If you trust the file, load it with "
                    f"tf_keras.models.load_model, and convert that model"
                ) from None
            raise ModelError(
                f"Keras cannot load this file in its safe mode: {summary(error)}. If you trust "
                f"the file, load it yourself, and convert the model or its export"
            ) from None
    if suffix == ".h5":
        _check_axes(description.config)
    if description.is_old:
        keras_2.restore_meaning(keras, model)
    return model


def _zipped(weights: Path) -> bytes:
    """The .keras file that was unzipped to the folder of these weights."""
    folder, stream = ExternalFiles(weights), io.BytesIO()
    paths = weights.parent.glob("assets/**/*")
    assets = [x.relative_to(weights.parent).as_posix() for x in paths if x.is_file()]
    with zipfile.ZipFile(stream, "w") as archive:
        for name in ("metadata.json", "config.json", KERAS_WEIGHTS, *assets):
            archive.writestr(name, folder.read(name, "a part of the Keras model").data)
    return stream.getvalue()


def _description(path: Path) -> _Description:
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            about, config = (json.loads(archive.read(f"{x}.json")) for x in ("metadata", "config"))
        return _Description(str(about.get("keras_version")), "", config)
    import h5py

    with h5py.File(path) as file:
        texts = [file.attrs.get(x, "null") for x in ("keras_version", "backend", "model_config")]
    version, backend, config = (x.decode() if isinstance(x, bytes) else str(x) for x in texts)
    return _Description(version, backend, json.loads(config))


def _drop_idle_settings(path: Path, config: Any) -> None:
    """Rewrites an .h5 file without the settings that do nothing, and that Keras 3 rejects."""
    import h5py

    for kind, settings in list(_described_layers(config)):
        if settings.get("time_major") is False:
            del settings["time_major"]
        if re.search("Depthwise|Separable|Transpose", kind) and settings.get("groups") == 1:
            del settings["groups"]
        if kind.startswith("SpatialDropout"):  # Keras 3 takes neither for these layers.
            settings.pop("noise_shape", None)
            settings.pop("trainable", None)
        if re.search("Depthwise|Separable", kind):
            for name in ("kernel_initializer", "kernel_regularizer", "kernel_constraint"):
                settings.pop(name, None)
    if config:
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = json.dumps(config)


def _check_axes(config: Any) -> None:
    """Refuses a layer with several axes, which Keras 3 does not read from an .h5 file."""
    for kind, settings in _described_layers(config):
        if isinstance(axes := settings.get("axis"), dict):  # Keras stores a tuple as a dict.
            axes = axes.get("items")
        if isinstance(axes, list) and len(axes) > 1:
            raise ModelError(
                f"Keras 3 ignores the axes {axes} of the {kind} layer in an .h5 file. Convert the "
                f"model as it is in memory, or as tf_keras loads it"
            )


def _described_layers(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(config, dict) and isinstance(config.get("config"), dict):
        yield str(config.get("class_name")), config["config"]
    if isinstance(config, dict | list):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _described_layers(part)
