"""Reads the sorted table, in LevelDB's format, that indexes a checkpoint."""

from collections.abc import Iterator

from onnx2jax.core.limits import MAX_HOST_ELEMENTS
from onnx2jax.frontends.tf.checksum import masked_crc

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48


def read_table(data: bytes) -> dict[bytes, bytes]:
    """All keys with their values. A table that is not intact raises `ValueError`."""
    if len(data) < _FOOTER_SIZE or not data.endswith(_MAGIC):
        raise ValueError("its index is truncated, or is no index")
    (_, _, *index_place), _ = varints(data, len(data) - _FOOTER_SIZE, 4)
    table: dict[bytes, bytes] = {}
    end = key_bytes = 0

    def entries(offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
        nonlocal key_bytes
        for key, value in _entries(_block(data, offset, size)):
            key_bytes += len(key)
            if key_bytes > MAX_HOST_ELEMENTS:
                raise ValueError(f"its keys expand to over {MAX_HOST_ELEMENTS:,} bytes")
            yield key, value

    for _, handle in entries(*index_place):
        (offset, size), _ = varints(handle, 0, 2)
        if offset < end:
            raise ValueError("the blocks of its index overlap")
        end = offset + size + 1
        table.update(entries(offset, size))
    return table


def varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Some integers of seven bits a byte, and the position after them."""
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


def _block(data: bytes, offset: int, size: int) -> bytes:
    """A block is followed by a byte for its compression, and by a checksum of both."""
    end = offset + size
    stored = int.from_bytes(data[end + 1 : end + 5], "little")
    if end + 5 > len(data) or masked_crc(data[offset : end + 1]) != stored:
        raise ValueError("a block of its index fails its checksum")
    if data[end]:
        raise ValueError("its index is compressed, which TensorFlow never does")
    return data[offset:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before. A list of restart points ends the block."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, position = b"", 0
    while position < end:
        (shared, fresh, size), position = varints(block, position, 3)
        key = key[:shared] + block[position : position + fresh]
        position += fresh + size
        yield key, block[position - size : position]
