"""Turns operations on variables into dataflow: a read takes the value of the last assignment."""

from collections.abc import Sequence

import numpy as np

from onnx2jax.frontends.tf import tensors
from onnx2jax.frontends.tf.marks import SOURCE_NAME, TRAINABLE, UNSET
from onnx2jax.frontends.tf.parsing.operations import Operation
from onnx2jax.frontends.tf.scope import Scope, Value, Variable

DECLARATIONS = ("VarHandleOp", "VariableV2", "Variable")

_SCATTERS = ("Update", "Add", "Sub", "Min", "Max")
# The operator that gives a variable's next value, from its current value and the other inputs.
ASSIGNMENTS = {
    **dict.fromkeys(["AssignVariableOp", "Assign"]),
    **dict.fromkeys(["AssignAddVariableOp", "AssignAdd"], "AddV2"),
    **dict.fromkeys(["AssignSubVariableOp", "AssignSub"], "Sub"),
    **{
        f"{kind}Scatter{form}{name}": f"TensorScatter{name}"
        for kind in ("", "Resource")
        for form in ("", "Nd")
        for name in _SCATTERS
    },
}
# For each read, the operator that computes the same from the variable's value.
READS = {
    "ReadVariableOp": None,
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
}


def declare(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    store, node = scope.store, scope.prefix + operation.name
    if node not in store.variables:
        name = store.claim(str(operation.attributes.get(SOURCE_NAME, node)))
        key = tensors.variable_key(node)
        if key in store.arrays:
            scope.weight(name, store.arrays[key], key)
            store.trainable[name] = bool(operation.attributes.get(TRAINABLE))
        else:
            advice = "freeze the graph, or convert the folder of its SavedModel"
            reason = f"a variable whose value is not stored; {advice}"
            scope.missing(name, operation.attributes.get(UNSET, reason))
        store.variables[node] = Variable(name, node, operation.op != "VarHandleOp")
    return [store.variables[node]]


def read(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    op, attributes = READS[operation.op], operation.attributes
    if op is None:
        return [scope.read(args[0])]
    if op == "GatherV2":
        args = [*args, _integer(scope, operation, attributes.get("batch_dims", 0))]
    return scope.add(operation.name, op, args, 1, **attributes)


def assign(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    variable, *others = args
    if not isinstance(variable, Variable):
        raise ValueError("its first input is no variable")
    name, op = operation.name, ASSIGNMENTS[operation.op]
    if "Scatter" in operation.op and "ScatterNd" not in operation.op:
        last_axis = _integer(scope, operation, -1)
        (others[0],) = scope.add(f"{name}/indices", "ExpandDims", [others[0], last_axis], 1)
    (value,) = scope.add(name, op, [variable, *others], 1) if op else others
    scope.assigned[variable] = scope.read(value)
    return [variable] if variable.is_reference else []


def is_initialised(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    has_value = args[0] in scope.assigned or scope.read(args[0]) in scope.store.weights
    return [scope.weight(scope.name(operation.name), np.asarray(has_value))]


def assign_unknown(scope: Scope, operation: Operation, args: Sequence[Value]) -> None:
    """Assumes that an operator without a rule writes its variables, so that it is not pruned."""
    writes_references = operation.op.startswith(("Apply", "SparseApply", "Scatter", "CountUpTo"))
    for arg in args:
        if isinstance(arg, Variable) and (writes_references or not arg.is_reference):
            (scope.assigned[arg],) = scope.add(operation.name, operation.op, args, 1)


def _integer(scope: Scope, operation: Operation, value: int) -> str:
    return scope.weight(scope.name(f"{operation.name}/axis"), np.asarray(value, np.int64))
