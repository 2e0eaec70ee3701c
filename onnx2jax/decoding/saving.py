"""Writes a language model's folder, whole or not at all."""

import glob
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from onnx2jax.decoding.configuration import CONFIGS
from onnx2jax.errors import InputError, listed
from onnx2jax.frontends.external_files import ExternalFiles
from onnx2jax.frontends.files import explained, write_together
from onnx2jax.model.model import Model

_DESCRIPTIONS = "*.json", "*.txt", "*.jinja", "*.model", "*.spm"


def save_folder(models: Mapping[Path, Model], source: Path, target: Path) -> None:
    """Writes each model to its file, with the configuration and tokenizer of the `source`."""
    if target.suffix == ".onnx" or target.is_file():
        raise InputError(f"a language model is saved as a folder, but {target} names a file")
    reader = ExternalFiles(source / CONFIGS[0])
    names = [x.name for pattern in _DESCRIPTIONS for x in source.glob(pattern) if x.is_file()]
    files = {name: [reader.read(name, "a part of the configuration")] for name in names}
    _refuse_other_models(target, [*map(Path, files), *models])
    near = target if target.is_dir() else target.parent
    with explained(target), tempfile.TemporaryDirectory(prefix=".", dir=near) as draft:
        for name, model in models.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            model.save(draft / name)
        for file in (x for x in Path(draft).rglob("*") if x.is_file()):
            files[file.relative_to(draft).as_posix()] = [np.memmap(file, mode="r")]
        old_data = [f"{x.parent.as_posix()}/{glob.escape(x.name)}.????????.data" for x in models]
        write_together(target, files, old_data)


def _refuse_other_models(target: Path, written: Collection[Path]) -> None:
    """Raises if files would stay that could be loaded in place of the new ones, or with them."""
    found = (x for pattern in ("*.onnx", "onnx/*.onnx", *CONFIGS) for x in target.glob(pattern))
    if stale := sorted(str(name) for x in found if (name := x.relative_to(target)) not in written):
        raise InputError(
            f"{target} holds {listed(stale)}, which would be loaded with the saved files or in "
            f"their place. Nothing was written; save to a new folder"
        )
