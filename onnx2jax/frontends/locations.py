"""Finds the file of a model, from a path that names a file or a folder, on disk or on the Hub."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from onnx2jax.errors import ModelError, listed, nearest
from onnx2jax.frontends.external_files import data_files_of
from onnx2jax.frontends.hub import SCHEME, Repository

SAVED_MODELS = "saved_model.pb", "saved_model.pbtxt"
KERAS_WEIGHTS = "model.weights.h5"  # With config.json, it is an unzipped .keras file.

_BESIDE_SAVED_MODEL = "variables", "assets", "assets.extra", "keras_metadata.pb"
_SUFFIXES = ".onnx", ".tflite", ".keras"
_WEAK_SUFFIXES = ".pb", ".h5"  # Files of sample inputs and of bare weights have these too.
_SITE = "https://huggingface.co/"
_OFFLINE = "the Hub is out of reach or HF_HUB_OFFLINE is set"
_DEPTH = 3
_MOST_LISTED = 20


class Location:
    """A file or a folder, on disk or on the Hub. On the Hub, paths start at the repository."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        text = os.fspath(source)
        # `Path` has made one slash of the two.
        address = re.sub("^hf:/+", SCHEME, text) if text.startswith("hf:/") else None
        self._hub = Repository(address) if address else None
        local = Path(text).absolute() if os.path.lexists(text) else Path(text)
        self.path = self._hub.inside if self._hub else PurePosixPath(local.as_posix())
        self.is_folder = bool(self.files(self.path)) if self._hub else os.path.isdir(text)
        if self._hub and not self.is_folder and self.path not in self._hub.files:
            like = nearest(self.path, map(str, self._hub.files))
            place = "the repository" if self._hub.is_listed else f"{_OFFLINE}, and the cache"
            raise ModelError(f"{place} has no such file or folder; the nearest are {like}")
        if not self._hub and not os.path.lexists(text) and _is_like_hub_name(text):
            name = re.sub("/(blob|resolve|tree)/", "@", text.removeprefix(_SITE), count=1)
            raise ModelError(
                f"there is no such file or folder. For a model on the Hugging Face Hub, "
                f"write {SCHEME}{name}"
            )

    def files(self, folder: PurePosixPath, depth: int = _DEPTH) -> list[PurePosixPath]:
        """The files in a folder and in those below it, to that depth. Hidden ones are left out."""
        if self._hub:
            found = [file for file in self._hub.files if folder in file.parents]
        else:
            paths = (x for n in range(depth) for x in Path(folder).glob("[!.]*/" * n + "[!.]*"))
            found = [PurePosixPath(path.as_posix()) for path in paths if os.path.isfile(path)]
        return sorted(file for file in found if len(file.parts) - len(folder.parts) <= depth)

    def fetch(self, files: Sequence[PurePosixPath]) -> list[Path]:
        """The files' paths on disk. From the Hub, the files that hold their data come along."""
        if self._hub is None or not files:
            return list(map(Path, files))
        root = self._hub.download(files)
        data = [x for file in files for x in _data_of(file, root, self._hub.files)]
        if data:
            self._hub.download(data)
        if missing := [file for file in (*files, *data) if not (root / file).is_file()]:
            raise ModelError(f"{_OFFLINE}, and '{missing[0]}' is not in the cache")
        return [root / file for file in files]

    def model(self) -> PurePosixPath:
        """The file that the path names, or that of the only model in the folder."""
        if not self.is_folder:
            return self.path
        for name in SAVED_MODELS:
            if self.path / name in self.files(self.path, 1):
                return self.path / name
        files = self.files(self.path)
        models = [x for x in files if x.suffix.lower() in _SUFFIXES or x.name in SAVED_MODELS]
        others = (x for x in files if x.name not in ("fingerprint.pb", *_BESIDE_SAVED_MODEL))
        models = models or [x for x in others if x.suffix.lower() in _WEAK_SUFFIXES]
        return self.only(models, "model")

    def only(self, files: Iterable[PurePosixPath], kind: str) -> PurePosixPath:
        """The one file among those in the folder. An error lists several, or tells of none."""
        names = [str(file.relative_to(self.path)) for file in files]
        if len(names) > 1:
            raise ModelError(
                f"this folder has {len(names)} {kind}s. Choose one by adding its file to the "
                f"path: {listed(names, _MOST_LISTED)}"
            )
        if names:
            return self.path / names[0]
        if any(x.suffix in (".safetensors", ".bin", ".pt") for x in self.files(self.path, 1)):
            raise ModelError(
                "this folder has only weights, which hold no graph. Export the model, as with "
                "`optimum-cli export onnx`, or use a repository that has .onnx files"
            )
        raise ModelError(
            f"this folder has no {kind}: no {', '.join(_SUFFIXES)} file and no {SAVED_MODELS[0]}"
        )


def model_file(source: str | os.PathLike[str]) -> Path:
    """The file on disk for the path of a model. Only an `hf://` path reaches the network."""
    location = Location(source)
    return location.fetch([location.model()])[0]


def _data_of(
    model: PurePosixPath, root: Path, files: Sequence[PurePosixPath]
) -> list[PurePosixPath]:
    """Those of a repository's `files` that a model reads."""
    if model.name in SAVED_MODELS:
        wanted = {model.parent / name for name in _BESIDE_SAVED_MODEL}
    elif model.name == KERAS_WEIGHTS:
        wanted = {model.parent / name for name in ("config.json", "metadata.json", "assets")}
    elif model.suffix.lower() == ".onnx" and (root / model).is_file():
        wanted = {model.parent / name for name in data_files_of(root / model)}
    else:
        return []
    return [file for file in files if wanted.intersection([file, *file.parents])]


def _is_like_hub_name(text: str) -> bool:
    """Whether a missing path is `owner/name`, with no folder `owner`, or a model's page."""
    name = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)([@/].*)?", text.removeprefix(_SITE))
    return name is not None and not os.path.lexists(name[1]) and not name[2].endswith(_SUFFIXES)
