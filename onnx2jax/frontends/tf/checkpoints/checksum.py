"""The checksum that guards a checkpoint's tensors and its index."""

import numpy as np

from onnx2jax.errors import needing_extra


def masked_crc(data: bytes | np.ndarray) -> int:
    """CRC-32C as TensorFlow stores it: rotated, plus a constant."""
    with needing_extra("saved-model", "a SavedModel's checkpoint"):
        import google_crc32c
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
