"""A model whose weights are more than a protobuf message can hold."""

import numpy as np
import onnx
import pytest

import onnx2jax
from tests.helpers.onnx_models import normal, parse


@pytest.mark.slow
def test_a_weight_of_over_2_gib(tmp_path):
    rows, last = 2**19 + 1, normal(1024)
    with (tmp_path / "table.bin").open("wb") as stream:
        stream.seek((rows - 1) * last.nbytes)
        stream.write(last.tobytes())
    proto = parse("g (int64[n] ids) => (float[n, 1024] y) { y = Gather(table, ids) }")
    table = proto.graph.initializer.add(name="table", dims=[rows, 1024])
    table.data_type, table.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())

    model = onnx2jax.convert(tmp_path / "model.onnx")
    np.testing.assert_array_equal(model([0, -1]), [0 * last, last])
