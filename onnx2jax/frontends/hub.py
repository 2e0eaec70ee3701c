"""Lists and downloads the files of a repository on the Hugging Face Hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from onnx2jax.errors import ModelError, needing_extra, summary

SCHEME = "hf://"


class Repository:
    """The repository that an `hf://` path leads into, at one commit. `inside` is the path's rest.

    The cache, the progress bars, the token and offline mode are those of huggingface_hub.
    """

    def __init__(self, address: str) -> None:
        with needing_extra("hub", f"a path that starts with {SCHEME}"):
            from huggingface_hub import parse_hf_uri, resolve_revision
        with _explained():
            uri = parse_hf_uri(address.rstrip("/"))
            self._which: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type}
            self._which["revision"] = resolve_revision(**self._which, revision=uri.revision)
            names, self.is_listed = self._names()
        self.files = list(map(PurePosixPath, names))
        self.inside = PurePosixPath(uri.path_in_repo)

    def download(self, files: Iterable[PurePosixPath]) -> Path:
        """The folder of the cache that holds the repository, now with these files in it."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(str(file)) for file in files]
        with _explained():
            with suppress(FileNotFoundError):  # This shows no progress bar if all are there.
                root = snapshot_download(
                    **self._which, allow_patterns=patterns, local_files_only=True
                )
                if all(any(Path(root).glob(pattern)) for pattern in patterns):
                    return Path(root)
            return Path(snapshot_download(**self._which, allow_patterns=patterns))

    def _names(self) -> tuple[list[str], bool]:
        """The commit's files, and True. Without the Hub or its list, those in the cache."""
        from huggingface_hub import errors, get_cached_repo_tree, list_repo_files, snapshot_download

        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(**self._which)], True
        try:
            return list_repo_files(**self._which), True
        except Exception:
            with suppress(FileNotFoundError):
                root = Path(snapshot_download(**self._which, local_files_only=True))
                files = (x.relative_to(root) for x in root.rglob("*") if x.is_file())
                return [file.as_posix() for file in files], False
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of the library and of its client share no base class.
        raise ModelError(f"cannot get it from the Hub: {summary(error)}") from error
