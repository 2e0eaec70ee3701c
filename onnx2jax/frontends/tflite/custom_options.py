"""Reads the options of custom operators that store them as a FlexBuffer."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def numbers(options: bytes, **defaults: Any) -> list[Any]:
    """The entries of a map with the given keys, each in the type of its default."""
    with _root(options) as root:
        entries, found = root.AsMap, []
        for key, default in defaults.items():
            try:
                entry = entries[key]
            except KeyError:
                found.append(default)
                continue
            if isinstance(default, list):
                found.append([x.AsInt for x in entry.AsVector])
            else:
                found.append(entry.AsFloat if isinstance(default, float) else entry.AsInt)
        return found


def node_def(options: bytes) -> bytes:
    """The TensorFlow message in the options of a Flex operator, which follows its name."""
    with _root(options) as root:
        return bytes(root.AsVector[1].AsStringBytes)


@contextmanager
def _root(options: bytes) -> Iterator[Any]:
    from flatbuffers import flexbuffers

    try:
        yield flexbuffers.GetRoot(options)
    except (struct.error, ValueError, TypeError, LookupError, OverflowError):
        raise ValueError("its options are corrupt") from None
