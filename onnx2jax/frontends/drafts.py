"""Hidden drafts of files, which are cleared even if the process that wrote them was killed.

Beside each draft lies a note, which is made first and removed last. The writing process keeps the
note locked, so an unlocked note marks a draft that a dead process left.
"""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zlib import crc32

if sys.platform != "win32":
    import fcntl

Settle = Callable[[Path, Any], None]
"""Finishes or undoes a save, given its draft and its note. It may rely only on what is on disk."""


@contextmanager
def drafting(
    folder: Path, target: str, settle: Settle | None = None, note: Any = None
) -> Iterator[Path]:
    """A free name in `folder` for a draft of `target`, which may be a file or a folder.

    On entry, dead processes' drafts of `target` are settled and removed. On exit, this draft is.
    """
    prefix = f".{crc32(os.fsencode(target)):08x}"
    for left in folder.glob(f"{prefix}{'[0-9a-f]' * 8}.saving"):
        with suppress(OSError), left.open("r+") as stream:
            if _lock(stream, wait=False):
                _clear(left, settle, _read(stream))
    own = folder / f"{prefix}{secrets.token_hex(4)}.saving"
    with own.open("x") as stream:
        try:
            _lock(stream, wait=True)
            print(json.dumps(note), file=stream, flush=True)
            yield own.with_suffix(".partial")
        finally:
            if sys.platform == "win32":  # Windows cannot remove an open file.
                stream.close()
            with suppress(OSError):  # The next save tries again.
                _clear(own, settle, note)


def _lock(stream: IO[str], wait: bool) -> bool:
    """Locks a note. False if a living process holds the lock, or the file system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(stream, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _read(stream: IO[str]) -> Any:
    try:
        return json.load(stream)
    except ValueError:  # The process was killed before it began the draft.
        return None


def _clear(note_file: Path, settle: Settle | None, note: Any) -> None:
    draft = note_file.with_suffix(".partial")
    if settle:
        settle(draft, note)
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)
    note_file.unlink()
