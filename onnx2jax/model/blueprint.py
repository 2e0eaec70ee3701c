"""`Blueprint`: what models that differ only in their weights share, compiled code included."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnx2jax import passes
from onnx2jax.frontends.source import Source
from onnx2jax.graph import analysis
from onnx2jax.graph.dtypes import Types
from onnx2jax.graph.graph import Graph, TensorSpec
from onnx2jax.graph.order import prune
from onnx2jax.model import lora
from onnx2jax.model.migrations import History
from onnx2jax.model.options import Options
from onnx2jax.model.preparer import Preparer
from onnx2jax.model.taps import Probe, probed
from onnx2jax.passes import freeze
from onnx2jax.passes.twins import add_twins
from onnx2jax.runtime.context import Setup
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.advice import Advice


class Split(NamedTuple):
    """A graph in two parts: the work on weights alone, and a program that takes its results."""

    prepare: Callable[[dict[str, Any]], dict[str, Any]]
    program: Program


@dataclass(frozen=True, eq=False)
class Blueprint:
    graph: Graph  # As the options left it. Its own weights are the constants.
    by_value: frozenset[str]  # The inputs that decide sizes.
    params: Types
    buffers: Types
    history: History  # How the weights differ from those of earlier format versions.
    learnt: frozenset[str]  # The params, and what would be among them but for `trainable=`.
    # A pickle holds these two and the weights. The source lacks the tensors that are weights.
    source: Source
    options: Options
    advice: Advice = field(default_factory=Advice)
    # The jitted functions of its `Decoder`s.
    compiled: dict[Any, Any] = field(default_factory=dict, init=False)
    # With adapters, the fields above are those of the adapted graph.
    base: "Blueprint | None" = None
    adapters: tuple[lora.Adapter, ...] = ()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.graph.spec, self.graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.graph.spec, self.graph.outputs))

    @cached_property
    def updating(self) -> Program:
        """The program that also gives the next values of the weights that the graph assigns."""
        graph = add_twins(prune(self.graph) if self.base else self.graph)
        graph = passes.optimised(graph) if self.options.optimise else graph
        fixed = analysis.fixed_tensors(graph, [*graph.weights, *self.by_value])
        options, wanted = self.options, analysis.wanted_tensors(graph, fixed)
        dtype = None if options.dtype in (None, "float64") else np.dtype(options.dtype)
        setup = Setup(wanted, dtype, options.optimise, options.remat)
        return Program(graph, setup, self.by_value, self.advice)

    @cached_property
    def program(self) -> Program:
        """The program for weights as the source stores them."""
        graph, setup = self.updating.graph, self.updating.setup
        if not graph.updates:
            return self.updating
        return Program(prune(graph.replace(updates={})), setup, self.by_value, self.advice)

    @cached_property
    def frozen(self) -> Split:
        graph, setup = self.program.graph, self.program.setup
        if not self.options.optimise:
            return Split(dict, self.program)
        early, rest = freeze.split(graph, self.weights, setup)
        return Split(Preparer(early, setup), Program(rest, setup, self.by_value, self.advice))

    @cached_property
    def probed(self) -> Callable[[Probe], "Blueprint"]:
        """Gives the variant with taps and patches. The latest keep their compiled code."""

        def variant(probe: Probe) -> Blueprint:
            return replace(self, graph=probed(self.graph, probe))

        kept = lru_cache(64)(variant)
        return lambda probe: variant(probe) if probe.built_in else kept(probe)

    @cached_property
    def adapted(self) -> Callable[[tuple[lora.Adapter, ...]], "Blueprint"]:
        """Gives the variant with adapters. Each is kept, so that its models share one structure."""

        @cache
        def adapted(adapters: tuple[lora.Adapter, ...]) -> Blueprint:
            return replace(
                self,
                graph=lora.adapted(self.graph, self.weights, adapters),
                params=lora.types_of(adapters, self.weights),
                buffers=self.weights,
                history=replace(self.history, moved=set()),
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
        return self.history.leaf_keys(self.weights)
