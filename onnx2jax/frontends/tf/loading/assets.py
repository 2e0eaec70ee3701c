"""Reads a SavedModel's files other than its checkpoint, for a source to keep as tensors."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.external_files import ExternalFiles
from onnx2jax.frontends.tf import protos
from onnx2jax.frontends.tf.parsing.operations import Ref, ref_of
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.graph.dtypes import STRING

FILE = "file:"
"""The prefix of the key of a file's bytes. The file's path in the model's folder follows."""

UNREAD = "unread:"
"""The prefix of the key of the reason why a file was not read, to raise if the file is needed."""

GRAPH_FILES = BINARY_GRAPH, TEXT_GRAPH = "saved_model.pb", "saved_model.pbtxt"
KERAS_METADATA = "keras_metadata.pb"  # tf_keras rebuilds its layers from this file.


def unread(name: str, reason: object) -> dict[str, np.ndarray]:
    return {UNREAD + name: np.array(str(reason), STRING)}


def declared(meta: Message) -> dict[Ref, str]:
    """For each tensor that TensorFlow feeds with the path of an asset, that path."""
    packed = meta.collection_def["saved_model_assets"].any_list.value
    assets = meta.asset_file_def or [protos.parse("AssetFileDef", x.value) for x in packed]
    return {ref_of(asset.tensor_info.name): f"assets/{asset.filename}" for asset in assets}


def read_all(saved: Message, model: Path) -> dict[str, np.ndarray]:
    """The assets beside the file `model`, whether or not a graph names them."""
    root, folder, files = model.parent, ExternalFiles(model), {}
    found = [path for name in ("assets", "assets.extra") for path in (root / name).rglob("*")]
    found.append(root / KERAS_METADATA)
    names = {path.relative_to(root).as_posix() for path in found if _has_content(path)}
    names |= {name for meta in saved.meta_graphs for name in declared(meta).values()}
    for name in sorted(names):
        try:
            if ".." in Path(name).parts:
                raise ModelError(f"the asset '{name}' is outside the model's folder of assets")
            if _has_content(root / name) or not (root / name).is_dir():
                files[FILE + name] = folder.read(name, "an asset")
        except (ModelError, OSError) as error:
            files |= unread(name, error)
    return files


def _has_content(path: Path) -> bool:
    """Whether `path` is a file, or a link to a folder, whose files `rglob` does not list."""
    return os.path.isfile(path) or (os.path.isdir(path) and os.path.islink(path))


def text_of(name: str, files: Mapping[str, np.ndarray]) -> str:
    if UNREAD + name in files:
        raise ValueError(files[UNREAD + name].item())
    if FILE + name not in files:
        raise ValueError(f"it reads '{name}', which is no asset in the folder of a SavedModel")
    return files[FILE + name].tobytes().decode()
