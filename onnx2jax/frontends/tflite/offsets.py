"""Follows the offsets in a flatbuffer. A place is a position in its bytes, and names a table."""

import struct


def target(data: bytes | bytearray, place: int) -> int:
    """Where the offset at `place` points. The offset at 0 points to the root table."""
    return place + struct.unpack_from("<I", data, place)[0]


def field(data: bytes | bytearray, table: int, number: int) -> int | None:
    """The place of a field, if the table has it."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    if layout < 0:
        raise ValueError("a table's layout lies before the file")
    (size,), entry = struct.unpack_from("<H", data, layout), 4 + 2 * number
    offset = struct.unpack_from("<H", data, layout + entry)[0] if entry < size else 0
    return table + offset if offset else None


def tables(data: bytes | bytearray, table: int, number: int) -> list[int]:
    """The entries of a field that is a vector of tables."""
    if (place := field(data, table, number)) is None:
        return []
    vector = target(data, place)
    (count,) = struct.unpack_from("<I", data, vector)
    return [target(data, vector + 4 + 4 * i) for i in range(count)]
