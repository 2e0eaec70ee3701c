"""Reads and writes the sorted table, in LevelDB's format, that indexes a checkpoint."""

from collections.abc import Iterator, Mapping

from onnx2jax.errors import needing_extra
from onnx2jax.frontends.tf.checkpoints.checksum import masked_crc
from onnx2jax.frontends.wire import varint_bytes, varints
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_RATIO = 32  # At best, Snappy encodes 64 bytes in 3.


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


def table_bytes(table: Mapping[bytes, bytes]) -> bytes:
    """The table as a file: a block of entries, an empty block of filters, an index, a footer."""
    data = b""

    def add(entries: Mapping[bytes, bytes]) -> bytes:
        nonlocal data
        block = _block_bytes(entries)
        handle = varint_bytes(len(data), len(block))
        block += bytes([_PLAIN])
        data += block + masked_crc(block).to_bytes(4, "little")
        return handle

    index = {max(table): add(table)}
    footer = add({}) + add(index)
    return data + footer.ljust(_FOOTER_SIZE - len(_MAGIC), b"\0") + _MAGIC


def _block(data: bytes, offset: int, size: int) -> bytes:
    """A block's verified contents. In the file, a compression byte and a checksum follow it."""
    end = offset + size
    stored = int.from_bytes(data[end + 1 : end + 5], "little")
    if end + 5 > len(data) or masked_crc(data[offset : end + 1]) != stored:
        raise ValueError("a block of its index fails its checksum")
    if data[end] not in (_PLAIN, _SNAPPY):
        raise ValueError("its index is compressed in an unknown way")
    return _decompressed(data[offset:end]) if data[end] else data[offset:end]


def _decompressed(block: bytes) -> bytes:
    with needing_extra("saved-model", "a checkpoint with a compressed index"):
        import cramjam
    try:
        if cramjam.snappy.decompress_raw_len(block) > _SNAPPY_RATIO * len(block):
            raise ValueError("a block of its index states a size that it cannot have")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a block of its index does not decompress: {error}") from None


def _block_bytes(entries: Mapping[bytes, bytes]) -> bytes:
    """A block in which no key shares a prefix, so that each entry is a restart point."""
    block, restarts = bytearray(), []
    for key, value in sorted(entries.items()):
        restarts.append(len(block))
        block += varint_bytes(0, len(key), len(value)) + key + value
    restarts = restarts or [0]
    return bytes(block) + b"".join(n.to_bytes(4, "little") for n in (*restarts, len(restarts)))


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. Each key is stored without the prefix shared with the last."""
    # A list of restart points, and their count, end the block.
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, position = b"", 0
    while position < end:
        (shared, fresh, size), position = varints(block, position, 3)
        key = key[:shared] + block[position : position + fresh]
        position += fresh + size
        yield key, block[position - size : position]
