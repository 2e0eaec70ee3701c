"""Builds models of several nodes that share one input, so that they compile together."""

import numpy as np
import onnx
from onnx import helper

from tests.helpers.onnx_models import assert_matches

_TWO_OUTPUTS = ("Classifier", "StringSplit")


def side_by_side(x, cases, *, domain="ai.onnx.ml", opset=3):
    """A model with a node on `x` for each `(op, attributes)`. `x` is an array or a `TypeProto`."""
    nodes = [
        helper.make_node(
            op,
            ["x"],
            [f"y{i}", f"z{i}"][: 1 + op.endswith(_TWO_OUTPUTS)],
            domain=domain,
            **attributes,
        )
        for i, (op, attributes) in enumerate(cases)
    ]
    if isinstance(x, np.ndarray):
        x = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), None)
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    graph = helper.make_graph(nodes, "cases", [helper.make_value_info("x", x)], outputs)
    imports = [helper.make_opsetid(*item) for item in {"": 21, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def assert_all_match(x, cases, *, domain="ai.onnx.ml", opset=3, **options):
    return assert_matches(side_by_side(x, cases, domain=domain, opset=opset), {"x": x}, **options)


def texts(*items):
    return np.array(items, object)
