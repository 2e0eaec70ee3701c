"""ImageDecoder. It runs on the host, between stages, and needs Pillow."""

import io

import numpy as np

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS

# Only the standard's formats: some of Pillow's other decoders start outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@op("ImageDecoder", host=True)
def image_decoder(encoded: np.ndarray, *, pixel_format: str = "RGB") -> np.ndarray:
    """The image as [H, W, C]. As the standard asks, it is empty if the data cannot be decoded."""
    check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("decoding images needs Pillow; run pip install pillow") from None
    mode = "L" if pixel_format == "Grayscale" else "RGB"
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            if image.width * image.height > MAX_HOST_ELEMENTS:
                raise ValueError(f"an image may have at most {MAX_HOST_ELEMENTS:,} pixels")
            if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
                pixels = np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * len(mode))
            else:
                pixels = np.atleast_3d(np.asarray(image.convert(mode)))
    except OSError:
        return np.zeros((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
