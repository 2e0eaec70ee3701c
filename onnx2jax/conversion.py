"""Pickles a `Model`.

Stored pickles name this module's public functions, so those keep their place and their parameters.
"""

import copyreg
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.frontends.source import Source
from onnx2jax.graph.dtypes import narrow
from onnx2jax.model import migrations, storage
from onnx2jax.model.convert import assemble
from onnx2jax.model.lora import Adapter
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.options import Options


def restore(
    format: str,
    data: bytes,
    tensors: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    loose: Mapping[str, np.ndarray],
    version: int = 2,  # Versions 1 and 2 hold no number.
) -> Model:
    """Unpickles a model. `loose` are the weights that the source has no place for."""
    options = migrations.updated_options(options, version)
    return assemble(Source(format, data, tensors), Options(**options), loose)


def restore_adapted(
    base: Model, adapters: Sequence[tuple[Any, ...]], params: Mapping[str, np.ndarray]
) -> Model:
    """Unpickles a model with adapters."""
    blueprint, leaves = parts_of(base)
    blueprint = blueprint.adapted(tuple(Adapter(*fields) for fields in adapters))
    return Model(blueprint, leaves | jax.device_put({n: narrow(x) for n, x in params.items()}))


def _reduce(model: Model) -> tuple[Any, ...]:
    # A pickle holds the source and the options, never our graph, so later releases can read it.
    blueprint, leaves = parts_of(model)
    if blueprint.base:
        base = Model(blueprint.base, {name: leaves[name] for name in blueprint.buffers})
        adapters = list(map(tuple, blueprint.adapters))
        return restore_adapted, (base, adapters, storage.on_host(model.params))
    source, loose = storage.with_weights(blueprint, leaves)
    narrower = storage.stored_narrower(blueprint)
    loose |= storage.on_host({name: leaves[name] for name in narrower})
    options, tensors = dict(vars(blueprint.options)), dict(source.tensors)
    return restore, (source.format, source.data, tensors, options, loose, migrations.VERSION)


copyreg.pickle(Model, _reduce)
