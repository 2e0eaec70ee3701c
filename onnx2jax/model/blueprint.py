"""What models that differ only in their weights share, compiled code included."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from onnx2jax import passes
from onnx2jax.frontends.source import Source
from onnx2jax.graph import analysis
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.order import prune
from onnx2jax.model import lora
from onnx2jax.model.lora import Types
from onnx2jax.model.migrations import Changes
from onnx2jax.model.options import Options
from onnx2jax.model.taps import Probe, probed
from onnx2jax.passes import freeze
from onnx2jax.passes.twins import add_twins
from onnx2jax.runtime.context import Setup
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.advice import Advice


@dataclass(frozen=True, eq=False)
class Blueprint:
    graph: Graph  # As the options left it. Its own weights are the constants.
    by_value: frozenset[str]  # The inputs that decide sizes.
    params: Types
    buffers: Types
    changes: Changes  # Since the earlier format versions.
    learnt: frozenset[str]  # The params, and what would be among them but for `trainable=`.
    # With the weights, these two make the model again. The source lacks what the weights hold.
    source: Source
    options: Options
    advice: Advice = field(default_factory=Advice)
    # With adapters, the fields above are those of the adapted graph.
    base: "Blueprint | None" = None
    adapters: tuple[lora.Adapter, ...] = ()

    @cached_property
    def updating(self) -> Program:
        """Also gives the next values of the weights that the graph assigns."""
        graph = add_twins(prune(self.graph) if self.base else self.graph)
        graph = passes.optimised(graph) if self.options.optimise else graph
        fixed = analysis.fixed_tensors(graph, [*graph.weights, *self.by_value])
        options, wanted = self.options, analysis.wanted_tensors(graph, fixed)
        dtype = None if options.dtype in (None, "float64") else np.dtype(options.dtype)
        setup = Setup(wanted, dtype, options.optimise, options.remat)
        return Program(graph, setup, self.by_value, self.advice)

    @cached_property
    def program(self) -> Program:
        """For weights as the source stores them."""
        graph, setup = self.updating.graph, self.updating.setup
        if not graph.updates:
            return self.updating
        return Program(prune(graph.replace(updates={})), setup, self.by_value, self.advice)

    @cached_property
    def frozen(self) -> tuple[Callable[..., dict[str, Any]], Program]:
        """The function that prepares the weights, and the program for its result."""
        graph, setup = self.program.graph, self.program.setup
        if not self.options.optimise:
            return lambda weights, _: dict(weights), self.program
        early, rest = freeze.split(graph, self.weights, setup)
        return freeze.preparer(early, setup), Program(rest, setup, self.by_value, self.advice)

    @cached_property
    def probed(self) -> Callable[[Probe], "Blueprint"]:
        """The latest ones are kept, and with them their compiled code."""
        return lru_cache(64)(lambda probe: replace(self, graph=probed(self.graph, probe)))

    @cached_property
    def adapted(self) -> Callable[[tuple[lora.Adapter, ...]], "Blueprint"]:
        """Models with the same adapters get one pytree structure."""

        @cache
        def adapted(adapters: tuple[lora.Adapter, ...]) -> Blueprint:
            return replace(
                self,
                graph=lora.adapted(self.graph, self.weights, adapters),
                params=lora.types_of(adapters, self.weights),
                buffers=self.weights,
                changes=Changes(self.changes.merged),
                base=self,
                adapters=adapters,
            )

        return adapted

    @cached_property
    def weights(self) -> Types:
        return {**self.params, **self.buffers}

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The keys of a model's leaves. Weights that the source merged share one."""
        shared = {name: old for old, names in self.changes.merged.items() for name in names}
        return tuple(dict.fromkeys(shared.get(name, name) for name in self.weights))
