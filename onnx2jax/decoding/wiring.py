"""Finds out from their names and shapes what a language model's inputs and outputs are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.decoding.embedding import EMBEDDINGS
from onnx2jax.decoding.masks import Mask
from onnx2jax.decoding.switches import Switch, switch_of
from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.graph import caches
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.graph.rewriter import internal
from onnx2jax.jax_support.faults import watched
from onnx2jax.model.executable import Executable

SUPPLIED = {
    "position_ids": "positions",
    "cache_position": "positions",
    "seqlens_k": "last",
    "total_sequence_length": "total",
    caches.BRANCH: "branch",
    "write_indices": "held",
    "nonpad_kv_seqlen": "count",
    "num_logits_to_keep": "kept",
    "logits_to_keep": "kept",
}

SOURCE_LENGTH = internal("source", "length")
"""Among the other inputs, the true size of those that are `padded`. The model does not take it."""

FIXED = -1
"""The `axis` of a cached tensor that keeps its size, such as a state, a window or a buffer."""


@dataclass(frozen=True)
class Pair:
    """One cached tensor, for a batch of 1."""

    past: str
    present: str
    shape: tuple[int, ...]  # With no tokens.
    dtype: np.dtype
    axis: int  # The axis of the tokens, or `FIXED`.
    is_cross: bool  # The tensor holds an encoder's tokens, and is computed once.
    is_appended: bool  # The present begins with the past as it was.
    # For a stack, what is joined along its first axis. Its present has only the new tokens.
    layers: tuple["Pair", ...] = ()

    @property
    def grows(self) -> bool:
        return not self.is_cross and self.axis != FIXED

    def shape_for(self, length: Any) -> tuple[Any, ...]:
        return tuple(length if axis == self.axis else n for axis, n in enumerate(self.shape))


@dataclass(frozen=True)
class Wiring:
    """The part that each of a language model's inputs and outputs plays."""

    ids: str  # The input for the tokens. It may take their embeddings.
    token_shape: tuple[int, ...]  # The shape of one token in that input.
    logits: str
    pairs: tuple[Pair, ...]
    masks: tuple[Mask, ...]
    supplied: tuple[TensorSpec, ...]
    embedded: frozenset[str]  # The inputs that an embedding model gives.
    others: tuple[str, ...]
    shared: frozenset[str]  # The others whose first axis is not the batch.
    doubtful: frozenset[str]  # The others that do not declare whether it is.
    named_like_ids: frozenset[str]  # The others whose second axis is named like that of the ids.
    # Two sets of calls, in which True stands for the first call and False for the later ones.
    stepwise: frozenset[bool]  # The calls that take one token at a time.
    traced_on_one: frozenset[bool]  # The calls for which the exporter may have seen only one token.
    places: int | None  # How many tokens the keys have room for, if that is fixed.
    switch: Switch | None
    # `probes.with_limits` fills in the next two.
    per_token: frozenset[str] = frozenset()  # The others that have an entry for each id.
    most_tokens: int | None = None
    # Only a CPU gains by stacked caches, and not every model can be traced with them.
    may_stack: bool = False
    # The others that hold an encoder's tokens and then padding, each with its axis for them.
    padded: tuple[tuple[str, int], ...] = ()
    is_long: bool | None = None  # The side of the switch. By default a call's capacity decides.
    needs_all_logits: bool = True

    @property
    def growing(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.grows]

    @property
    def has_branch(self) -> bool:
        """Whether the first call takes another way through the model."""
        return any(SUPPLIED[spec.name] == "branch" for spec in self.supplied)

    def own_inputs(self, others: Mapping[str, Any], batch: int) -> list[str]:
        """The names of the other inputs that have a part for each row of the batch."""
        return [n for n, x in others.items() if x.shape[:1] == (batch,) and n not in self.shared]


def wiring_of(model: Executable, embedded: Sequence[str] = ()) -> Wiring:
    """The wiring of a model. The `embedded` inputs come from an embedding model."""
    inputs = {spec.name: spec for spec in model.blueprint.inputs}
    names = ["decoder_input_ids", "input_ids", *(n for n in inputs if n.endswith("input_ids"))]
    ids = next((name for name in (*names, EMBEDDINGS) if name in inputs), None)
    if ids is None or not any(name.startswith("past") for name in inputs):
        raise InputError(
            f"Decoder needs the inputs input_ids or {EMBEDDINGS}, and past_*, but the model has "
            f"{list(inputs)[:8]}. Export it with its cache, as optimum's task "
            f"text-generation-with-past does"
        )
    token_shape = _token_shape(inputs[ids])
    shape = inputs[ids].shape or ()
    batch, length = shape[:2] if len(shape) == 2 + len(token_shape) else (None, None)
    pairs = _pairs(model, batch)
    supplied = tuple(filter(_is_supplied, model.blueprint.inputs))
    taken = {ids, *embedded, *(pair.past for pair in pairs), *(spec.name for spec in supplied)}
    masks = _masks([spec for name, spec in inputs.items() if name not in taken], length)
    if places := _places(model, pairs):
        masks = tuple(mask.over(places) for mask in masks)
    room = next((mask.room for mask in masks), None)
    others = [
        s for s in model.blueprint.inputs if s.name not in {*taken, *(m.spec.name for m in masks)}
    ]
    firsts = {spec.name: spec.shape[0] if spec.shape else None for spec in others}
    positions = [spec for spec in supplied if SUPPLIED[spec.name] == "positions"]
    takes_one = length == 1 or any((spec.shape or ())[-1:] == (1,) for spec in positions)
    sums = [
        dim
        for spec in (*model.blueprint.inputs, *model.blueprint.outputs)
        for dim in spec.shape or ()
    ]
    adds_one = any(re.search(r"\+ *1$", str(dim)) for dim in sums)
    return Wiring(
        ids=ids,
        token_shape=token_shape,
        logits=_logits(model),
        pairs=pairs,
        masks=masks,
        supplied=supplied,
        embedded=frozenset(embedded).intersection(inputs),
        others=tuple(firsts),
        shared=frozenset(n for n, dim in firsts.items() if _is_batch(dim, batch) is False),
        doubtful=frozenset(n for n, dim in firsts.items() if _is_batch(dim, batch) is None),
        named_like_ids=frozenset(s.name for s in others if (s.shape or ())[1:2] == (length,)),
        stepwise=frozenset([True, False] * takes_one),
        traced_on_one=frozenset([False] if caches.BRANCH in inputs else [True, False] * adds_one),
        places=room or places,
        switch=switch_of(model.graph, partial(_lengths, masks, supplied)),
        most_tokens=room,
    )


def _token_shape(ids: TensorSpec) -> tuple[Any, ...]:
    width = (ids.shape or (None,))[-1]
    if ids.name == EMBEDDINGS and not isinstance(width, int):
        raise InputError(f"cannot tell the width of {ids}; state it with input_shapes=")
    return (width,) if ids.name == EMBEDDINGS else ()


def _is_supplied(spec: TensorSpec) -> bool:
    if spec.name == "logits_to_keep":  # With an axis, it lists positions.
        return spec.shape == ()
    # Several positions for each token, as in [batch, 2, tokens], follow a scheme of the model's.
    return spec.name in SUPPLIED and set(least_shape(spec)[1:-1]) <= {1}


def _lengths(masks: Sequence[Mask], supplied: Sequence[TensorSpec], total: int) -> dict[str, Any]:
    """The inputs that tell a model that its one new token is the last of so many."""
    numbers = {"positions": total - 1, "last": total - 1, "total": total, "count": total}
    told = (spec for spec in supplied if SUPPLIED[spec.name] in numbers)
    feeds = {s.name: np.full(least_shape(s), numbers[SUPPLIED[s.name]], s.dtype) for s in told}
    plain = (mask.spec for mask in masks if mask.is_conventional and not mask.room)
    return feeds | {spec.name: np.ones((1, total), spec.dtype) for spec in plain}


def _places(model: Executable, pairs: Sequence[Pair]) -> int | None:
    """How many tokens the longest keys have room for, if none grow and they are no windows."""
    windows = caches.windows(model.graph)
    keys = (p for p in pairs if _holds_tokens(p.past) and not (p.is_cross or p.past in windows))
    places = [pair.shape[-2] for pair in keys if len(pair.shape) > 1]
    return None if any(pair.grows for pair in pairs) else max(places, default=None)


def _logits(model: Executable) -> str:
    names = [spec.name for spec in model.blueprint.outputs if not spec.name.startswith("present")]
    found = [n for n in names if n == "logits"] or [n for n in names if "logits" in n] or names
    if not found:
        raise InputError("the model has no output for logits")
    if len(found) > 1:
        raise InputError(
            f"cannot tell which of {found[:4]} are the logits; drop the others with outputs="
        )
    return found[0]


def _masks(specs: Sequence[TensorSpec], length: Any) -> tuple[Mask, ...]:
    """The mask over the decoder's own tokens. Any other mask belongs to an encoder."""
    named = {spec.name: spec for spec in specs}
    mask = named.get("decoder_attention_mask") or named.get("attention_mask")
    if mask is None:
        return ()
    keys = mask.shape[-1] if mask.shape else None
    encoded = (spec.shape or () for spec in specs if "encoder" in spec.name)
    if isinstance(keys, str) and keys != length and any(keys in shape for shape in encoded):
        return ()
    return (Mask.of(mask, length),)


def _pairs(model: Executable, batch: Any) -> tuple[Pair, ...]:
    pasts = [spec for spec in model.blueprint.inputs if spec.name.startswith("past")]
    presents = {
        _layer(s.name): s.name for s in model.blueprint.outputs if s.name.startswith("present")
    }
    # An encoder may have made the keys for cross-attention, which are then among the other inputs.
    pasts = [spec for spec in pasts if _layer(spec.name) in presents or not _is_cross(spec.name)]
    if lonely := [spec.name for spec in pasts if _layer(spec.name) not in presents]:
        raise InputError(
            f"cannot pair the cache's input '{lonely[0]}' with an output; those named present* are "
            f"{list(presents.values())[:4]}"
        )
    windows = caches.windows(model.graph)
    pasts = [
        _with_window(spec, windows[spec.name]) if spec.name in windows else spec for spec in pasts
    ]
    axes = {s.name: FIXED if s.name in windows else _token_axis(s, batch) for s in pasts}
    shapes = {s.name: _empty_shape(s, axes[s.name], batch) for s in pasts}
    if any(None in shape for shape in shapes.values()):
        shapes = _traced_shapes(model, {name: presents[_layer(name)] for name in shapes}, shapes)

    def pair(spec: TensorSpec) -> Pair:
        name, present = spec.name, presents[_layer(spec.name)]
        is_cross = _is_cross(name)
        is_fixed = axes[name] == FIXED and _holds_tokens(name) and not (is_cross or name in windows)
        if is_fixed and not caches.is_overwritten(model.graph, name, present):
            raise InputError(
                f"the cache {spec} has no free axis for tokens, and the model does not write them "
                f"into it in place. If it appends them, input_shapes= can free an axis"
            )
        is_appended = caches.start_of(model.graph, present) == name
        dtype = spec.dtype or np.dtype(np.float32)
        return Pair(name, present, shapes[name], dtype, axes[name], is_cross, is_appended)

    return tuple(map(pair, pasts))


def _layer(name: str) -> str:
    return re.sub(r"^(past|present)(_key_values)?[._]?", "", name)


def _is_cross(name: str) -> bool:
    return bool(re.search("encoder|cross", name))


def _holds_tokens(name: str) -> bool:
    return bool(re.search("key|value", _layer(name)))


def least_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The declared shape, with 1 for each free dimension."""
    return tuple(dim if isinstance(dim, int) else 1 for dim in spec.shape or ())


def _is_batch(dim: Any, batch: Any) -> bool | None:
    """Whether a dimension is the batch, or `None` if its declaration does not tell."""
    if isinstance(dim, int):
        return dim in (1, batch)
    return True if dim is not None and (dim == batch or "batch" in dim.lower()) else None


def _with_window(spec: TensorSpec, window: int) -> TensorSpec:
    batch, heads, room, depth = spec.shape or (None,) * 4
    return replace(spec, shape=(batch, heads, room if isinstance(room, int) else window, depth))


def _token_axis(spec: TensorSpec, batch: Any) -> int:
    free = [a for a, dim in enumerate(spec.shape or ()) if a and not isinstance(dim, int)]
    free = [a for a in free if batch is None or spec.shape[a] != batch]  # type: ignore[index]
    named = [a for a in free if re.search("past|seq|len", str(spec.shape[a]))]  # type: ignore[index]
    if not spec.shape:
        raise InputError(f"the cache {spec} has no axis for tokens; input_shapes= can give it one")
    return (named or free or [FIXED])[0]


def _empty_shape(spec: TensorSpec, axis: int, batch: Any) -> tuple[Any, ...]:
    def size(index: int, dim: Any) -> int | None:
        is_batch = dim == batch or (index == 0 and "*" not in str(dim) and " x " not in str(dim))
        return 0 if index == axis else dim if isinstance(dim, int) else 1 if is_batch else None

    return tuple(size(index, dim) for index, dim in enumerate(spec.shape or ()))


def _traced_shapes(
    model: Executable, presents: dict[str, str], stated: dict[str, tuple[Any, ...]]
) -> dict[str, tuple[int, ...]]:
    """The shapes of the pasts, completed from the presents of a trace that omits the pasts."""
    feeds: Any = {s.name: np.ones(least_shape(s), s.dtype) for s in model.blueprint.inputs}
    for name, shape in stated.items():
        feeds[name] = None if None in shape else np.zeros(shape, feeds[name].dtype)

    def shapes(model: Executable) -> dict[str, Any]:
        results = watched(model.program)(model.weights, feeds, {})[0]
        return dict(zip((spec.name for spec in model.blueprint.outputs), results, strict=True))

    try:
        found = jax.eval_shape(shapes, model)
    except Onnx2JaxError:
        spec = next(spec for spec in model.blueprint.inputs if feeds[spec.name] is None)
        raise InputError(
            f"cannot tell the sizes of the cache {spec}; state them with input_shapes="
        ) from None
    return {
        past: tuple(found[presents[past]].shape[a] if n is None else n for a, n in enumerate(shape))
        for past, shape in stated.items()
    }
