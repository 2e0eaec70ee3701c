"""Reads and writes the arrays of the command line: .npy and .npz files, and JSON."""

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.frontends.files import replacing
from onnx2jax.graph.static import is_host_only


def read(files: Sequence[str], inputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Reads `FILE` and `NAME=FILE` items. Arrays with no name go to the other `inputs` in order."""
    items = [item for file in files for item in _read_one(file).items()]
    named = {name: x for name, x in items if not _is_unnamed(name)}
    unnamed = [x for name, x in items if _is_unnamed(name)]
    free = [name for name in inputs if name not in named]
    if len(named) + len(unnamed) < len(items) or len(unnamed) > len(free):
        raise InputError(f"got {len(items)} arrays; give one for each of the inputs {list(inputs)}")
    return named | dict(zip(free, unnamed, strict=False))


def _is_unnamed(name: str) -> bool:
    return not name or bool(re.fullmatch(r"arr_\d+", name))  # As `np.savez` calls such arrays.


def _read_one(item: str) -> dict[str, np.ndarray]:
    name, _, file = ("", "", item) if Path(item).exists() else item.rpartition("=")
    try:
        with open(file, "rb") as stream:
            loaded = np.load(stream)
            return {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{file} is no .npy or .npz file of numbers or text") from None


def flattened(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A model's outputs as plain arrays. Each item of a sequence or map gets a name of its own."""

    def plain(x: Any) -> np.ndarray:
        return np.array(x.tolist(), str) if is_host_only(x) else np.asarray(x)

    return {
        name + jax.tree_util.keystr(path): plain(x)
        for name, output in outputs.items()
        for path, x in jax.tree.leaves_with_path(output)
    }


def write(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise InputError(f"a .npy file holds one array, not {len(arrays)}; write an .npz file")
    with replacing(path) as stream:
        if path.suffix.lower() == ".npy":
            np.save(stream, next(iter(arrays.values())))
            return
        # `np.savez` takes names as keywords, and would mistake an output called "file" for its own.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, x in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, x)


def as_json(x: np.ndarray) -> Any:
    """The array as nested lists, with text for the complex and non-finite numbers JSON lacks."""

    def plain(item: Any) -> Any:
        is_infinite = isinstance(item, float) and not math.isfinite(item)
        return str(item) if is_infinite or isinstance(item, complex) else item

    return jax.tree.map(plain, x.tolist())
