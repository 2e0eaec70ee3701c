"""Has Keras load its own files, which describe layers and hold no graph."""

import re
import tempfile
from pathlib import Path
from typing import Any

from onnx2jax.errors import ModelError, summary

# How a file starts, by the suffix that Keras expects. A zip archive names a file at byte 30.
_STARTS = {
    ".h5": re.compile(rb"\x89HDF"),
    ".keras": re.compile(rb"PK.{28}(metadata\.json|config\.json|model\.weights\.h5)", re.DOTALL),
}
_OLDEST = (3, 12)  # Safe mode does not cover .h5 files in all releases before it.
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
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        except Exception as error:  # Each layer may raise its own kind.
            raise ModelError(
                f"Keras cannot load this file in its safe mode: {summary(error)}. If you trust "
                f"the file, load it yourself, and convert the model or its export"
            ) from None
