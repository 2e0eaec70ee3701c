"""Loads .keras and .h5 files through Keras, since they describe layers and hold no graph."""

import json
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from onnx2jax.errors import ModelError, summary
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


def load(data: bytes) -> Any:
    """The model in a .keras or .h5 file, or `None` for any other file."""
    suffix = next((suffix for suffix, start in _STARTS.items() if start.match(data)), None)
    if suffix is None:
        return None
    try:
        import keras
    except ImportError:
        raise ModelError(_INSTALL) from None
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _OLDEST:
        raise ModelError(_INSTALL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{suffix}")
        path.write_bytes(data)
        description = keras_2.Description("", "", None)
        try:
            description = _description(path)
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
        except Exception as error:  # Each layer may raise its own kind.
            advice = "load it yourself, and convert the model or its export"
            raise ModelError(
                f"Keras cannot load this file in its safe mode: {summary(error)}. If you trust "
                f"the file, {keras_2.ADVICE if description.is_old else advice}"
            ) from None
    if suffix == ".h5":
        keras_2.check_axes(description.config)
    if description.is_old:
        keras_2.restore_meaning(keras, model, description)
    return model


def _description(path: Path) -> keras_2.Description:
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            about, config = (json.loads(archive.read(f"{x}.json")) for x in ("metadata", "config"))
        return keras_2.Description(str(about.get("keras_version")), "", config)
    import h5py

    with h5py.File(path) as file:
        texts = [file.attrs.get(x, "null") for x in ("keras_version", "backend", "model_config")]
    version, backend, config = (x.decode() if isinstance(x, bytes) else str(x) for x in texts)
    return keras_2.Description(version, backend, json.loads(config))
