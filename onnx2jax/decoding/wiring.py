"""Finds out from their names and shapes what a language model's inputs and outputs are."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from onnx2jax.core.graph import TensorSpec
from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.frozen import Frozen
from onnx2jax.numerics.faults import watched

SUPPLIED = {
    "attention_mask": "mask",
    "decoder_attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "seqlens_k": "last",
    "total_sequence_length": "total",
    "use_cache_branch": "branch",
}


FIXED = -1
"""Stands for the axis of a state that keeps its size: a recurrence's, or a window of tokens."""


@dataclass(frozen=True)
class Pair:
    """One cached tensor, for a batch of 1."""

    past: str
    present: str
    shape: tuple[int, ...]  # With no tokens.
    dtype: np.dtype
    axis: int  # That of the tokens, or `FIXED`.
    is_cross: bool  # It holds an encoder's tokens, and is computed once.

    def shape_for(self, length: Any) -> tuple[Any, ...]:
        return tuple(length if axis == self.axis else n for axis, n in enumerate(self.shape))


@dataclass(frozen=True)
class Wiring:
    ids: str
    logits: str
    pairs: tuple[Pair, ...]
    supplied: tuple[TensorSpec, ...]
    others: tuple[str, ...]
    shared: frozenset[str]  # Those of the others whose first axis is declared not to be the batch.
    # With a cache, the model takes one token at a time.
    is_stepwise: bool
    # It gives the logits of the last token alone.
    is_pruned: bool

    @property
    def growing(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.is_cross and pair.axis != FIXED]

    @property
    def states(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.is_cross and pair.axis == FIXED]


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
    results = [s for s in model.outputs if not s.name.startswith("present")]
    if not results:
        raise InputError("the model has no output for logits")
    supplied = tuple(spec for name, spec in inputs.items() if name in SUPPLIED)
    taken = {ids, *(spec.name for spec in (*pasts, *supplied))}
    batch, length = inputs[ids].shape if len(inputs[ids].shape or ()) == 2 else (None, None)  # type: ignore[misc]
    windows = _windows(model)
    pasts = [
        _with_window(spec, windows[spec.name]) if spec.name in windows else spec for spec in pasts
    ]
    axes = {s.name: FIXED if s.name in windows else _token_axis(s, batch) for s in pasts}
    shapes = {s.name: _empty_shape(s, axes[s.name], batch) for s in pasts}
    if any(None in shape for shape in shapes.values()):
        shapes = _traced_shapes(model, {name: presents[_layer(name)] for name in shapes}, shapes)
    logits = next((spec for spec in results if spec.name == "logits"), results[0])

    def pair(spec: TensorSpec) -> Pair:
        is_cross = bool(re.search("encoder|cross", spec.name))
        name, dtype = spec.name, spec.dtype or np.dtype(np.float32)
        return Pair(name, presents[_layer(name)], shapes[name], dtype, axes[name], is_cross)

    return Wiring(
        ids=ids,
        logits=logits.name,
        pairs=tuple(map(pair, pasts)),
        supplied=supplied,
        others=tuple(name for name in inputs if name not in taken),
        shared=frozenset(name for name, spec in inputs.items() if _lacks_batch(spec, batch)),
        # Older exports of the branch for a cache have no causal mask.
        is_stepwise=length == 1 or "use_cache_branch" in inputs,
        is_pruned=length != 1 and (logits.shape or ())[1:2] == (1,),
    )


def _layer(name: str) -> str:
    return re.sub(r"^(past|present)(_key_values)?[._]?", "", name)


def least_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else 1 for dim in spec.shape or ())


def _lacks_batch(spec: TensorSpec, batch: Any) -> bool:
    first = spec.shape[0] if spec.shape else None
    if isinstance(first, str):
        return isinstance(batch, str) and first != batch and "batch" not in first.lower()
    return first is not None and first > 1


def _windows(model: Frozen) -> dict[str, int]:
    """How many tokens each sliding cache holds. Only the node that reads it says so."""
    nodes = (node for node in model._graph.walk() if node.rule and node.rule.window)
    sizes = ((node, node.rule.window(node.attributes)) for node in nodes)  # type: ignore[misc,union-attr]
    return {name: size for node, size in sizes if size is not None for name in node.inputs}


def _with_window(spec: TensorSpec, window: int) -> TensorSpec:
    batch, heads, room, depth = spec.shape or (None,) * 4
    return replace(spec, shape=(batch, heads, room if isinstance(room, int) else window, depth))


def _token_axis(spec: TensorSpec, batch: Any) -> int:
    free = [a for a, dim in enumerate(spec.shape or ()) if a and not isinstance(dim, int)]
    free = [a for a in free if batch is None or spec.shape[a] != batch]  # type: ignore[index]
    named = [a for a in free if re.search("past|seq|len", str(spec.shape[a]))]  # type: ignore[index]
    if not free and spec.shape and not re.search("key|value", _layer(spec.name)):
        return FIXED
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
    model: Frozen, presents: dict[str, str], stated: dict[str, tuple[Any, ...]]
) -> dict[str, tuple[int, ...]]:
    """A fused attention can do without its past, and then shows the shape that it would have."""
    feeds: Any = {s.name: np.ones(least_shape(s), s.dtype) for s in model.inputs}
    for name, shape in stated.items():
        feeds[name] = None if None in shape else np.zeros(shape, feeds[name].dtype)

    def shapes(model: Frozen) -> dict[str, Any]:
        results, _ = watched(model._program)(model._weights, feeds, {}, None)
        return dict(zip((spec.name for spec in model.outputs), results, strict=True))

    try:
        found = jax.eval_shape(shapes, model)
    except Onnx2JaxError:
        spec = next(spec for spec in model.inputs if feeds[spec.name] is None)
        raise InputError(
            f"cannot tell the sizes of the cache {spec}; state them with input_shapes="
        ) from None
    return {
        past: tuple(found[presents[past]].shape[a] if n is None else n for a, n in enumerate(shape))
        for past, shape in stated.items()
    }
