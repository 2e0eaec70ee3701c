"""Hidden drafts of files, which are cleared even if the process that wrote them was killed.

Beside each draft lies a note, which is made first and removed last. Its writer keeps it locked,
so a note that is not locked marks what a dead process left.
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
"""From a draft and its note, finishes or undoes a save. It goes only by what is on the disk."""


@contextmanager
def drafting(
    folder: Path, target: str, settle: Settle | None = None, note: Any = None
) -> Iterator[Path]:
    """A free name in `folder` for a draft of `target`, which may be a file or a folder.

    The draft is settled and removed afterwards. Dead processes' drafts of `target` are so first.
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
            if sys.platform == "win32":  # It cannot remove an open file.
                stream.close()
            with suppress(OSError):  # The next save tries again.
                _clear(own, settle, note)


def _lock(stream: IO[str], wait: bool) -> bool:
    """False if a living process holds the lock, or if the file system cannot tell."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(stream, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _read(stream: IO[str]) -> Any:
    try:
        return json.load(stream)
    except ValueError:  # Its writer was killed before it began the draft.
        return None


def _clear(note_file: Path, settle: Settle | None, note: Any) -> None:
    draft = note_file.with_suffix(".partial")
    if settle:
        settle(draft, note)
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)
    note_file.unlink()
