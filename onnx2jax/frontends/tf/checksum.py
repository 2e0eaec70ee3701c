"""CRC-32C with NumPy alone.

A CRC is linear, so the words of the data can be dealt into lanes that advance together by table
look-ups, and the lanes can then be folded into one.
"""

from functools import cache
from typing import Any

import numpy as np

_POLYNOMIAL = 0x82F63B78
_ONES = 0xFFFFFFFF
_MAX_LEVEL = 14


def masked_crc(data: bytes | np.ndarray) -> int:
    """The checksum as TensorFlow stores it: rotated, plus a constant."""
    crc = crc32c(np.frombuffer(data, np.uint8))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES


def crc32c(data: np.ndarray) -> int:
    whole = len(data) // 4 * 4
    crc = _of_words(data[:whole].view("<u4")) if whole else _ONES
    for byte in data[whole:].tolist():
        crc = _shifted(crc ^ byte, 8)
    return crc ^ _ONES


def _of_words(words: np.ndarray) -> int:
    level = min((len(words) - 1).bit_length(), _MAX_LEVEL)
    head = (len(words) - 1) % 2**level + 1
    lanes = np.zeros(2**level, "<u4")
    lanes[-head:] = words[:head]
    lanes[-head] ^= _ONES
    for row in words[head:].reshape(-1, 2**level):
        lanes = _advanced(lanes, level) ^ row
    for half in reversed(range(level)):
        lanes = _advanced(lanes[: 2**half], half) ^ lanes[2**half :]
    return int(_advanced(lanes, 0)[0])


def _advanced(lanes: np.ndarray, level: int) -> np.ndarray:
    """The registers after `2 ** level` more words of zeros."""
    (low, high), halves = _tables(level), lanes.view("<u2")
    return low.take(halves[0::2]) ^ high.take(halves[1::2])


@cache
def _tables(level: int) -> np.ndarray:
    """What each value of a register's low half and high half contributes to `_advanced`."""
    if level:
        return _advanced(_tables(level - 1).ravel(), level - 1).reshape(2, -1)
    values = np.arange(2**16, dtype="<u4")
    return _shifted(np.stack([values, values << 16]), 32)


def _shifted(register: Any, bits: int) -> Any:
    for _ in range(bits):
        register = (register >> 1) ^ (register & 1) * _POLYNOMIAL
    return register
