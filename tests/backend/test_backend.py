"""The `onnx.backend` interface, and coverage of the standard's schemas."""

import jax
import numpy as np
import pytest
from onnx import defs, helper
from onnx.backend.test.runner import Runner

import onnx2jax
from onnx2jax import backend
from onnx2jax.frontends.onnx.domains import DOMAINS, REVIEWED
from tests.helpers.onnx_models import parse
from tests.helpers.onnx_suite import node_cases


def test_every_standard_operator_has_a_reviewed_rule():
    schemas = defs.get_all_schemas_with_history()
    unreviewed = [
        (s.domain, s.name, s.since_version)
        for s in schemas
        if s.since_version > REVIEWED.get(s.domain, 0)
    ]
    assert unreviewed == []
    # The loader turns a Constant into a weight, and `jax.grad` stands in for Gradient.
    without_rule = {s.name for s in schemas if not DOMAINS[s.domain].find(s.name)}
    assert without_rule <= {"Constant", "Gradient"}


# Their schemas call an attribute optional that they have no meaning without.
NEED_MORE = """CategoryMapper-1 FeatureVectorizer-1 LabelEncoder-1 LinearRegressor-1 LpPool-1
    RegexFullMatch-20 Reshape-1 SVMClassifier-1 SVMRegressor-1 TreeEnsemble-5"""
# The loader takes string labels off classifiers, and Split has its sizes in one of two places.
TAKE_LESS = "LinearClassifier-1 SVMClassifier-1 Split-1"


def test_every_rule_takes_the_inputs_and_attributes_of_every_version():
    refused = []
    for schema in defs.get_all_schemas_with_history():
        rule = DOMAINS[schema.domain].find(schema.name, schema.since_version)
        if rule is None:
            continue
        attributes = {k: a.required for k, a in schema.attributes.items() if k != "consumed_inputs"}
        fewest = schema.min_input, [name for name, required in attributes.items() if required]
        most = max(len(schema.inputs), schema.min_input), attributes
        for (count, names), excused in (fewest, NEED_MORE), (most, TAKE_LESS):
            if f"{schema.name}-{schema.since_version}" in excused.split():
                continue
            try:
                rule.signature.bind(*[None] * (rule.takes_context + count), **dict.fromkeys(names))
            except TypeError as error:
                refused.append(f"{schema.name}-{schema.since_version}: {error}")
    assert refused == []


TWO_OUTPUTS = """g (float[n] x, float[n] y) => (float[n] s, float[n] d) {
    s = Add(x, y)
    d = Sub(x, y)
}"""


def test_a_prepared_model_takes_a_list_or_a_mapping_and_names_its_outputs():
    x, y = np.float32([3, 4]), np.float32([1, 1])
    prepared = backend.prepare(parse(TWO_OUTPUTS), "CPU", rtol=1e-3)
    for outputs in (prepared.run([x, y]), prepared.run({"y": y, "x": x})):
        assert type(outputs[0]) is np.ndarray
        assert (outputs[0].tolist(), outputs["d"].tolist()) == ([4, 5], [2, 3])


def test_options_reach_convert():
    ones = np.ones(1, np.float32)
    (d,) = backend.run_model(parse(TWO_OUTPUTS), [ones, ones], outputs=["d"])
    assert d.tolist() == [0]


def test_run_node_follows_the_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(node, [x])[0].max() == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_run_node_takes_sequences_strings_and_keys():
    length = helper.make_node("SequenceLength", ["s"], ["n"])
    assert backend.run_node(length, [[np.ones(1, np.float32)] * 3]).n == 3
    text = backend.run_node(helper.make_node("Identity", ["x"], ["y"]), [np.array(["a"])]).y
    assert (text.dtype, text.tolist()) == (object, ["a"])
    coin = helper.make_node("Bernoulli", ["p"], ["y"])
    assert backend.run_node(coin, [np.float32([0, 1])], rng=jax.random.key(0)).y.tolist() == [0, 1]


def test_devices_and_compatibility():
    assert backend.supports_device("CPU")
    assert not any(map(backend.supports_device, ["CPU:999", "CPU:x", "ABACUS"]))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="no device 'ABACUS'"):
        backend.prepare(parse(TWO_OUTPUTS), "ABACUS")
    assert backend.is_compatible(parse(TWO_OUTPUTS))
    assert not backend.is_compatible(parse("g (float x) => (float y) { y = local.Unknown(x) }"))


@pytest.mark.parametrize("name", ["add", "top_k", "sequence_insert_at_back", "string_concat"])
def test_the_standard_runner_accepts_the_outputs(name, x64):
    case = next(case for case in node_cases() if case.name == name)
    outputs = backend.prepare(case.model).run(case.inputs)
    Runner.assert_similar_outputs(case.outputs, outputs, case.rtol, case.atol)
