"""Finds the statistics of batch normalisations that a frozen graph spells out as arithmetic."""

from onnx2jax.core.graph import Graph

_COPIES = ("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze", "StopGradient")


def batch_statistics(graph: Graph) -> list[str]:
    """The means and variances in `x * s + (offset - mean * s)` and in `(x - mean) * s`.

    Here `s` is `1 / sqrt(variance + epsilon)`, perhaps times a learnt scale.
    """
    # The weight that a tensor is: as such, plus a scalar, negated, or subtracted from something.
    plain = {name: name for name, x in graph.weights.items() if x.ndim}
    shifted: dict[str, str] = {}
    negated: dict[str, str] = {}
    scaled: dict[str, str] = {}  # The weight that a tensor is, times a factor.
    factors: set[str] = set()
    constants, found = set(graph.weights), []

    for node in graph.walk():
        if not node.inputs or not node.outputs:
            continue
        op, first, last, output = node.op, node.inputs[0], node.inputs[-1], node.outputs[0]
        is_constant = constants.issuperset(node.inputs)
        if is_constant:
            constants.add(output)
        if op in _COPIES and first in plain:
            plain[output] = plain[first]
        elif op in ("Add", "AddV2") and is_constant and first in plain:
            shifted[output] = plain[first]
        elif op in ("Rsqrt", "Sqrt") and (variance := plain.get(first) or shifted.get(first)):
            found.append(variance)
            factors.add(output)
        elif op in ("Neg", "Sub") and last in plain:
            negated[output] = plain[last]
        elif op == "Sub" and last in scaled:
            found.append(scaled[last])
        elif not factors.isdisjoint(node.inputs):
            if is_constant and op in (*_COPIES, "Mul", "RealDiv", "Maximum", "Reciprocal"):
                factors.add(output)
            for name in node.inputs if op in ("Mul", "RealDiv") else ():
                if name in negated:
                    found.append(negated[name])
                elif name in plain:
                    scaled[output] = plain[name]
    return found
