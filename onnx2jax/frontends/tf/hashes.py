"""The two hashes that put strings into buckets: FarmHash's Fingerprint64, and SipHash-2-4.

Python's integers do not wrap, so each result is cut to 64 bits before its high bits matter.
"""

from collections.abc import Sequence

_MASK = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def _word(data: bytes, at: int, size: int = 8) -> int:
    return int.from_bytes(data[at:][:size] if at < 0 else data[at : at + size], "little")


def _right(x: int, bits: int) -> int:
    return ((x & _MASK) >> bits | x << 64 - bits) & _MASK


def _mixed(x: int) -> int:
    return x & _MASK ^ (x & _MASK) >> 47


def _joined(u: int, v: int, factor: int) -> int:
    return _mixed((v ^ _mixed((u ^ v) * factor)) * factor) * factor & _MASK


def fingerprint(data: bytes) -> int:
    n, factor = len(data), _K2 + 2 * len(data)
    if n > 64:
        return _long_fingerprint(data)
    if n > 16:
        a, b = _word(data, 0) * (_K2 if n > 32 else _K1), _word(data, 8)
        c, d = _word(data, -8) * factor, _word(data, -16) * _K2
        y = _right(a + b, 43) + _right(c, 30) + d
        z = _joined(y, a + _right(b + _K2, 18) + c, factor)
        if n <= 32:
            return z
        e, f = _word(data, 16) * factor, _word(data, 24)
        g, h = (y + _word(data, -32)) * factor, (z + _word(data, -24)) * factor
        return _joined(_right(e + f, 43) + _right(g, 30) + h, e + _right(f + a, 18) + g, factor)
    if n >= 8:
        a, b = _word(data, 0) + _K2, _word(data, -8)
        return _joined(_right(b, 37) * factor + a, (_right(a, 25) + b) * factor, factor)
    if n >= 4:
        return _joined(n + (_word(data, 0, 4) << 3), _word(data, -4, 4), factor)
    if n > 0:
        y, z = data[0] + (data[n // 2] << 8), n + (data[-1] << 2)
        return _mixed(y * _K2 ^ z * _K0) * _K2 & _MASK
    return _K2


def _long_fingerprint(data: bytes) -> int:
    def half(words: Sequence[int], a: int, b: int) -> tuple[int, int]:
        a += words[0]
        total = a + words[1] + words[2]
        return (total + words[3]) & _MASK, (
            _right(b + a + words[3], 21) + _right(total, 44) + a
        ) & _MASK

    x, y = 81 * _K2 + _word(data, 0), 81 * _K1 + 113
    z, v, w = _mixed(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    factor, boost, last = _K1, 1, len(data) - 64
    for start in (*range(0, len(data) - 64, 64), None):
        if start is None:  # The last block overlaps the one before it.
            factor, boost = _K1 + 2 * (z & 0xFF), 9
            v = v[0] + w[0] + (len(data) - 1) % 64, v[1]
            w = w[0] + (len(data) - 1) % 64 + v[0], w[1]
        words = [_word(data, (last if start is None else start) + 8 * i) for i in range(8)]
        x = _right(x + y + v[0] + words[1], 37) * factor ^ w[1] * boost
        y = _right(y + v[1] + words[6], 42) * factor + v[0] * boost + words[5]
        z = _right(z + w[0], 33) * factor
        v, w = half(words, v[1] * factor, x + w[0]), half(words[4:], z + w[1], y + words[2])
        x, z = z, x
    first = _joined(v[0], w[0], factor) + _mixed(y) * _K0 + z
    return _joined(first, _joined(v[1], w[1], factor) + x, factor)


def keyed_hash(key: Sequence[int], data: bytes) -> int:
    constants = b"somepseudorandomlygeneratedbytes"
    v = [int.from_bytes(constants[8 * i : 8 * i + 8]) ^ key[i % 2] & _MASK for i in range(4)]

    def stir(rounds: int) -> None:
        for a, b, bits in [(0, 1, 13), (2, 3, 16), (2, 1, 17), (0, 3, 21)] * rounds:
            v[a] = (v[a] + v[b]) & _MASK
            v[b] = _right(v[b], 64 - bits) ^ v[a]
            v[a] = _right(v[a], 32) if b == 1 else v[a]

    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    for at in range(0, len(padded), 8):
        v[3] ^= _word(padded, at)
        stir(2)
        v[0] ^= _word(padded, at)
    v[2] ^= 0xFF
    stir(4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]
