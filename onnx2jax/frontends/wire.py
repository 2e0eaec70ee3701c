"""The parts of protobuf's encoding that its library has no public function for."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # The kinds of field, from a tag's last bits.


def varint_bytes(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """`count` integers in protobuf's varint encoding, and the position after the last."""
    numbers = []
    for _ in range(count):
        number = 0
        for index, byte in enumerate(data[position : position + 10]):
            number |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                break
        else:
            raise ValueError("a number in it has no end")
        numbers.append(number)
        position += index + 1
    return numbers, position


def spliced(data: bytes, mark: bytes, contents: Mapping[bytes, Any]) -> list[Any]:
    """The pieces of an encoded message, in which `contents` replace the fields that are its keys.

    Each key holds `mark`. The library would make three copies of the contents to encode them.
    """
    if mark not in data or data in contents:
        return [contents.get(data, data)]
    pieces, end = [], 0
    while (start := end) < len(data):
        (tag,), end = varints(data, start, 1)
        if tag & 7 in (_VARINT, _SIZED):
            (number,), end = varints(data, end, 1)
        if tag & 7 == _SIZED:
            inner, end = spliced(data[end : end + number], mark, contents), end + number
            pieces += [varint_bytes(tag, sum(map(len, inner))), *inner]
        else:
            pieces.append(data[start : (end := end + _FIXED_BYTES.get(tag & 7, 0))])
    return pieces


def fields(data: bytes) -> defaultdict[int, list[Any]]:
    """A message's integers and byte strings, by the numbers of their fields."""
    found, end = defaultdict[int, list[Any]](list), 0
    while end < len(data):
        (tag,), end = varints(data, end, 1)
        if tag & 7 in (_VARINT, _SIZED):
            (number,), end = varints(data, end, 1)
            found[tag >> 3].append(data[end : (end := end + number)] if tag & 7 else number)
        else:
            end += _FIXED_BYTES[tag & 7]
    return found
