"""Turns an operator that has a rule, or that the user must give one, into nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import facts as _  # noqa: F401  Importing the rules registers them.
from onnx2jax.frontends.tflite import flex, lstm, quantized, tensors
from onnx2jax.frontends.tflite.ops.activations import FUSED
from onnx2jax.frontends.tflite.registry import DOMAIN, custom, op
from onnx2jax.frontends.tflite.schema import Operator
from onnx2jax.frontends.tflite.scope import Scope
from onnx2jax.graph.graph import Node
from onnx2jax.graph.rewriter import internal
from onnx2jax.graph.rule import Rule

_ACTIVATION = "fused_activation_function"
_ON_CODES = ("BITCAST", "CAST")
_SUMS = ("MEAN", "SUM")
# The attributes by which rules ask for the type of their last result. Most names are TensorFlow's.
_RESULT_TYPES = frozenset(["dtype", "index_type", "out_idx", "out_type", "output_type", "type"])


def add_operator(scope: Scope, operator: Operator) -> None:
    """Adds an operator's nodes to the scope. A fused activation becomes a node of its own."""
    if not operator.outputs or -1 in operator.outputs:
        raise ModelError(f"the operator {operator.op} lacks an output, or is not supported")
    if (DOMAIN, operator.op) not in scope.store.replaced and (rule := flex.rule_of(operator)):
        return _add_flex(scope, operator, rule)
    rule = (custom if operator.is_custom else op).find(operator.op)
    attributes, activation = dict(operator.options), "NONE"
    if rule and _ACTIVATION not in rule.attributes:
        activation = attributes.pop(_ACTIVATION, "NONE")
    own = None if (DOMAIN, operator.op) in scope.store.replaced else rule
    on_codes = _works_on_codes(scope, operator, own)
    inputs = list(map(scope.read, operator.inputs)) if on_codes else _reals(scope, operator)

    name, written = scope.name(operator.outputs[0]), list(operator.outputs)
    if own:
        states = [i for i in operator.inputs if i != -1 and scope.tensors[i].is_variable]
        attributes = _accepted(own, attributes) | _implied(scope, operator, own, states)
        written += states if "states" in own.attributes else []
    results = list(map(scope.define if on_codes else scope.target, written))
    outputs = list(results)
    if activation != "NONE":
        outputs[0] = scope.store.claim(f"{name} (before {activation})")
    scale = _scale_of_sum(scope, operator) if own and not on_codes else None
    if scale:  # Codes add up exactly. A sum that cancels may have steps as fine as any rounding.
        codes = scope.read(operator.inputs[0])
        inputs[0] = scope.derived(name, "steps", "DEQUANTIZE", codes, **scale | {"scale": 1.0})
        outputs[0] = scope.store.claim(internal(name, "sum"))
    node = Node(name, operator.op, tuple(inputs), tuple(outputs), attributes, rule, DOMAIN)
    scope.nodes.append(node)
    if scale:
        scope.add(name, "DEQUANTIZE", outputs[:1], results[:1], **scale | {"zero_point": 0})
    if activation != "NONE":
        kind = activation if activation in FUSED else f"fused {activation}"
        scope.add(name, kind, outputs[:1], results[:1])
    if not on_codes:
        scope.settle(written, results, name)


def _add_flex(scope: Scope, operator: Operator, rule: Rule) -> None:
    attributes = {key: x for key, x in flex.attributes(operator).items() if key in rule.attributes}
    inputs = tuple(map(scope.read, operator.inputs))
    outputs = tuple(map(scope.define, operator.outputs))
    scope.nodes.append(Node(outputs[0], operator.op, inputs, outputs, attributes, rule, DOMAIN))


def _scale_of_sum(scope: Scope, operator: Operator) -> dict[str, Any] | None:
    """If the operator adds up codes that have one scale, the attributes that dequantise them."""
    found = scope.quantization(operator.inputs[0]) if operator.op in _SUMS else None
    return quantized.attributes(found) if found and len(found.scale) == 1 else None


def _accepted(rule: Rule, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a rule takes. The rest choose LiteRT's kernel, or repeat what is known."""
    takes_all = any(p.kind is p.VAR_KEYWORD for p in rule.signature.parameters.values())
    wanted = options.keys() - {"quantized_bias_type"} if takes_all else rule.attributes
    return {key: x for key, x in options.items() if key in wanted}


def _works_on_codes(scope: Scope, operator: Operator, rule: Rule | None) -> bool:
    """Whether the operator takes and gives its tensors as they are, whatever their scales."""
    if rule and rule.passes_codes:
        return scope.tensors[operator.inputs[0]].type == scope.tensors[operator.outputs[0]].type
    if operator.op.startswith("NON_MAX_SUPPRESSION"):  # Its thresholds have scales of their own.
        return False
    if rule and (rule.shape_only or operator.op in _ON_CODES):
        return not scope.quantization(operator.outputs[0])
    return all(
        "INT" in scope.tensors[i].type and not scope.quantization(i) for i in operator.outputs
    )


def _reals(scope: Scope, operator: Operator) -> list[str]:
    """The operator's inputs as the real numbers that LiteRT's kernel computes with."""
    indices = dict(enumerate(operator.inputs))
    x, weights, bias = quantized.PRODUCTS.get(operator.op, (None,) * 3)
    of_x, of_weights = (scope.quantization(indices.get(i, -1)) for i in (x, weights))  # type: ignore[arg-type]

    biases = lstm.biases(scope, operator) if operator.op in quantized.LSTMS else {}
    if bias is not None and of_x and of_weights and not of_weights.blocks:
        biases[bias] = quantized.of_bias(of_x, of_weights)
    has_floats = "FLOAT" in scope.tensors[operator.outputs[0]].type and not of_x
    is_hybrid = has_floats and operator.op in quantized.HYBRIDS

    def real(position: int, index: int) -> str:
        if index != -1 and position in biases:
            return scope.dequantized(scope.read(index), biases[position])
        name = scope.real(index, is_hybrid)
        if position == x and of_weights and not of_x:
            how = quantized.input_rounding(operator, scope.tensors)
            return scope.derived(name, "rounded", "DYNAMIC_ROUNDING", name, **how)
        return name

    return [real(position, index) for position, index in indices.items()]


def _implied(scope: Scope, operator: Operator, rule: Rule, states: Sequence[int]) -> dict[str, Any]:
    """The attributes that the rule asks for and that follow from the operator's tensors."""
    found: dict[str, Any] = {}
    for name in rule.attributes & _RESULT_TYPES:
        found[name] = tensors.dtype_of(scope.tensors[operator.outputs[-1]])
    if "states" in rule.attributes:
        first, *others = [bool(scope.quantization(i)) for i in operator.inputs] or [False]
        found["hybrid"] = any(others) and not first
        found["states"] = list(map(scope.storage, states))  # A tuple would pass for hashable.
    if "inner" in rule.attributes and scope.quantization(operator.inputs[0]):
        found["inner"] = lstm.inner_storage(scope, operator)
    return found
