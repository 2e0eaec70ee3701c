"""Finds out from their names and shapes what a language model's inputs and outputs are."""

import re
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax.core.graph import TensorSpec
from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.frozen import Frozen

SUPPLIED = {
    "attention_mask": "mask",
    "decoder_attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "seqlens_k": "last",
    "total_sequence_length": "total",
    "use_cache_branch": "branch",
}


@dataclass(frozen=True)
class Pair:
    """One cached tensor, for a batch of 1."""

    past: str
    present: str
    shape: tuple[int, ...]  # With no tokens.
    dtype: np.dtype
    axis: int  # That of the tokens.
    is_cross: bool  # It holds an encoder's tokens, and is computed once.

    def shape_for(self, length: Any) -> tuple[Any, ...]:
        return *self.shape[: self.axis], length, *self.shape[self.axis + 1 :]


@dataclass(frozen=True)
class Wiring:
    ids: str
    logits: str
    pairs: tuple[Pair, ...]
    supplied: tuple[TensorSpec, ...]
    others: tuple[str, ...]
    # With a cache, the model takes one token at a time.
    is_stepwise: bool


def wiring_of(model: Frozen) -> Wiring:
    inputs = {spec.name: spec for spec in model.inputs}
    pasts = [spec for spec in model.inputs if spec.name.startswith("past")]
    presents = {_layer(s.name): s.name for s in model.outputs if s.name.startswith("present")}
    ids = next((name for name in inputs if name.endswith("input_ids")), None)
    if ids is None or not pasts:
        raise InputError(
            f"Decoder needs the inputs input_ids and past_*, but the model has {list(inputs)[:8]}. "
            f"Export it with its cache, as optimum's task text-generation-with-past does"
        )
    if lonely := [spec.name for spec in pasts if _layer(spec.name) not in presents]:
        raise InputError(
            f"cannot pair the cache's input '{lonely[0]}' with an output; those named present* are "
            f"{list(presents.values())[:4]}. Of an encoder-decoder, convert the merged decoder"
        )
    results = [s.name for s in model.outputs if not s.name.startswith("present")]
    if not results:
        raise InputError("the model has no output for logits")
    supplied = tuple(spec for name, spec in inputs.items() if name in SUPPLIED)
    taken = {ids, *(spec.name for spec in (*pasts, *supplied))}
    batch, length = inputs[ids].shape if len(inputs[ids].shape or ()) == 2 else (None, None)  # type: ignore[misc]
    axes = {spec.name: _token_axis(spec, batch) for spec in pasts}
    shapes = {s.name: _empty_shape(s, axes[s.name], batch) for s in pasts}
    if any(None in shape for shape in shapes.values()):
        shapes = _traced_shapes(model, ids, {s.name: presents[_layer(s.name)] for s in pasts}, axes)

    def pair(spec: TensorSpec) -> Pair:
        is_cross = bool(re.search("encoder|cross", spec.name))
        name, dtype = spec.name, spec.dtype or np.dtype(np.float32)
        return Pair(name, presents[_layer(name)], shapes[name], dtype, axes[name], is_cross)

    return Wiring(
        ids=ids,
        logits="logits" if "logits" in results else results[0],
        pairs=tuple(map(pair, pasts)),
        supplied=supplied,
        others=tuple(name for name in inputs if name not in taken),
        # Older exports of the branch for a cache have no causal mask.
        is_stepwise=length == 1 or "use_cache_branch" in inputs,
    )


def _layer(name: str) -> str:
    return re.sub(r"^(past|present)(_key_values)?[._]?", "", name)


def _token_axis(spec: TensorSpec, batch: Any) -> int:
    free = [a for a, dim in enumerate(spec.shape or ()) if a and not isinstance(dim, int)]
    free = [a for a in free if batch is None or spec.shape[a] != batch]  # type: ignore[index]
    named = [a for a in free if re.search("past|seq|len", str(spec.shape[a]))]  # type: ignore[index]
    if not free:
        raise InputError(
            f"the cache {spec} has no free axis for tokens; input_shapes= can free one"
        )
    return (named or free)[0]


def _empty_shape(spec: TensorSpec, axis: int, batch: Any) -> tuple[Any, ...]:
    def size(index: int, dim: Any) -> int | None:
        is_batch = dim == batch or (index == 0 and "*" not in str(dim) and " x " not in str(dim))
        return 0 if index == axis else dim if isinstance(dim, int) else 1 if is_batch else None

    return tuple(size(index, dim) for index, dim in enumerate(spec.shape or ()))


def _traced_shapes(
    model: Frozen, ids: str, presents: dict[str, str], axes: dict[str, int]
) -> dict[str, tuple[int, ...]]:
    """A fused attention can do without its past, and then shows the shape that it would have."""
    one = {s.name: np.ones([1] * len(s.shape or ()), s.dtype) for s in model.inputs}

    def shapes(model: Frozen) -> dict[str, Any]:
        feeds: Any = {name: None if name in presents else x for name, x in one.items()}
        results = model._program(model._weights, feeds, {}, None)
        return dict(zip((spec.name for spec in model.outputs), results, strict=True))

    try:
        found = jax.eval_shape(shapes, model)
    except Onnx2JaxError:
        spec = next(spec for spec in model.inputs if spec.name in presents)
        raise InputError(
            f"cannot tell the sizes of the cache {spec}; state them with input_shapes="
        ) from None
    return {
        past: tuple(0 if a == axes[past] else n for a, n in enumerate(found[present].shape))
        for past, present in presents.items()
    }
