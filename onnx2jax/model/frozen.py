"""`Frozen`: a model that holds only its prepared weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from onnx2jax.graph.graph import TensorSpec
from onnx2jax.model import arguments, names
from onnx2jax.model.executable import Executable, unwrapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Frozen:
    """A pytree of prepared weights, whose members mean what those of `Model` do.

    Make one with `Model.frozen`.
    """

    _executable: Executable

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._executable.blueprint.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._executable.blueprint.outputs

    def __call__(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        feeds = arguments.by_name(self._executable.graph, args, kwargs)
        return unwrapped(self._executable(feeds, rng))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        rng: Array | None = None,
        taps: Sequence[str] | None = None,
        patches: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        return self._executable.run(inputs, rng, taps, patches)

    def find(self, glob: str) -> names.Found:
        return names.find(self._executable.graph, self._executable.blueprint.weights, glob)

    def __repr__(self) -> str:
        return f"Frozen({len(jax.tree.leaves(self))} arrays)"


def executable_of(frozen: Frozen) -> Executable:
    """What the package's own code calls in place of a frozen model."""
    return frozen._executable
