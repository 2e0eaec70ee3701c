"""Cuts a traced function at its narrow places, so that a gradient keeps only what crosses them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from onnx2jax.jax_support.compat import firm_checkpoint
from onnx2jax.jax_support.equations import all_eqns, variables
from onnx2jax.transforms.jaxprs import Closure, Code, Replay

KEPT = 1 / 3
"""About this share of what a piece computes is needed again by its backward pass."""


def rematerialised(function: Closure, replay: Replay, *args: Any) -> Any:
    """`function(*args)`, computed as checkpoints of `replay(piece, *inputs)`."""
    code = function.code.pruned()
    env = {**code.known, **dict(zip(code.captured, function.captured, strict=True))}
    env |= zip(code.inputs, jax.tree.leaves(args), strict=True)
    for piece in _pieces(code):
        call = partial(replay, Closure(function.captured, piece))
        kept = call if any(eqn.effects for eqn in piece.eqns) else partial(firm_checkpoint, call)
        env |= zip(piece.outputs, kept(*(env[var] for var in piece.inputs)), strict=True)
    results = [env[x] if isinstance(x, Var) else jax.numpy.asarray(x.val) for x in code.outputs]
    return jax.tree.unflatten(code.structure, results)


def _pieces(code: Code) -> Iterator[Code]:
    """The code in consecutive pieces. Each repeats the work on weights alone that it needs."""
    data = set(code.inputs)
    steps: list[JaxprEqn] = []
    rest: list[JaxprEqn] = []
    for eqn in code.eqns:
        is_step = eqn.effects or not data.isdisjoint(variables(eqn.invars))
        (steps if is_step else rest).append(eqn)
        data.update(eqn.outvars if is_step else ())
    last_use = {var: i for i, eqn in enumerate(steps) for var in variables(eqn.invars)}
    results = dict.fromkeys(variables(code.outputs))
    for start, stop in pairwise([0, *_cuts(steps, last_use), len(steps)]):
        made = [var for eqn in steps[start:stop] for var in eqn.outvars]
        outputs = [var for var in made if var in results or last_use.get(var, -1) >= stop]
        if stop == len(steps):
            outputs += [var for eqn in rest for var in eqn.outvars if var in results]
        piece = replace(code, eqns=[*rest, *steps[start:stop]], outputs=outputs).pruned()
        read = dict.fromkeys(var for eqn in piece.eqns for var in variables(eqn.invars))
        given = data.difference(made)
        yield replace(
            piece,
            inputs=[var for var in read if var in given],
            structure=jax.tree.structure([0] * len(outputs)),
        )


def _cuts(steps: Sequence[JaxprEqn], last_use: dict[Var, int]) -> list[int]:
    """Where to cut, so that the values across cuts and the largest piece need least memory."""
    lives = [
        (index + 1, last_use[var] + 1, _bytes(var))
        for index, eqn in enumerate(steps)
        for var in eqn.outvars
        if var in last_use
    ]
    first, end, size = np.array(lives, np.int64).reshape(-1, 3).T
    changes = np.bincount(first, size, len(steps) + 1) - np.bincount(end, size, len(steps) + 1)
    width = np.cumsum(changes)
    made = (sum(_bytes(v) for e in all_eqns([eqn]) for v in e.outvars) for eqn in steps)
    work = np.cumsum([0, *made], dtype=float)

    def within(budget: float) -> list[int]:
        """Cuts that end each piece at the narrowest place in the second half of its budget."""
        cuts = [0]
        while work[-1] - work[cuts[-1]] > budget:
            low, high = np.searchsorted(work, work[cuts[-1]] + [budget / 2, budget], "right")
            high = max(high, low + 1)
            cuts.append(int(high - 1 - np.argmin(width[low:high][::-1])))
        return [cut for cut in cuts[1:] if cut < len(steps)]

    def memory(cuts: list[int]) -> float:
        crosses = np.searchsorted(cuts, first) < np.searchsorted(cuts, end)
        return size[crosses].sum() + KEPT * np.diff(work[[0, *cuts, -1]]).max()

    return min((within(work[-1] / 1.25**n) for n in range(24)), key=memory)


def _bytes(var: Var) -> int:
    """A variable's size in bytes, with a typical value for each symbolic dimension."""
    sizes = (n if isinstance(n, int) else 64 for n in getattr(var.aval, "shape", ()))
    return math.prod(sizes) * getattr(var.aval, "dtype", np.dtype(bool)).itemsize
