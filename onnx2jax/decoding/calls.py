"""Calls one of a language model's parts on inputs that a `Decoder` made for it."""

from collections.abc import Collection
from functools import partial
from typing import Any

from onnx2jax.graph.static import Env
from onnx2jax.model.executable import Executable
from onnx2jax.runtime import edges
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.extents import Extents
from onnx2jax.transforms.x64 import in_x64


def results_of(
    model: Executable,
    values: Env,
    extents: Extents | None = None,
    known: Env | None = None,
    program: Program | None = None,
    given: Collection[str] = (),
) -> list[Any]:
    """The results of the model, or of a `program` that takes its weights.

    All values but those that the caller has `given` get the model's types. It would refuse 32 bits
    for 64, as if the caller's jit had narrowed them.
    """
    made = {name: x for name, x in values.items() if name not in given}
    values = values | in_x64(partial(edges.widened, model.graph), made)
    extents = extents if extents and extents.bounds else None
    return (program or model.program)(model.weights, values, known or {}, extents=extents)
