"""Rebuilds While and Case from TensorFlow 1's dataflow form of control flow.

In that form a loop is a frame that values Enter and Exit, and a branch is whatever lies between
Switch nodes and the Merge nodes that join their outputs again.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.frontends.tf.parsing.backward_frames import by_order, without_stacks
from onnx2jax.frontends.tf.parsing.operations import ARGUMENT, Function, Operation, Ref, ordered
from onnx2jax.graph.limits import check_nesting

Frame = tuple[str, ...]
Guard = Mapping[Ref, int]
"""For each predicate that decides whether a tensor is computed, the value that it must have."""

_PRIMITIVES = ("Enter", "Exit", "Switch", "Merge", "NextIteration")
_SPELLINGS = {f"Ref{op}": op for op in _PRIMITIVES}
_SWITCHES = ("Switch", "_SwitchN")
_REFERENCE_WRITES = {"Assign", "AssignAdd", "AssignSub"} | {
    f"Scatter{form}{name}" for form in ("", "Nd") for name in ("Update", "Add", "Sub", "Min", "Max")
}
_EFFECTS = re.compile(
    "^(Random|TruncatedNormal|Multinomial|Assign|(Resource)?Scatter(Nd)?[A-Z][a-z]{2,})"
)
# Two Merge nodes that share only such operations can be computed apart.
_FREE = (*_SWITCHES, "Identity", "RefIdentity", "Const", "NoOp")


def structured(
    arguments: tuple[Ref, ...], operations: Sequence[Operation], results: tuple[Ref, ...]
) -> Function:
    """A function of the operations, with While and Case in place of their frames and switches."""
    operations = [o.replace(op=_SPELLINGS[o.op]) if o.op in _SPELLINGS else o for o in operations]
    for operation in operations:
        if operation.op in (*_PRIMITIVES, *_SWITCHES, "LoopCond"):
            wanted = 2 if operation.op in _SWITCHES else 1
            if len(operation.inputs) < wanted:
                raise ModelError(f"{operation} has too few inputs")
    operations = without_stacks(operations, (*_PRIMITIVES, *_SWITCHES, "LoopCond"))
    if any(operation.op == "Enter" for operation in operations):
        operations = _with_loops(operations)
    return Function(arguments, _with_late_assignments(_with_branches(operations)), results)


def _with_late_assignments(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The operations, with each assignment of a reference variable as late as it can be."""
    waits: dict[str, int] = {}
    for operation in operations:
        before = max((waits.get(name, 0) for name in operation.needs), default=0)
        waits[operation.name] = before + (operation.op in _REFERENCE_WRITES)
    return tuple(sorted(operations, key=lambda operation: waits[operation.name]))


def _passing(operation: Operation, *inputs: Ref, after: tuple[str, ...] = ()) -> Operation:
    """An operation of the same name whose outputs are `inputs`."""
    return Operation(operation.name, "RefIdentity", inputs, after)


def _free_names(
    operations: Sequence[Operation], results: Iterable[Ref], bound: Iterable[Ref] = ()
) -> tuple[tuple[Ref, ...], tuple[str, ...]]:
    """The outer tensors that `operations` read, and the outer operations that they wait for."""
    inside, bound = {operation.name for operation in operations}, set(bound)
    refs = dict.fromkeys([*(ref for o in operations for ref in o.inputs), *results])
    after = dict.fromkeys(name for o in operations for name in o.after if name not in inside)
    outer = (r for r in refs if r not in bound and (r[0] not in inside or r[1] == ARGUMENT))
    return tuple(outer), tuple(after)


def _with_loops(operations: Sequence[Operation]) -> list[Operation]:
    """The operations with a While in place of each frame."""
    members: dict[Frame, list[Operation]] = defaultdict(list)
    output_frames: dict[str, Frame] = {}
    back_edges = {operation.name for operation in operations if operation.op == "NextIteration"}
    for operation in ordered(operations, late=back_edges):
        frame = max((output_frames.get(name, ()) for name in operation.needs), key=len, default=())
        if operation.op == "Enter":
            frame += (str(operation.attributes.get("frame_name")),)
            check_nesting(len(frame))
        members[frame].append(operation)
        output_frames[operation.name] = frame[:-1] if operation.op == "Exit" else frame
    for frame in sorted(filter(None, members), key=len, reverse=True):
        members[frame[:-1]] += _loop(frame[-1], members[frame])
    return members[()]


def _loop(frame: str, members: Sequence[Operation]) -> list[Operation]:
    """A While, and the operations that give its results the names of the frame's exits."""
    by_op: dict[str, dict[str, Operation]] = defaultdict(dict)
    for operation in members:
        by_op[operation.op][operation.name] = operation
    enters, nexts, conds = by_op["Enter"], by_op["NextIteration"], by_op["LoopCond"]
    merges = [m for m in by_op["Merge"].values() if any(name in nexts for name, _ in m.inputs)]
    switches = {name: s for name, s in by_op["Switch"].items() if s.inputs[1][0] in conds}
    starts = [enters[name].inputs[0] for m in merges for name, _ in m.inputs if name in enters]
    updates = [ref for merge in merges for ref in merge.inputs if ref[0] in nexts]
    if len(conds) != 1 or not len(starts) == len(updates) == len(merges):
        raise ModelError(
            f"the loop '{frame}' is malformed: it needs one LoopCond, and an Enter and a "
            f"NextIteration for each Merge"
        )

    state = [(merge.name, ARGUMENT) for merge in merges]
    inner = {o.name: o for o in members if o.op != "Exit"}
    inner |= {merge.name: _passing(merge, ref) for merge, ref in zip(merges, state, strict=True)}
    inner |= {name: _passing(s, s.inputs[0], s.inputs[0]) for name, s in switches.items()}
    for operation in (*enters.values(), *nexts.values(), *conds.values()):
        inner[operation.name] = _passing(operation, operation.inputs[0], after=operation.after)
    needs = {name: operation.needs for name, operation in inner.items()}

    def part(results: Sequence[Ref]) -> list[Operation]:
        needed = reachable((name for name, _ in results), needs)
        return [operation for name, operation in inner.items() if name in needed]

    proceed = [(name, 0) for name in conds]
    fixed, _ = _free_names(part([*proceed, *updates]), (), state)
    _, after = _free_names(list(inner.values()), ())
    arguments = (*state, *fixed)
    functions = {
        "cond": Function(arguments, _with_branches(part(proceed)), tuple(proceed)),
        "body": Function(arguments, _with_branches(part(updates)), (*updates, *fixed)),
    }
    loop = Operation(f"{next(iter(conds))}/While", "While", (*starts, *fixed), after, functions)

    positions = {merge.name: index for index, merge in enumerate(merges)}
    exits = []
    for operation in by_op["Exit"].values():
        source = operation.inputs[0][0]
        while source in by_op["Identity"] and by_op["Identity"][source].inputs:
            source = by_op["Identity"].pop(source).inputs[0][0]
        if source not in switches or switches[source].inputs[0][0] not in positions:
            raise ModelError(f"{operation} does not come from a variable of its loop")
        exits.append(_passing(operation, (loop.name, positions[switches[source].inputs[0][0]])))
    return [loop, *exits]


def _with_branches(operations: Sequence[Operation], depth: int = 1) -> tuple[Operation, ...]:
    """The operations, sorted, with a Case in place of each outermost branch."""
    operations = ordered(operations)
    if not any(operation.op in _SWITCHES for operation in operations):
        return tuple(operations)
    check_nesting(depth)
    branching = _Branching(operations)
    merges = [o for o in operations if o.name in branching.choices and not branching.guards[o.name]]
    kept = {o.name: o for o in operations if not branching.guards[o.name] and o.op not in _SWITCHES}
    for group in branching.groups(merges):
        for order, part in enumerate(by_order(group, branching.operations)):
            if order and not branching.can_repeat(part):
                kept |= {merge.name: Operation(merge.name, merge.op) for merge in part}
            else:
                kept |= {operation.name: operation for operation in branching.case(part, depth)}
    return tuple(ordered(list(kept.values())))


class _Branching:
    """Finds the guard of each operation in a sorted list, and builds Case operations."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = {operation.name: operation for operation in operations}
        self.positions = {name: index for index, name in enumerate(self.operations)}
        self.guards: dict[str, Guard] = {}
        # For a Merge, the predicate, and the input that arrives for each of its values.
        self.choices: dict[str, tuple[Ref, list[Ref]]] = {}
        self.copied_from: dict[Ref, Ref] = {}
        for operation in operations:
            if operation.op == "Identity" and operation.inputs:
                self.copied_from[operation.name, 0] = self.original(operation.inputs[0])
            guards = [self.guard_of(ref) for ref in operation.inputs]
            if operation.op == "Merge":
                self.guards[operation.name] = self.merged(operation, guards)
            else:
                guards += [self.guards.get(name, {}) for name in operation.after]
                self.guards[operation.name] = {k: v for guard in guards for k, v in guard.items()}
            check_nesting(len(self.guards[operation.name]))

    def original(self, ref: Ref) -> Ref:
        return self.copied_from.get(ref, ref)

    def predicate(self, operation: Operation) -> Ref | None:
        return self.original(operation.inputs[1]) if operation.op in _SWITCHES else None

    def guard_of(self, ref: Ref) -> Guard:
        name, index = ref
        if index == ARGUMENT or name not in self.operations:
            return {}
        predicate = self.predicate(self.operations[name])
        return {**self.guards[name], predicate: index} if predicate else self.guards[name]

    def merged(self, merge: Operation, guards: Sequence[Guard]) -> Guard:
        """The guard of a Merge's result. Notes in `choices` which predicate selects its input."""
        for predicate in guards[0] if len(guards) > 1 else ():
            inputs = {g.get(predicate): ref for g, ref in zip(guards, merge.inputs, strict=True)}
            if inputs.keys() == set(range(len(guards))):
                self.choices[merge.name] = predicate, [inputs[i] for i in range(len(guards))]
        return {k: v for k, v in guards[0].items() if all(g.get(k) == v for g in guards)}

    def region(self, predicate: Ref, results: Iterable[Ref]) -> dict[str, Operation]:
        """The operations between the switches on a predicate and `results`."""
        found: dict[str, Operation] = {}
        stack = [name for name, index in results if index != ARGUMENT]
        while stack:
            operation = self.operations.get(stack.pop())
            if operation is None or operation.name in found:
                continue
            if self.predicate(operation) == predicate:
                count = min(operation.attributes.get("num_outs", 2), len(self.operations))
                copies = [operation.inputs[0]] * count
                found[operation.name] = _passing(operation, *copies, after=operation.after)
            elif self.guards[operation.name] or operation.op in _SWITCHES:
                found[operation.name] = operation
            else:
                continue
            stack += found[operation.name].needs
        return {name: found[name] for name in sorted(found, key=self.positions.__getitem__)}

    def awaited(self, merge: Operation, value: int) -> list[Ref]:
        """The operations in one branch that a Merge waits for, such as an Assert."""
        predicate = self.choices[merge.name][0]
        return [(x, 0) for x in merge.after if self.guards.get(x, {}).get(predicate) == value]

    def branches_of(self, merge: Operation) -> dict[str, Operation]:
        predicate, refs = self.choices[merge.name]
        awaited = (ref for value in range(len(refs)) for ref in self.awaited(merge, value))
        return self.region(predicate, [*refs, *awaited])

    def groups(self, merges: Sequence[Operation]) -> Iterator[list[Operation]]:
        """Groups the Merge nodes whose branches share work, so that one Case serves a group."""
        links: dict[str, list[str]] = defaultdict(list)
        for merge in merges:
            links[merge.name] += []
            for name, operation in self.branches_of(merge).items():
                if operation.op not in _FREE:
                    links[merge.name].append(name)
                    links[name].append(merge.name)
        waiting = {merge.name: merge for merge in merges}
        while waiting:
            first = next(iter(waiting))
            linked = sorted(reachable([first], links) & waiting.keys())
            alike = [name for name in linked if self.choices[name][0] == self.choices[first][0]]
            yield [waiting.pop(name) for name in alike]

    def can_repeat(self, merges: Sequence[Operation]) -> bool:
        """Whether the branches neither draw random numbers nor assign variables."""
        regions = (self.branches_of(merge).values() for merge in merges)
        return not any(_EFFECTS.search(o.op) for region in regions for o in region)

    def case(self, merges: Sequence[Operation], depth: int) -> list[Operation]:
        """A Case, and the operations that give its results the names of the Merge nodes."""
        name, predicate = f"{merges[0].name}/Case", self.choices[merges[0].name][0]
        branches: list[tuple[list[Operation], tuple[Ref, ...]]] = []
        for refs in zip(*(self.choices[merge.name][1] for merge in merges), strict=True):
            # The second output of a Merge tells which of its inputs arrived.
            positions = [m.inputs.index(ref) for m, ref in zip(merges, refs, strict=True)]
            indices = [
                Operation(f"{m.name}/index", "Const", attributes={"value": np.int32(index)})
                for m, index in zip(merges, positions, strict=True)
            ]
            awaited = (ref for merge in merges for ref in self.awaited(merge, len(branches)))
            region = [*self.region(predicate, [*refs, *awaited]).values(), *indices]
            branches.append((region, (*refs, *((index.name, 0) for index in indices))))
        free = [_free_names(region, results) for region, results in branches]
        arguments = tuple(dict.fromkeys(ref for refs, _ in free for ref in refs))
        after = tuple(name for _, names in free for name in names)
        functions = tuple(
            Function(arguments, _with_branches(region, depth + 1), results)
            for region, results in branches
        )
        return [
            Operation(name, "Case", (predicate, *arguments), after, {"branches": functions}),
            *(
                _passing(merge, (name, index), (name, index + len(merges)), after=merge.after)
                for index, merge in enumerate(merges)
            ),
        ]
