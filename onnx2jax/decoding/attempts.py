"""Runs a language model in the most general way that it can be traced for."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from onnx2jax.decoding import probes
from onnx2jax.decoding.inputs import Prompts
from onnx2jax.decoding.prompts import token_counts
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.graph.static import is_traced

Run = Callable[[Prompts, tuple[int, ...]], Iterable[Any]]
"""`run(prompts, counts)` yields results. `counts` are those of a `Plan`."""


class Attempts:
    """Remembers what worked for each kind of call, since JAX remembers no failed trace."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self._found: dict[Hashable, tuple[Wiring, bool]] = {}

    def results(self, run: Run, prompts: Prompts) -> Iterator[Any]:
        """What `run` yields. If a trace fails, it begins again under narrower conditions.

        It tries the sizes that the model declares, then the limits that its traces show, then no
        stacked caches, then each number of tokens apart.
        """
        first, ids, valid, others = prompts
        can_count = valid is not None and not is_traced(valid)
        shapes = ((name, x.shape) for name, x in others.items())
        key = ids.shape, can_count, first.wiring.padded, *shapes
        wiring, is_exact = self._found.get(key, (first.wiring, False))
        while True:
            network = dataclasses.replace(first, wiring=wiring)
            counts = np.unique(token_counts(ids, valid).clip(1)).tolist() if is_exact else ()
            try:
                for result in run(prompts._replace(network=network), tuple(counts)):
                    if is_exact or wiring is not first.wiring:
                        self._found[key] = wiring, is_exact
                    yield result
                return
            except (DynamicShapeError, OperatorError):
                limited = probes.with_limits(network, others, ids.shape, self.max_length)
                if limited == wiring and network.stacked().wiring.pairs != wiring.pairs:
                    limited = dataclasses.replace(wiring, may_stack=False)
                if limited == wiring and (is_exact or not can_count):
                    raise
                wiring, is_exact = limited, limited == wiring
