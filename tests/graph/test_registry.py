"""Rules are found by opset, and tables hold facts for the right rules."""

import dataclasses

import pytest

from onnx2jax.frontends.onnx import facts as onnx_facts  # noqa: F401
from onnx2jax.frontends.onnx.domains import DOMAINS
from onnx2jax.frontends.tf import facts as tf_facts
from onnx2jax.frontends.tflite import facts as tflite_facts
from onnx2jax.graph.registry import Registry
from onnx2jax.graph.roles.weights import FILLED, LEARNT
from onnx2jax.graph.rule import Rule
from onnx2jax.runtime.interpreter import MAY_BE_TRACED, TAKES_SIZES

REGISTRIES = {**DOMAINS, "tf": tf_facts.op, "tflite": tflite_facts.op}


def test_the_newest_rule_at_or_below_an_opset_is_found():
    op = Registry()
    op("Pick", since=9)(max)
    op("Pick", since=4)(min)
    assert [op.find("Pick", n).function for n in (1, 4, 8, 9, 20)] == [min, min, min, max, max]
    assert [[rule.function for rule in rules] for _, rules in op] == [[min, max]]
    assert op.find("Other") is None


def test_a_fact_holds_for_all_versions_and_copies_of_an_operator_and_for_nothing_else():
    op, table = Registry(), {}
    op("First", "Second")(abs)
    op("First", since=5)(abs)
    op.add_to(table, "First", "fact")
    op.add_facts("First", typed=True)
    old, new = op.find("First", 1), op.find("First", 5)
    rules = [old, new, dataclasses.replace(new, function=round), op.find("Second"), Rule(abs)]
    assert [table.get(rule.key) for rule in rules] == ["fact", "fact", "fact", None, None]


@pytest.mark.parametrize("domain", REGISTRIES)
def test_tables_name_parameters_that_their_operators_have(domain):
    for name, rules in REGISTRIES[domain]:
        parameters = set().union(*(rule.signature.parameters for rule in rules))
        for table in (FILLED, LEARNT, MAY_BE_TRACED, TAKES_SIZES):
            assert all(parameters.issuperset(table.get(rule.key, ())) for rule in rules), name
