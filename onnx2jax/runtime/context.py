"""What a rule can ask of the interpreter, and how it says that a stage must end."""

import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from onnx2jax.errors import DynamicShapeError
from onnx2jax.graph import static
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.static import Env, Value, is_static, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.sizes.max_sizes import pad_to_bound
from onnx2jax.sizes.symbols import Sizes
from onnx2jax.transforms.jaxprs import Closure
from onnx2jax.transforms.pipeline import finished


class Pause(Exception):
    """Raised by a node that cannot go on in this stage. It is no error.

    The node is tried again in the next one, where `reads` are static. With nothing to read, it runs
    between the stages. `option` tells the user how to convert the model so that no node waits.
    """

    def __init__(self, cause: str, reads: Env | None = None, option: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.reads = cause, reads or {}
        self.option = option or "constants={name: value} to fix the input that decides it"

    @classmethod
    def for_host(cls, node: Node) -> "Pause":
        return cls(f"{node} works on strings or maps")


def unrounded(name: str) -> str:
    """The key of a 16-bit tensor's value as it was computed, in float32."""
    return f"{name} (unrounded)"


def collector(name: str) -> str:
    """The key of the float32 value in which subgraphs sum their gradients for a 16-bit tensor."""
    return f"{name} (collector)"


def values_of(names: Iterable[str], env: Env) -> Env:
    """The named tensors, each with its unrounded value if it has one."""
    return {key: env[key] for name in names for key in (name, unrounded(name)) if key in env}


class Ambient(NamedTuple):
    """Run-time values that reach every node without being one of its inputs."""

    rng: Array | None = None
    # The trip number of each enclosing loop, so that every trip draws other random numbers.
    trips: tuple[Array, ...] = ()
    # False stops loops: after a fault, and in the branches and trips that `vmap` runs in vain.
    live: Array | None = None

    def within(self, live: Any) -> "Ambient":
        return self._replace(live=live if self.live is None else live & self.live)


@dataclass(frozen=True, eq=False)
class Setup:
    """How all the nodes of a model are computed."""

    # Tensors that some size is computed from, and that are worth computing on the host.
    wanted: Collection[str] = ()
    dtype: np.dtype | None = None
    optimise: bool = True
    remat: bool = False
    # The fields below belong to one stage.
    can_read: bool = True  # A later stage can get this one's results as static values.
    sizes: Sizes | None = None  # The symbols for bounded sizes, if it is traced with any.
    pads: bool = False  # Whether results get the bounds of `max_sizes=`, or their exact sizes.
    x64: bool = True  # The caller's setting, which the user's own code keeps.

    def finish(self, function: Closure, *args: Any) -> Any:
        """Calls a traced stage or loop body through the transformations that the options choose."""
        return finished(function, *args, optimise=self.optimise, remat=self.remat)


RunSubgraph = Callable[["Context", Graph, Env], list[Value]]
"""Computes a graph's outputs from its inputs and captures."""


@dataclass(frozen=True)
class Context:
    """A node as it is being computed. A rule whose first parameter is `ctx` gets this."""

    node: Node
    env: Env
    setup: Setup
    run: RunSubgraph
    ambient: Ambient = field(default_factory=Ambient)
    # The node runs between stages, where values can be read.
    between_stages: bool = False

    def replace(self, **changes: Value) -> "Context":
        return dataclasses.replace(self, **changes)

    def call(self, graph: Graph, *args: Value) -> list[Value]:
        """Runs a subgraph of the node."""
        env = values_of([*graph.captures, *map(collector, graph.captures)], self.env)
        return self.run(self, graph, env | dict(zip(graph.inputs, args, strict=True)))

    def read(self, x: Value, reason: str, option: str | None = None) -> np.ndarray:
        """The static value of `x`, which ends the stage if need be."""
        if is_static(x) or self.between_stages:
            return static.to_host(x)
        key = self.node, reason
        if key not in self.env:
            raise Pause(f"{self.node} {reason}", {key: x}, option)
        return self.env[key]

    def trim(self, size: Value, padded: Sequence[Value], axes: Sequence[int]) -> list[Value]:
        """Cuts arrays down to their first `size` entries, or pads them to the user's bound."""
        node = self.node
        if node.bound is not None:
            self.note_size(size)
            if self.setup.pads and not self.between_stages:
                return pad_to_bound(node.bound, to_device(size), padded, axes, self.setup.sizes)
        # The next stage reuses what this one computed; XLA drops the copy that is traced again.
        padded = self.env.setdefault((node, "padded"), list(padded))
        option = f"max_sizes={{'{node.writes[0]}': n}} to pad it"
        size = static.scalar(self.read(size, "has a result whose size depends on data", option))
        return [x[(slice(None),) * a + (slice(size),)] for x, a in zip(padded, axes, strict=True)]

    def note_size(self, size: Value) -> None:
        """Stores and checks the true size of a result that the user has bounded."""
        node, option = self.node, "max_loop_iterations" if self.node.subgraphs else "max_sizes"
        self.env[node.size_output] = size = to_device(size).astype(np.int64)
        message = f"its result has the size {{}}, above its bound of {node.bound}; raise {option}"
        is_within, padded = size <= node.bound, node.padded_outputs
        require(is_within, message, size, tensors=padded, error=DynamicShapeError)

    def key(self, seed: float | None = None) -> Array:
        """A random key for this node and loop trip: from `rng=`, else from the node's `seed`."""
        if self.ambient.rng is not None:
            key = jax.random.fold_in(self.ambient.rng, zlib.crc32(self.node.writes[0].encode()))
        elif seed is not None:
            key = jax.random.key(np.int32(zlib.crc32(repr(seed).encode()) >> 1))
        else:
            raise ValueError("it draws random numbers and has no seed; pass rng=jax.random.key(0)")
        for trip in self.ambient.trips:
            key = jax.random.fold_in(key, trip)
        return key
