import numpy as np
import pytest
from onnx import TensorProto, defs
from onnx.reference import ReferenceEvaluator

import onnx2jax
from onnx2jax.numerics.quantized.gguf import FORMATS
from tests.helpers.onnx_models import assert_matches, single_node
from tests.helpers.quantized_models import codes

pytestmark = pytest.mark.skipif(not defs.has("Pack"), reason="these operators need onnx 1.24")


def assert_round_trip(base, word, **attributes):
    x = (codes(2, 37, 3).astype(int) % base).astype(np.uint8)
    proto, feeds = single_node("Pack", [x], opset=29, output_type=word, axis=1, **attributes)
    want = ReferenceEvaluator(proto).run(None, feeds)
    assert_matches(proto, feeds, want=want)
    inputs = [want[0], np.int64(37)]
    assert_matches(*single_node("Unpack", inputs, opset=29, axis=-2, **attributes), want=[x])


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.long
def test_pack_and_unpack(word):
    for bits in 3, 4, 8:
        assert_round_trip(2**bits, word, bits=bits)
    for radix, size in (3, 5), (5, 13), (256, 4):
        assert_round_trip(radix, word, radix=radix, group_size=size)


def test_wide_groups():
    assert_round_trip(3, TensorProto.UINT32, radix=3, group_size=39)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    layout = FORMATS[name]
    attributes = {"format": f"gguf:{name}", "shape": [3, 2 * layout.elements]}
    proto, feeds = single_node(
        "DequantizePacked", [codes(6 * layout.bytes)], opset=29, **attributes
    )
    with np.errstate(all="ignore"):
        want = ReferenceEvaluator(proto).run(None, feeds)
    assert_matches(proto, feeds, want=want, jit=False)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Pack", [], {"bits": 2, "radix": 3}, "either bits"),
        ("Unpack", [np.int64(10**9)], {"bits": 4}, "18 words do not hold"),
        ("DequantizePacked", [], {"format": "gguf:q4_0", "shape": [64]}, "18 bytes"),
        ("DequantizePacked", [], {"format": "gguf:iq1_s", "shape": [256]}, "gguf:iq1_s"),
    ],
)
def test_refusals(op, inputs, attributes, message):
    proto, feeds = single_node(op, [codes(18), *inputs], opset=29, **attributes)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(proto)(feeds)
