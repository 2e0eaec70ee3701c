"""Puts a model's weights back into its source, to save or to pickle it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.formats import frontend_of
from onnx2jax.frontends.source import Source
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import describe, is_traced
from onnx2jax.graph.ties import copies_of, tied
from onnx2jax.model import lora
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.cut_source import cut_source
from onnx2jax.model.released import Released


def save(blueprint: Blueprint, weights: Mapping[str, Any], path: Path, cut: bool) -> None:
    frontend, options = frontend_of(blueprint.source), blueprint.options
    if options.shapes is not None or (cut and frontend.cut is None):
        raise ModelError(
            f"only ONNX and TFLite files can be written {'cut' if cut else 'with new shapes'}, and "
            f"this source is a {blueprint.source.format}. Nothing was written; pickle the model"
        )
    if options.misfit and not cut:
        raise ModelError(f"only save(path, cut=True) can write this model, since {options.misfit}")
    types = blueprint.weights
    stored = {name: _as_stored(name, x, types[name]) for name, x in on_host(weights).items()}
    adapters = _adapters_as_saved(blueprint, stored)
    merged = lora.merged(adapters, stored)
    for name, like in stored_narrower(blueprint).items():
        _as_stored(name, merged[name], like)  # It must not overflow.
    source, homeless = with_weights(blueprint, merged)
    if homeless:
        raise ModelError(f"the source has no place to store the weights {list(homeless)}")
    if beside := [adapter.weight for adapter in adapters if not adapter.is_merged]:
        if frontend.with_additions is None:
            raise ModelError(
                f"this format has no place for adapters beside the weights {beside[:5]}, which "
                f"are quantised, or too narrow to hold the change. Nothing was written; pickle "
                f"the model, or store its params"
            )
        tuned = (blueprint.base or blueprint).graph
        source = frontend.with_additions(
            source,
            options.rules,
            lambda whole: lora.additions(adapters, stored, tuned, tied(whole, options.tie)),
        )
    frontend.write(cut_source(source, options) if cut else source, path)


def _adapters_as_saved(blueprint: Blueprint, weights: Mapping[str, Any]) -> list[lora.Adapter]:
    held = {**blueprint.weights, **stored_narrower(blueprint)}
    return [lora.as_saved(a, weights, held[a.weight].dtype) for a in blueprint.adapters]


def with_weights(
    blueprint: Blueprint, weights: Mapping[str, Any]
) -> tuple[Source, dict[str, np.ndarray]]:
    """The source with the weights in it, and those weights that it has no place for."""
    source, origins, arrays = blueprint.source, blueprint.graph.origins, on_host(weights)
    arrays |= copies_of(blueprint.options.tie, arrays)
    tensors = dict(source.tensors)
    for name in arrays.keys() & origins.keys():
        # The source keeps a weight that was narrowed. An unchanged entry keeps all its bits.
        x, wide = np.asarray(arrays[name]), tensors.get(origins[name])
        if wide is None:
            tensors[origins[name]] = x
        elif not np.array_equal(rounded := wide.astype(x.dtype), x, equal_nan=True):
            tensors[origins[name]] = np.where(rounded == x, wide, x.astype(wide.dtype))
    homeless = {name: x for name, x in arrays.items() if name not in origins}
    return Source(source.format, source.data, tensors), homeless


def stored_narrower(blueprint: Blueprint) -> dict[str, jax.ShapeDtypeStruct]:
    """The stored type of each weight that has more digits than the source has room for."""
    tensors, origins = blueprint.source.tensors, blueprint.graph.origins
    return {
        name: jax.ShapeDtypeStruct(x.shape, stored.dtype)
        for name, x in blueprint.weights.items()
        if (stored := tensors.get(origins.get(name, ""))) is not None
        if is_float(stored) and stored.dtype.itemsize < x.dtype.itemsize
    }


def on_host(weights: Mapping[str, Any]) -> dict[str, Any]:
    if is_traced(weights):
        raise InputError("a model cannot be stored while a JAX transformation traces it")
    return jax.device_get(
        {n: x.on_host() if type(x) is Released else x for n, x in weights.items()}
    )


def _as_stored(name: str, leaf: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """The leaf in the file's type and shape, which `jax.tree.map` may have changed."""
    x = np.asarray(leaf)
    if x.shape == like.shape and x.dtype == like.dtype:
        return x
    if x.shape == like.shape and x.dtype.kind not in "OSTUc":
        with np.errstate(all="ignore"):
            stored = x.astype(like.dtype)
        before, after = x.astype(np.float64), stored.astype(np.float64)
        if is_float(x) and is_float(like):  # It may lose its last digits, but not overflow.
            before, after = np.isfinite(before), np.isfinite(after)
        # Integers that became floats may have been rounded on the way.
        is_intact = is_float(like) or not is_float(x) or _holds_whole_numbers(x)
        if is_intact and np.array_equal(before, after):
            return stored
    raise InputError(
        f"the weight '{name}' is {describe(leaf)}, which cannot be saved as the source's "
        f"{describe(like)}. Nothing was written"
    )


def _holds_whole_numbers(x: np.ndarray) -> bool:
    return bool((np.abs(x.astype(np.float64)) < 2 ** (jnp.finfo(x.dtype).nmant + 1)).all())
