"""Sets aside what TensorFlow 1 adds to a graph to differentiate its loops and branches.

A forward loop pushes its values on stacks, and a backward loop pops them. Stacks have no rule, so
the forward loop loses its pushes, and the backward loop is an error if an output needs it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.frontends.tf.parsing.operations import Operation

_PUSHES, _POPS = ("StackPush", "StackPushV2"), ("StackPop", "StackPopV2")


def without_stacks(operations: Sequence[Operation], flow: Collection[str]) -> Sequence[Operation]:
    """The operations without pushes, and with each backward loop made to depend on a pop.

    `flow` lists the operators that make up loops and branches.
    """
    if not any(o.op in (*_PUSHES, *_POPS) for o in operations):
        return operations
    pops = [o.name for o in operations if o.op in _POPS]
    pushes = {o.name for o in operations if o.op in _PUSHES}
    users: dict[str, list[str]] = {o.name: [] for o in operations}
    for operation in operations:
        for name in operation.needs:
            users.get(name, []).append(operation.name)
    # A stack reaches its pop through an Enter for each backward loop around the pop.
    routes = reachable(pops, {o.name: [name for name, _ in o.inputs[:1]] for o in operations})
    frames = {o.name: o.attributes.get("frame_name") for o in operations if o.op == "Enter"}
    entered = {frame for name, frame in frames.items() if name in routes}
    backward = reachable([*pops, *(name for name in frames if frames[name] in entered)], users)

    def changed(operation: Operation) -> Operation:
        if operation.op in _POPS:
            return Operation(operation.name, operation.op)
        if operation.op in flow and operation.name in backward:
            return Operation(operation.name, "RefIdentity", ((pops[0], 0),) * 2)
        return operation.replace(after=tuple(x for x in operation.after if x not in pushes))

    return [changed(o) for o in operations if o.name not in pushes]


def by_order(
    merges: Sequence[Operation], operations: Mapping[str, Operation]
) -> Iterator[Sequence[Operation]]:
    """A branch's Merge nodes in groups: the forward ones, then each order of gradient."""
    rest = [m for m in merges if m.name.rpartition("/")[2].startswith("cond_grad")]
    if forward := [merge for merge in merges if merge not in rest]:
        yield forward
    needs = {name: operation.needs for name, operation in operations.items()} if rest else {}
    while rest:
        names = {merge.name for merge in rest}
        ready = [merge for merge in rest if names.isdisjoint(reachable(merge.needs, needs))]
        yield ready
        rest = [merge for merge in rest if merge not in ready]
