"""Runs a language model in the most general way that it can be traced for."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from onnx2jax.decoding import probes
from onnx2jax.decoding.inputs import Prompts
from onnx2jax.decoding.prompts import token_counts
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.graph.static import is_traced

Run = Callable[[Prompts, tuple[int, ...]], Iterable[Any]]
"""`run(prompts, counts)` yields results. `counts` are those of a `Plan`."""


Way = TypeVar("Way")


class Attempts:
    """Remembers what worked for each kind of call, since JAX remembers no failed trace."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self._found: dict[Hashable, Any] = {}

    def narrowing(
        self,
        key: Hashable,
        way: Way,
        run: Callable[[Way], Iterable[Any]],
        narrower: Callable[[Way], Way],
    ) -> Iterator[Any]:
        """What `run(way)` yields. If a trace fails, it begins again while a `narrower` way is left.

        A later call with the same `key` begins with the way that worked.
        """
        first, way = way, self._found.get(key, way)
        while True:
            try:
                for result in run(way):
                    if way is not first:
                        self._found[key] = way
                    yield result
                return
            except (DynamicShapeError, OperatorError):
                failed, way = way, narrower(way)
                if way == failed:
                    raise

    def results(self, run: Run, prompts: Prompts) -> Iterator[Any]:
        """What `run` yields for the decoder, under the widest conditions that can be traced.

        It tries the sizes that the model declares, then the limits that its traces show, then no
        stacked caches, then each number of tokens apart.
        """
        first, ids, valid, others = prompts
        can_count = valid is not None and not is_traced(valid)

        def attempt(way: tuple[Wiring, bool]) -> Iterable[Any]:
            wiring, is_exact = way
            counts = np.unique(token_counts(ids, valid).clip(1)).tolist() if is_exact else ()
            return run(prompts._replace(network=replace(first, wiring=wiring)), tuple(counts))

        def narrower(way: tuple[Wiring, bool]) -> tuple[Wiring, bool]:
            network = replace(first, wiring=(wiring := way[0]))
            limited = probes.with_limits(network, others, ids.shape, self.max_length)
            if limited == wiring and network.stacked().wiring.pairs != wiring.pairs:
                limited = replace(wiring, may_stack=False)
            return limited, limited == wiring and can_count

        key = ids.shape, can_count, first.wiring.padded, *((n, x.shape) for n, x in others.items())
        return self.narrowing(key, (first.wiring, False), attempt, narrower)
