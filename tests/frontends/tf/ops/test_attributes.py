"""The rules agree with TensorFlow's registry, and each one is tested."""

import inspect

import numpy as np
import pytest

import onnx2jax.frontends.tf.ops
from onnx2jax.frontends.tf.registry import op
from tests.frontends.tf.ops import test_maths, test_networks, test_random, test_tensors
from tests.frontends.tf.ops.operator_cases import op_def, tf

TESTED = {
    *(c.op for module in (test_maths, test_networks, test_random, test_tensors) for c in module.CASES),
    *test_random.KEY_OPERATORS,
}

STRUCTURAL_FAMILIES = {"control", "lists"}
"""Families that only whole graphs can test."""

WITHOUT_EFFECT = {
    "grad_a": "a hint for XLA",
    "grad_b": "a hint for XLA",
    "grad_x": "a hint for XLA",
    "grad_y": "a hint for XLA",
    "use_cudnn_on_gpu": "a choice of kernel",
    "validate_indices": "indices out of range give NaN",
    "AccumulateNV2.shape": "follows from the inputs",
    "ParallelConcat.shape": "follows from the inputs",
    "SplitV.num_split": "follows from the inputs",
    "Conv.groups": "follows from the inputs",
    **{f"{name}.Tout": "follows from the inputs" for name in ["Angle", "Complex", "ComplexAbs", "Eig", "Imag", "Real"]},
    "Treal": "follows from the inputs",
    "Tcomplex": "follows from the inputs",
    "Empty.init": "the result is always zeros",
    "TopKV2.sorted": "the result is always sorted",
    "PreventGradient.message": "the gradient is zero, not an error",
}


def default_of(attribute):
    value = attribute.default_value
    if attribute.type == "type":
        return np.dtype(tf.as_dtype(value.type).as_numpy_dtype)
    if attribute.type == "list(int)":
        return tuple(value.list.i)
    found = getattr(value, value.WhichOneof("value"))
    return found.decode() if isinstance(found, bytes) else found


def test_every_rule_has_a_case():
    prefix = f"{onnx2jax.frontends.tf.ops.__name__}."
    families = {name: rule.function.__module__.removeprefix(prefix) for name, (rule,) in op}
    assert {name for name in families if families[name] not in STRUCTURAL_FAMILIES} == TESTED


@pytest.mark.parametrize("name", sorted(TESTED))
def test_attributes_and_defaults_are_tensorflows(name):
    definition, rule = op_def(name), op.find(name)
    implied = {a for argument in definition.input_arg for a in (argument.type_attr, argument.number_attr)}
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
