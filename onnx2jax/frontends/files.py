"""Writes files whole or not at all, with no wider permissions than the files they replace."""

import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from onnx2jax.errors import ModelError
from onnx2jax.frontends.drafts import Settle, drafting

_CAUSES = {
    errno.ENOENT: "its folder does not exist",
    errno.EEXIST: "a file is in the way of the folder",
    errno.ENOSPC: "the disk is full (no space left on the device)",
    errno.EACCES: "permission is denied; the folder may be read-only",
    errno.EROFS: "the folder is on a read-only file system",
}


@contextmanager
def replacing(
    path: Path, like: Sequence[Path] = (), settle: Settle | None = None, note: Any = None
) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` once they are complete and on disk.

    The new file gets the permissions that `path` and the `like` files have in common.
    `settle` and `note` are passed to `drafting`.
    """
    with explained(path), drafting(path.parent, path.name, settle, note) as draft:
        with creating(draft, (path, *like)) as stream:
            yield stream
        draft.replace(path)


def write_together(
    folder: Path, files: Mapping[str, Sequence[Any]], obsolete: Sequence[str]
) -> None:
    """Writes each file from its pieces, and removes other files that match an `obsolete` pattern.

    At any moment, a reader finds either all the old files or all the new ones. If there are no old
    ones, the files appear in the order given. The rest of the folder is left alone.
    """
    is_new = not folder.exists()
    with explained(folder):
        folder.mkdir(exist_ok=True)
        try:
            with drafting(folder, "", _replace_links) as work:
                names = _affected(folder, files, obsolete)
                old = {name: folder / name for name in names if (folder / name).exists()}
                for name, pieces in files.items():
                    with creating(_with_parents(work / "new" / name), old.values()) as stream:
                        stream.writelines(pieces)
                if old:
                    _switch(folder, work, names, old)
                else:
                    _move(work / "new", folder, names)
        except BaseException:
            if is_new:
                _discard(folder, list(files))
            raise


def _affected(folder: Path, files: Collection[str], obsolete: Sequence[str]) -> list[str]:
    """The names of the files that a save writes or removes."""
    matches = (path for x in obsolete for path in (folder / x).parent.glob(Path(x).name))
    names = list(dict.fromkeys([*files, *(p.relative_to(folder).as_posix() for p in matches)]))
    for name in names:
        if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
            raise ModelError(f"cannot write {folder / name}: a link leads out of the folder")
    return names


def _discard(folder: Path, names: Sequence[str]) -> None:
    """Removes a new folder, unless the save got as far as its last file."""
    if not (folder / names[-1]).exists():
        shutil.rmtree(folder, ignore_errors=True)


def _switch(folder: Path, work: Path, names: Sequence[str], old: Mapping[str, Path]) -> None:
    """Replaces the old files by links to the new ones, all at one moment.

    No rename replaces several files. So each file first becomes a link that leads through `current`
    to its old contents, and then `current` is pointed at the new contents.
    """
    current = work / "current"

    def link(path: Path, target: Path) -> None:
        (work / "link").unlink(missing_ok=True)
        start = _with_parents(path).parent.resolve()
        (work / "link").symlink_to(os.path.relpath(folder.resolve() / target, start))
        (work / "link").replace(path)

    try:
        for name, path in old.items():
            os.link(path.resolve(), _with_parents(work / "old" / name))
        link(current, Path(work.name, "old"))
    except OSError as error:
        raise ModelError(
            f"cannot replace the files in {folder} safely, since they cannot be linked "
            f"({error.strerror}). Save to a new folder"
        ) from error
    for name in names:
        link(folder / name, Path(work.name, current.name, name))
    link(current, Path(work.name, "new"))


def _replace_links(work: Path, _: Any) -> None:
    """Ends a `_switch`, however far it came: each link gives way to the file that it leads to."""
    folder, current = work.parent, work / "current"
    if not current.is_symlink():
        return
    sides = work / "old", work / "new"
    names = {path.relative_to(side) for side in sides for path in side.rglob("*")}
    links = [name for name in names if (folder / name).is_symlink()]
    ours = [str(name) for name in links if work.name in (folder / name).readlink().parts]
    _move(work / current.readlink().name, folder, ours)
    current.unlink()


def _move(source: Path, folder: Path, names: Sequence[str]) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).replace(_with_parents(folder / name))
        else:
            (folder / name).unlink(missing_ok=True)


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def creating(path: Path, like: Collection[Path]) -> Iterator[BinaryIO]:
    """A stream to a new file, with the permissions that the `like` files have in common."""
    old = [file.stat() for file in like if os.path.isfile(file)]
    with open(path, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
    if old:
        _share_permissions(path, old)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns an error of the system into one that says why the path cannot be written."""
    try:
        yield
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
