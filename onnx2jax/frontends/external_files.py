"""Reads the files that a model refers to: ONNX's external data, and TensorFlow's checkpoints."""

import mmap
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.buffers import aligned_buffer

LFS_MARK = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer; fetch the real file with `git lfs pull`"


class ExternalFiles:
    """The files under a model's folder. If the model is a link, its target's folder counts too."""

    def __init__(self, model: Path) -> None:
        self._roots = [_resolved(model.parent), _resolved(model).parent]
        self._roots += _hub_stores(self._roots[0])
        self._files: dict[str, Path] = {}
        self._bytes_read: Counter[Path] = Counter()

    def read(self, name: str, content: str, offset: int = 0, size: int | None = None) -> np.ndarray:
        """Some bytes of a file, by default all. `content` describes those bytes in errors."""
        subject = f"the file '{name}', which holds {content},"
        file = self._files[name] = self._files.get(name) or self._locate(name, subject)
        available = file.stat().st_size
        size = available if size is None else size
        with file.open("rb") as stream:
            if stream.read(len(LFS_MARK)) == LFS_MARK:
                raise ModelError(f"{subject} is {LFS_POINTER}")
            if min(offset, size) < 0 or offset + size > available:
                raise ModelError(
                    f"{subject} is too short: it has {available:,} bytes, and {size:,} are "
                    f"needed from {offset:,} on. Download it again"
                )
            # Overlapping tensors could otherwise fill the memory from a small file.
            self._bytes_read[file] += size
            if self._bytes_read[file] > 2 * available:
                raise ModelError(f"{subject} has fewer bytes than the tensors that overlap in it")
            data = aligned_buffer(size)
            stream.seek(offset)
            stream.readinto(data.data)
        return data

    def _locate(self, name: str, subject: str) -> Path:
        for root in self._roots if "\0" not in name else ():
            file = _resolved(root / name)
            if not any(map(file.is_relative_to, self._roots)):
                raise ModelError(f"{subject} is outside the model's folder, and so is not read")
            if os.path.isfile(file):
                return file
        raise ModelError(f"{subject} is missing. Put it in the model's folder")


def data_files_of(model: Path) -> set[str]:
    """The names of the files that an ONNX file has external data in, found without parsing it."""
    if not model.stat().st_size:
        return set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # An entry with the key "location", and the length of its value in one or two bytes.
        entries = re.finditer(rb"\n\x08location\x12([\x80-\xff]?)([\x00-\x7f])", data)
        sizes = {x.end(): ord(x[2]) * 128 + ord(x[1]) - 128 if x[1] else ord(x[2]) for x in entries}
        return {data[at : at + size].decode(errors="replace") for at, size in sizes.items()}


def _hub_stores(folder: Path) -> list[Path]:
    """For a folder of huggingface_hub's cache, the folders that its links may lead into."""
    repositories = (x.parent for x in folder.parents if x.name == "snapshots")
    return [
        store
        for repository in repositories
        if (repository.parent / "blobs" / ".huggingface-shared-blobs").exists()
        for store in (repository / "blobs", repository.parent / "blobs")
    ]


def _resolved(path: Path) -> Path:
    """The path without links. `Path.resolve` would raise on a loop of links."""
    return Path(os.path.realpath(path))
