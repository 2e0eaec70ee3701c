"""`Frozen`: a model whose weights are prepared for calls, and the path that every call takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.errors import InputError
from onnx2jax.graph.graph import Graph, TensorSpec
from onnx2jax.graph.static import Value, is_unreadable
from onnx2jax.jax_support.faults import Fault, collected
from onnx2jax.model import arguments, names
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.options import as_names
from onnx2jax.model.taps import probe_of
from onnx2jax.runtime.context import values_of
from onnx2jax.runtime.fault_policy import settled
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.padded import Padded


class Function:
    """What can be called like a model."""

    __slots__ = ()

    _blueprint: Blueprint

    @property
    def _graph(self) -> Graph:
        return self._blueprint.graph

    def _prepared(
        self, feeds: Mapping[str, Any], variant: Blueprint | None = None
    ) -> tuple[Program, dict[str, Any]]:
        """The program of the model, or of a variant with taps and patches, and its weights."""
        raise NotImplementedError

    def _probed(self, taps: Any, patches: Any, can_pause: bool) -> tuple[Blueprint, dict[str, Any]]:
        probe, trees = probe_of(self._graph, self._blueprint.weights, taps, patches, can_pause)
        return self._blueprint.probed(probe), trees

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return tuple(map(self._graph.spec, self._graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return tuple(map(self._graph.spec, self._graph.outputs))

    def __call__(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        """Runs the model on inputs given by position, by keyword or as one mapping.

        Returns an array, or a tuple of them for several outputs. Random operators draw from `rng`.
        """
        feeds = arguments.by_name(self._graph, args, kwargs)
        return unwrapped(call(*self._prepared(feeds), feeds, rng))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        rng: Array | None = None,
        taps: Sequence[str] | None = None,
        patches: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs the model on a mapping of inputs, and returns its outputs by name.

        Each tensor that `taps` names is one more entry. `patches` maps a tensor's name to a
        function from its value to another, or to that other value.
        """
        blueprint, graph, taps = self._blueprint, self._graph, as_names("taps", taps) or []
        feeds = arguments.by_name(graph, (inputs,), {})
        if not taps and patches is None:
            program, weights = self._prepared(feeds)
        else:
            variant, trees = self._probed(taps, patches, _is_exact_and_eager(blueprint, feeds))
            program, weights = self._prepared(feeds, variant)
            weights = weights | trees
        return dict(zip([*graph.outputs, *taps], call(program, weights, feeds, rng), strict=True))

    def find(self, glob: str) -> names.Found:
        """The `weights` and `tensors` whose own name, or whose node's name, matches a pattern."""
        return names.find(self._graph, self._blueprint.weights, glob)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Frozen(Function):
    """A pytree of prepared weights that is called like a model. Make one with `Model.frozen`."""

    _blueprint: Blueprint = field(metadata={"static": True})
    _weights: dict[str, Any]

    @property
    def _program(self) -> Program:
        return self._blueprint.frozen[1]

    def _prepared(
        self, feeds: Mapping[str, Any], variant: Blueprint | None = None
    ) -> tuple[Program, dict[str, Any]]:
        if len(feeds) > len(self._graph.inputs):
            name = list(feeds)[-1]
            raise InputError(f"a frozen model cannot replace its weight '{name}'; call the model")
        if variant is None:
            return self._program, self._weights
        if not self._serves(variant):
            raise InputError(
                "freezing has merged a tapped or patched tensor into the weights. Change a weight "
                "with with_params before making a frozen model or a Decoder, or use model.run"
            )
        program = variant.frozen[1]
        return program, values_of(program.graph.captures, self._weights)  # type: ignore[arg-type,return-value]

    def _serves(self, variant: Blueprint) -> bool:
        """Whether the variant needs no other prepared weights."""
        graph = variant.frozen[1].graph
        patches = set(variant.graph.captures).difference(self._graph.captures)
        return set(graph.captures) <= {*self._weights, *graph.weights, *patches}

    def __reduce__(self) -> NoReturn:
        raise InputError("a frozen model cannot be stored; store the model, and freeze it again")

    def __copy__(self) -> "Frozen":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Frozen":
        return self

    def __repr__(self) -> str:
        return f"Frozen({len(jax.tree.leaves(self))} arrays)"


def call(
    program: Program,
    weights: Any,
    feeds: Mapping[str, Any],
    rng: Any,
    earlier: Sequence[Fault] = (),
) -> Sequence[Value]:
    """The program's results, after acting on its faults and on `earlier` ones."""
    if rng is not None:
        check_key(rng)
    with collected() as found:
        results = program(
            weights, *arguments.as_values(program.graph, program.by_value, feeds), rng
        )
    return settled(program.graph, results, [*earlier, *found]) if found or earlier else results


def _is_exact_and_eager(blueprint: Blueprint, feeds: Mapping[str, Any]) -> bool:
    """Whether values between stages have their true sizes, and no caller compiles the call."""
    options, values = blueprint.options, list(feeds.values())
    is_padded = any(isinstance(x, Padded) for x in values)
    pads = options.max_sizes or options.max_loop_iterations is not None
    return not (is_padded or pads or is_unreadable(values))


def unwrapped(outputs: Sequence[Value]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def check_key(rng: Any) -> None:
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == np.uint32 and shape is not None and len(shape) == 1):
        raise InputError("rng must be one JAX random key, such as jax.random.key(0)")
