"""The model that turns ids into the embeddings that a language model takes in their place."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.decoding.calls import results_of
from onnx2jax.errors import InputError
from onnx2jax.graph.dtypes import canonical, is_integer
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.model.executable import Executable

EMBEDDINGS = "inputs_embeds"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Embedding:
    """A frozen embedding model. Its further inputs, such as `image_features`, are left empty."""

    model: Executable

    @property
    def ids(self) -> TensorSpec:
        inputs = self.model.blueprint.inputs
        found = [spec for spec in inputs if spec.dtype and is_integer(spec)]
        if len(found) != 1:
            raise InputError(f"cannot tell which of {list(map(str, inputs))} are the ids to embed")
        return found[0]

    @property
    def ids_type(self) -> np.dtype:
        return canonical(self.ids.dtype or np.int64)

    @property
    def outputs(self) -> list[str]:
        """The language model's names for the results. A single one is the embeddings."""
        names = [spec.name for spec in self.model.blueprint.outputs]
        return [EMBEDDINGS] if len(names) == 1 else names

    def __call__(self, ids: Array) -> dict[str, Array]:
        """The results for one row of ids, with no axis for the batch."""
        values: Any = {spec.name: _empty(spec) for spec in self.model.blueprint.inputs}
        results = results_of(self.model, values | {self.ids.name: ids[None]})
        return {name: x[0] for name, x in zip(self.outputs, results, strict=True)}


def _empty(spec: TensorSpec) -> Array:
    shape = [dim if isinstance(dim, int) else 0 for dim in spec.shape or ()]
    return jnp.zeros(shape, canonical(spec.dtype or np.float32))
