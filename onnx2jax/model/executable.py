"""`Executable`: a blueprint with weights. It chooses the program that a call runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import jax

from onnx2jax.errors import InputError, NonFiniteWeightError
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Value, is_unreadable
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.jax_support.faults import Fault, collected
from onnx2jax.model import arguments
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.names import chosen_patches, chosen_taps
from onnx2jax.model.options import as_mapping, as_names
from onnx2jax.model.released import all_at_hand
from onnx2jax.model.taps import probe_of
from onnx2jax.runtime.context import values_of
from onnx2jax.runtime.fault_policy import settled
from onnx2jax.runtime.program import Program
from onnx2jax.sizes import capacities
from onnx2jax.sizes.padded import Padded


@own_alarms
def call(
    program: Program,
    weights: Any,
    feeds: Mapping[str, Any],
    rng: Any,
    earlier: Sequence[Fault] = (),
) -> Sequence[Value]:
    """The results for the user's inputs, after acting on the call's faults and `earlier` ones."""
    graph, extents = program.graph, None
    if rng is not None:
        arguments.check_key(rng)
    if jax.enable_x64.value and program.setup.dtype is None:
        program.advice.note_doubles(graph, feeds)
    with collected() as found:
        values, known = arguments.as_values(graph, program.by_value, feeds)
        if graph.max_dims:
            capacities.check_max_dims(graph, values)
        if Padded in map(type, values.values()):
            values, extents = capacities.from_padded(graph, values)
        else:
            program.advice.note_shapes(graph, values)
            if graph.max_dims and not is_unreadable((weights, values, rng)):
                values, extents = capacities.in_buckets(graph, values, graph.max_dims)
        results = program(weights, values, known, rng, extents)
    if extents and extents.spreads:  # The user gave exact sizes, and gets exact sizes.
        results = capacities.unpadded(results)
    return settled(graph, results, [*earlier, *found]) if found or earlier else results


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Executable:
    """Runs a model on its prepared weights where those serve, and else on its stored ones."""

    blueprint: Blueprint = field(metadata={"static": True})
    stored: dict[str, Any] | None = None  # A frozen model has none.
    prepared: dict[str, Any] | None = None

    @property
    def graph(self) -> Graph:
        return self.blueprint.graph

    @cached_property
    def program(self) -> Program:
        return self.blueprint.program if self.prepared is None else self.blueprint.frozen.program

    @cached_property
    def weights(self) -> Any:
        """The weights that `program` takes."""
        return all_at_hand(self.stored or {}) if self.prepared is None else self.prepared

    def __call__(self, feeds: Mapping[str, Any], rng: Any) -> Sequence[Value]:
        if rng is None and (results := self.program.at_once(self.weights, feeds)) is not None:
            return results
        if len(feeds) == len(self.blueprint.graph.inputs):
            try:
                return call(self.program, self.weights, feeds, rng)
            except NonFiniteWeightError:
                if self.stored is None or self.prepared is None:
                    raise
            # The stored weights show whether a node made the value while they were prepared.
        if self.stored is None:
            name = list(feeds)[-1]
            raise InputError(f"a frozen model cannot replace its weight '{name}'; call the model")
        return call(self.blueprint.program, all_at_hand(self.stored), feeds, rng)

    def run(self, inputs: Mapping[str, Any], rng: Any, taps: Any, patches: Any) -> dict[str, Any]:
        """The outputs and the taps, by name."""
        feeds, taps = arguments.by_name(self.graph, (inputs,), {}), self.tapped(taps)
        variant = self
        if taps or patches is not None:
            variant = self.probed(taps, patches, can_pause=self._is_exact_and_eager(feeds))
        return dict(zip([*self.graph.outputs, *taps], variant(feeds, rng), strict=True))

    def tapped(self, taps: Any) -> list[str]:
        """The names of the tensors that `taps=` asks for."""
        return chosen_taps(self.graph, self.blueprint.weights, as_names("taps", taps) or ())

    def patched(self, patches: Any) -> dict[str, Any]:
        """What `patches=` asks for, by the names of tensors."""
        return chosen_patches(self.graph, self.blueprint.weights, as_mapping("patches", patches))

    def probed(self, taps: Sequence[str], patches: Any, can_pause: bool) -> "Executable":
        """The variant whose outputs end with the taps, and whose weights include the patches."""
        patches = self.patched(patches)
        probe, trees = probe_of(self.graph, self.blueprint.weights, taps, patches, can_pause)
        variant = self.blueprint.probed(probe)
        stored = None if self.stored is None else self.stored | trees
        if self.prepared is not None:
            graph, prepared = variant.frozen.program.graph, self.prepared | trees
            if set(graph.captures) <= {*prepared, *graph.weights}:
                return Executable(variant, stored, values_of(graph.captures, prepared))  # type: ignore[arg-type]
        if stored is None:
            raise InputError(
                "freezing has merged a tapped or patched tensor into the weights. Change a weight "
                "with with_params before making a frozen model or a Decoder, or use model.run"
            )
        return Executable(variant, stored)

    def __reduce__(self) -> NoReturn:
        raise InputError("a frozen model or a Decoder cannot be stored; store the model instead")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executable":
        return self

    def _is_exact_and_eager(self, feeds: Mapping[str, Any]) -> bool:
        """Whether values between stages have their true sizes, and no caller compiles the call."""
        options, values = self.blueprint.options, list(feeds.values())
        is_padded = any(isinstance(x, Padded) for x in values)
        pads = options.max_sizes or options.max_loop_iterations is not None
        return not (is_padded or pads or is_unreadable(values))


def unwrapped(outputs: Sequence[Value]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
