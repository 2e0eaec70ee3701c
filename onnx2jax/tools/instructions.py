"""Reads the name stack of each instruction from the compiled programs that a profile holds.

`jax.profiler.ProfileData` does not show them, and their messages have no public Python class.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from onnx2jax.frontends.wire import fields, varints

# The numbers of fields, in tsl's xplane.proto and in XLA's hlo.proto and xla_data.proto.
_PLANES, _PLANE_NAME, _EVENTS, _MAP_VALUE, _EVENT_NAME, _STATS, _BYTES = 1, 2, 4, 2, 2, 5, 6
_MODULE, _COMPUTATIONS, _COMPUTATION_ID, _INSTRUCTIONS = 1, 3, 5, 2
_NAME, _OPCODE, _METADATA, _OP_NAME, _PARAMETER, _ID, _OPERANDS, _CALLED = 1, 2, 7, 2, 9, 35, 36, 38
_OWN_BITS = 2**32 - 1  # An instruction's id may have that of its computation in front.


class Instruction(NamedTuple):
    stack: str  # With those of the loops and branches around it in front.
    holds_others: bool


UNKNOWN = Instruction("", False)


class Line(NamedTuple):
    """An instruction as its program states it. It names others, and computations, by their ids."""

    id: int
    name: str
    opcode: str
    operands: list[int]
    called: list[int]
    stack: str = ""
    parameter: int = 0


Bodies = dict[int, list[Line]]
"""The computations of a program. Each comes before its callers."""


def in_profile(profile: bytes, wanted: Collection[str]) -> dict[str, dict[str, Instruction]]:
    """The instructions of the `wanted` programs, which are named like `jit_f(3)`."""
    planes = map(fields, fields(profile)[_PLANES])
    entries = (
        x for plane in planes if plane[_PLANE_NAME] == [b"/host:metadata"] for x in plane[_EVENTS]
    )
    events = (fields(x) for entry in entries for x in fields(entry)[_MAP_VALUE])
    return {
        name: attributed(_bodies(program))
        for event in events
        if (name := _text(event[_EVENT_NAME])) in wanted
        for stat in event[_STATS]
        for program in fields(stat)[_BYTES]
    }


def attributed(bodies: Bodies) -> dict[str, Instruction]:
    """The instructions by name. A fusion has the stack of its product, if it holds one."""

    def stack_of_reader(read: int, body: list[Line]) -> Iterator[str]:
        for line in (line for line in body if read in line.operands):
            inner = bodies[line.called[0]] if line.opcode == "fusion" else []
            place = line.operands.index(read)
            for parameter in (x for x in inner if x.opcode == "parameter" and x.parameter == place):
                yield from stack_of_reader(parameter.id, inner)
            yield line.stack

    def stacks(line: Line, body: list[Line]) -> Iterator[str]:
        fused = [x for called in line.called for x in bodies[called] if line.opcode == "fusion"]
        products = [x for x in (line, *fused) if x.opcode in ("dot", "convolution")]
        yield from (x.stack for x in (*products, line, *reversed(fused)))
        # XLA splits products and sums into steps, of which only the last keeps the name.
        if products or any(x.opcode == "reduce-window" for x in (line, *fused)):
            yield from stack_of_reader(line.id, body)

    instructions, around = {}, dict[int, str]()
    for computation, body in reversed(bodies.items()):
        for line in body:
            stack = f"{around.get(computation, '')}/{next(filter(None, stacks(line, body)), '')}"
            holds_others = line.opcode in ("while", "conditional", "call")
            instructions[line.name] = Instruction(stack, holds_others)
            around |= dict.fromkeys(line.called, stack)
    return instructions


def _bodies(program: bytes) -> Bodies:
    computations = map(fields, fields(fields(program)[_MODULE][0])[_COMPUTATIONS])
    return {sum(x[_COMPUTATION_ID]): list(map(_line, x[_INSTRUCTIONS])) for x in computations}


def _line(data: bytes) -> Line:
    found = fields(data)  # A number that is 0 is left out, so its list is empty.
    own, *operands = (n & _OWN_BITS for n in (sum(found[_ID]), *_numbers(found[_OPERANDS])))
    name, opcode, called = _text(found[_NAME]), _text(found[_OPCODE]), _numbers(found[_CALLED])
    stack = _text(fields(b"".join(found[_METADATA]))[_OP_NAME]).rpartition("/")[0]
    return Line(own, name, opcode, operands, called, stack, sum(found[_PARAMETER]))


def _numbers(packed: list[bytes]) -> list[int]:
    data = b"".join(packed)
    return varints(data, 0, sum(byte < 0x80 for byte in data))[0]


def _text(field: list[bytes]) -> str:
    return b"".join(field).decode(errors="replace")
