import io

import numpy as np
from PIL import Image

from tests.helpers.onnx_models import assert_matches, single_node


def test_data_that_is_no_image_gives_an_empty_one():
    model, feeds = single_node("ImageDecoder", [np.arange(9, dtype=np.uint8)])
    assert_matches(model, feeds, want=[np.zeros((0, 0, 3), np.uint8)], jit=False)


def test_sixteen_bit_pixels_are_scaled():
    file = io.BytesIO()
    Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])).save(file, "PNG")
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    model, feeds = single_node("ImageDecoder", [encoded], pixel_format="Grayscale")
    assert_matches(model, feeds, want=[np.uint8([[[0], [128], [255]]])], jit=False)
