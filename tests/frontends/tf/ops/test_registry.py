"""The rules agree with TensorFlow's registry, and each one is tested."""

import inspect
import re

import jax
import numpy as np
import pytest

import onnx2jax.frontends.tf.ops
from onnx2jax.frontends.tf.inliner import HANDLERS
from onnx2jax.frontends.tf.registry import op
from tests.frontends.tf.ops import (
    test_gradient_kernels,
    test_maths,
    test_networks,
    test_random,
    test_tensors,
    test_text,
)
from tests.helpers.tf_operator_cases import apply, implied_attributes, op_def, tf

CASES = [*test_maths.CASES, *test_networks.CASES, *test_tensors.CASES, *test_gradient_kernels.CASES]
TESTED = {
    *(case.op for case in (*CASES, *test_random.CASES, *test_text.CASES)),
    *test_random.KEY_OPERATORS,
}

STRUCTURAL_FAMILIES = {"control", "lists", "onnx2jax.frontends.shared.lookups", "optionals"}
"""Families that only whole graphs can test."""

WITHOUT_EFFECT = {
    "grad_a": "a hint for XLA",
    "grad_b": "a hint for XLA",
    "grad_x": "a hint for XLA",
    "grad_y": "a hint for XLA",
    "use_cudnn_on_gpu": "a choice of kernel",
    "Gather.validate_indices": "indices are always checked",
    "AccumulateNV2.shape": "follows from the inputs",
    "ParallelConcat.shape": "follows from the inputs",
    "SplitV.num_split": "follows from the inputs",
    "Conv.groups": "follows from the inputs",
    **{
        f"{name}.Tout": "follows from the inputs"
        for name in ["Angle", "Complex", "ComplexAbs", "Eig", "Imag", "Real"]
    },
    "Treal": "follows from the inputs",
    "Tcomplex": "follows from the inputs",
    "Empty.init": "the result is always zeros",
    "TopKV2.sorted": "the result is always sorted",
    "element_dtype": "follows from the list",
    "TensorListStack.num_elements": "follows from the list",
    **{
        f"TensorArray{name}V3.dtype": "follows from the list"
        for name in ["Read", "Gather", "Concat"]
    },
    **{
        f"TensorArrayV3.{name}": "a promise or a name, and no part of a result"
        for name in ["clear_after_read", "identical_element_shapes", "tensor_array_name"]
    },
    "U": "follows from the inputs",
    "OptionalGetValue.output_shapes": "follows from the inputs",
    "UnicodeDecode.Tsplits": "the width of the integers changes no value",
}


def default_of(attribute):
    value = attribute.default_value
    if attribute.type == "type":
        return np.dtype(tf.as_dtype(value.type).as_numpy_dtype)
    if attribute.type == "shape":
        return None if value.shape.unknown_rank else tuple(d.size for d in value.shape.dim)
    if attribute.type == "list(int)":
        return tuple(value.list.i)
    found = getattr(value, value.WhichOneof("value"))
    return found.decode() if isinstance(found, bytes) else found


def test_every_rule_has_a_case():
    prefix = f"{onnx2jax.frontends.tf.ops.__name__}."
    families = {name: rule.function.__module__.removeprefix(prefix) for name, (rule,) in op}
    assert {name for name in families if families[name] not in STRUCTURAL_FAMILIES} == TESTED


@pytest.mark.parametrize("name", [name for name, _ in op if name not in HANDLERS])
def test_attributes_and_defaults_are_tensorflows(name):
    definition, rule, implied = op_def(name), op.find(name), implied_attributes(name)
    assert definition is not None, f"TensorFlow has no operator {name}"
    rule.signature.bind_partial(*[None] * rule.takes_context, *definition.input_arg)
    for attribute in definition.attr:
        if attribute.name not in rule.attributes:
            excused = WITHOUT_EFFECT.keys() & {attribute.name, f"{name}.{attribute.name}"}
            assert attribute.name in implied or excused
            continue
        default = rule.signature.parameters[attribute.name].default
        if not attribute.HasField("default_value"):
            assert default is inspect.Parameter.empty
        elif attribute.type == "float":
            assert np.float32(default) == default_of(attribute)
        else:
            assert default == default_of(attribute)


@pytest.mark.long
def test_elementwise_rules_are_so_in_tensorflow():
    """Passes move transposes through these rules, so moving the inputs must move the result."""
    cases = [case for case in CASES if op.find(case.op).elementwise and not case.oracle]
    checks = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        for case in cases:
            if case.attributes.get("incompatible_shape_error", True):
                (y,) = apply(case.op, case.inputs, case.attributes)
                moved = jax.tree.map(
                    lambda x, y=y: tf.reshape(tf.broadcast_to(x, y.shape), [-1])[::-1],
                    case.inputs,
                    is_leaf=lambda x: isinstance(x, list),
                )
                checks.append([tf.reshape(y, [-1])[::-1], *apply(case.op, moved, case.attributes)])
        for moved_after, moved_before in session.run(checks):
            np.testing.assert_allclose(
                *np.asarray([moved_after, moved_before], complex), 1e-5, 1e-6
            )
    assert len(checks) > 100


def test_products_are_marked():
    pattern = re.compile(r"MatMul|Einsum|Conv(\d|$)|Conv2dNative|BlockCell")
    assert all(rule.product == bool(pattern.search(name)) for name, (rule,) in op)
