"""Reads the name stack of each instruction from the text of a program that XLA has compiled."""

import codecs
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from onnx2jax.jax_support import compat

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = .*? ([a-z][\w\-]*)\(([^)]*)")
_WORD = re.compile(r"[\w.\-]+")
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|computations?)=(\{[^}]*\}|[%\w.\-]+)")
_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')


class Instruction(NamedTuple):
    stack: str  # With those of the loops and branches around it in front.
    holds_others: bool


UNKNOWN = Instruction("", False)


class _Line(NamedTuple):
    name: str
    opcode: str
    operands: list[str]
    called: list[str]  # Computations.
    stack: str


def of_program(name: str, used: Collection[str]) -> dict[str, Instruction]:
    """The instructions of the live program that has this name, and most of those `used`."""
    found = map(parsed, compat.live_programs(name))
    return max(found, key=lambda x: (len(x.keys() & used), -len(x)), default={})


def parsed(text: str) -> dict[str, Instruction]:
    """The instructions by name. A fusion has the stack of its product, if it holds one."""
    bodies = _computations(text)

    def stack_of_reader(name: str, body: list[_Line]) -> Iterator[str]:
        for line in (line for line in body if name in line.operands):
            inner = bodies.get(line.called[0], []) if line.opcode == "fusion" else []
            place = [str(line.operands.index(name))]
            for parameter in (x for x in inner if x.opcode == "parameter" and x.operands == place):
                yield from stack_of_reader(parameter.name, inner)
            yield line.stack

    def stacks(line: _Line, body: list[_Line]) -> Iterator[str]:
        fused = [x for name in line.called for x in bodies[name] if line.opcode == "fusion"]
        products = [x for x in (line, *fused) if x.opcode in ("dot", "convolution")]
        yield from (x.stack for x in (*products, line, *reversed(fused)))
        # XLA splits products and sums into steps, of which only the last keeps the name.
        if products or any(x.opcode == "reduce-window" for x in (line, *fused)):
            yield from stack_of_reader(line.name, body)

    instructions, around = {}, dict[str, str]()
    for computation, body in reversed(bodies.items()):  # The text has each before its callers.
        for line in body:
            stack = f"{around.get(computation, '')}/{next(filter(None, stacks(line, body)), '')}"
            holds_others = line.opcode in ("while", "conditional", "call")
            instructions[line.name] = Instruction(stack, holds_others)
            around |= dict.fromkeys(line.called, stack)
    return instructions


def _computations(text: str) -> dict[str, list[_Line]]:
    bodies: dict[str, list[_Line]] = {}
    body: list[_Line] = []
    for line in text.split("\n"):
        if found := _INSTRUCTION.match(line):
            name, opcode, operands = found.groups()
            called = [x for x in _WORD.findall(" ".join(_CALLED.findall(line))) if x in bodies]
            operands = _WORD.findall(re.sub(r"/\*.*?\*/", "", operands))
            body.append(_Line(name, opcode, operands, called, _stack(line)))
        elif found := _COMPUTATION.match(line):
            body = bodies[found[1]] = []
    return bodies


def _stack(line: str) -> str:
    """An instruction's name stack, without the primitive at its end."""
    found = _NAME.search(line)
    text = codecs.decode(found[1], "unicode_escape").encode("latin-1") if found else b""
    return text.decode(errors="replace").rpartition("/")[0]
