"""Adds up the bytes that the kernels of a compiled GPU program read and write.

A kernel is taken to read each entry that it needs once, and no cache to keep any between kernels.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

_FREE = ["after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"]
_SLICES = "dynamic-slice", "gather", "slice"
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # With the position of what is written.
_LINE = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.M)


class Step(NamedTuple):
    """An instruction of XLA's."""

    name: str
    type: str
    op: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self):
        """The bits of an entry, and the number of entries, for each array of the result."""
        found = re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", self.type)
        return [(int(n or 8), math.prod(map(int, re.findall(r"\d+", d)))) for _, n, d in found]

    @property
    def entries(self):
        return max((count for _, count in self.arrays), default=0)

    @property
    def bytes(self):
        return sum(bits * count for bits, count in self.arrays) / 8


def traffic(program, trips=1):
    """The bytes and the kernels of one run. A loop that ends at run time makes so many `trips`."""
    bodies = re.findall(r"^(ENTRY )?%(\S+) [^\n]*{$(.*?)^}", program.as_text(), re.S | re.M)
    code = {entry.strip() or name: _steps(body) for entry, name, body in bodies}

    def total(name):
        found = Counter()
        for step in code[name].values():
            called = re.findall(r"%([\w.-]+)", step.attributes.partition("metadata=")[0])
            called = [name for name in called if name in code]
            if step.op == "while":
                known = re.search(r'"known_trip_count":{"n":"(\d+)"', step.attributes)
                once = sum(map(total, called), Counter())
                found += {key: n * (int(known[1]) if known else trips) for key, n in once.items()}
            elif step.op in ("call", "conditional"):
                found += max(map(total, called), key=lambda branch: branch["bytes"])
            elif step.op in ("fusion", "fusion-start"):
                found += {"bytes": _of_fusion(code[called[0]]), "kernels": 1}
            elif step.op not in _FREE and not step.op.endswith("-done"):
                found += {"bytes": _of_plain(step, code[name]), "kernels": 1}
        return found

    found = total("ENTRY")
    return found["bytes"], found["kernels"]


def _steps(body):
    lines = _LINE.findall(body)
    return {n: Step(n, t, op, re.findall(r"%([\w.-]+)", xs), rest) for n, t, op, xs, rest in lines}


def _of_plain(step, steps):
    """A library's call also returns its workspace, which it hardly touches."""
    bits, count = step.arrays[0]
    return bits * count / 8 + sum(steps[name].bytes for name in step.operands)


def _of_fusion(steps):
    """Follows the number of entries that are needed back from the results to the parameters."""
    needed, moved = Counter(), 0

    def write(step):
        if step.op in ("tuple", "bitcast"):
            return sum(write(steps[name]) for name in step.operands)
        if step.op in _IN_PLACE:
            step = steps[step.operands[_IN_PLACE[step.op]]]
        needed[step.name] = step.entries
        return step.bytes

    moved += write(list(steps.values())[-1])
    for step in reversed(steps.values()):
        share = min(needed[step.name] / max(step.entries, 1), 1)
        moved += share * step.bytes * (step.op == "parameter")
        for index, operand in enumerate(map(steps.get, step.operands)):
            is_cut = index == 0 and step.op in _SLICES
            needed[operand.name] += share * (step if is_cut else operand).entries
    return moved
