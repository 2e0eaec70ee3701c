"""Writes a file whole or not at all, and no more readable than what it replaces."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from onnx2jax.errors import ModelError

_CAUSES = {
    errno.ENOENT: "its folder does not exist",
    errno.ENOSPC: "the disk is full (no space left on the device)",
    errno.EACCES: "permission is denied; the folder may be read-only",
    errno.EROFS: "the folder is on a read-only file system",
}


@contextmanager
def replacing(path: Path, like: Sequence[Path] = ()) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` once they are complete and on disk.

    They get the permissions that `path` and the files that they are `like` have in common.
    """
    draft = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        old = [file.stat() for file in (path, *like) if os.path.isfile(file)]
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if old:
                _share_permissions(draft, old)
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        cause = _CAUSES.get(error.errno or 0) or error.strerror or error
        raise ModelError(f"cannot write {path}: {cause}") from error


def _share_permissions(file: Path, old: Sequence[os.stat_result]) -> None:
    if file.stat().st_gid != old[0].st_gid:
        with suppress(PermissionError):
            os.chown(file, -1, old[0].st_gid)
    mode, group = 0o777, file.stat().st_gid
    for status in old:
        mode &= status.st_mode if status.st_gid == group else status.st_mode & ~stat.S_IRWXG
    file.chmod(mode)
