"""Pickles a `Model`. Stored pickles name this module and its public functions."""

import copyreg
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.frontends.source import Source
from onnx2jax.graph.dtypes import narrow
from onnx2jax.model import storage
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
) -> Model:
    """Unpickles a model. Pickles name this function, so it keeps its place and its parameters."""
    return assemble(Source(format, data, tensors), Options(**options), loose)


def restore_adapted(
    base: Model, adapters: Sequence[tuple[Any, ...]], params: Mapping[str, np.ndarray]
) -> Model:
    """Unpickles a model with adapters. Pickles name this function too."""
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
    options = dict(vars(blueprint.options))
    return restore, (source.format, source.data, dict(source.tensors), options, loose)


copyreg.pickle(Model, _reduce)
