"""One call of a language model, on one row and at that row's true sizes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.decoding.calls import results_of
from onnx2jax.decoding.embedding import Embedding
from onnx2jax.decoding.stacks import stacked_names, stacked_pairs, with_stacks
from onnx2jax.decoding.wiring import SOURCE_LENGTH, SUPPLIED, Pair, Wiring, least_shape, wiring_of
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.graph.dtypes import canonical
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Env
from onnx2jax.jax_support.faults import require, watched
from onnx2jax.jax_support.settings import is_wide
from onnx2jax.jax_support.shard_map import replicated
from onnx2jax.model import arguments
from onnx2jax.model.executable import Executable
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.extents import Extents, Sized
from onnx2jax.sizes.padded import Padded, cut_or_padded
from onnx2jax.sizes.symbols import Bound, Sizes, is_bounded
from onnx2jax.transforms.x64 import put

Arrays = dict[str, Array]


class Shown(NamedTuple):
    """The logits and taps of one call.

    With a row of logits for each id, the padding's rows come last. With fewer, they come first.
    """

    logits: Array
    taps: Arrays


class Row(NamedTuple):
    """What one call takes. The `ids`, or their embeddings, alone have no axis for the batch."""

    ids: Array
    others: Arrays
    filled: Array | None = None  # How many of the ids are true, if not all are.
    past: Arrays | None = None  # `None` in the first call.
    length: Array | None = None  # How many tokens the past holds, if it is not full.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """A frozen model, with what its inputs and outputs are."""

    model: Executable
    wiring: Wiring = field(metadata={"static": True})
    # If the model has taps or patches: the names of its own outputs, and those of the taps.
    names: tuple[tuple[str, ...], tuple[str, ...]] | None = field(
        default=None, metadata={"static": True}
    )
    embedding: Embedding | None = None

    @classmethod
    def of(cls, model: Executable, embedding: Executable | None) -> "Network":
        """The network for a model. It keeps an `embedding` model whose results it takes."""
        embed = Embedding(embedding) if embedding else None
        wiring = wiring_of(model, embed.outputs if embed else ())
        return cls(model, wiring, embedding=embed if wiring.embedded else None)

    def probed(self, taps: Sequence[str], patches: Any) -> "Network":
        if not taps and patches is None:
            return self
        cached = {name for pair in self.wiring.pairs for name in (pair.past, pair.present)}
        if names := sorted(cached.intersection(self.model.patched(patches))):
            raise InputError(
                f"a patch of the cache '{names[0]}' would act on old tokens again in each step; "
                f"patch the new keys or values, before they join it"
            )
        taps = self.model.tapped(taps)
        model = self.model.probed(taps, patches, can_pause=False)
        return dataclasses.replace(self, model=model, names=(self.model.graph.outputs, tuple(taps)))

    def rewired(self, **changes: Any) -> "Network":
        return dataclasses.replace(self, wiring=dataclasses.replace(self.wiring, **changes))

    def stacked(self) -> "Network":
        """The network with stacks as its cache. It takes only a first call, or one token."""
        return self.rewired(pairs=stacked_pairs(self.wiring)) if self.wiring.may_stack else self

    def _program(self, capacity: int) -> tuple[Program, Sequence[str]]:
        """The program for the wiring's cache and tables, and the names of its results."""
        program, kept, wiring = self.model.program, self.model.blueprint.compiled, self.wiring
        outputs, taps = self.names or (program.graph.outputs, ())
        stacks, switch = tuple(pair for pair in wiring.pairs if pair.layers), wiring.switch
        if not (stacks or switch):
            return program, [*outputs, *taps]
        is_long = switch and capacity > switch.limit if wiring.is_long is None else wiring.is_long
        if (key := (program, stacks, is_long)) not in kept:
            graph = switch.taken(program.graph, bool(is_long)) if switch else program.graph
            graph = with_stacks(graph, stacks, wiring.ids) if stacks else graph
            kept[key] = Program(graph, program.setup, program.by_value, program.advice)
        return kept[key], stacked_names([*outputs, *taps], stacks, "present")

    @property
    def token_type(self) -> np.dtype:
        """The type of what the model itself takes for a token: its id or its embedding."""
        return canonical(self.model.graph.spec(self.wiring.ids).dtype or np.int64)

    @property
    def ids_type(self) -> np.dtype:
        return self.embedding.ids_type if self.embedding else self.token_type

    @property
    def is_wide(self) -> bool:
        """Whether the cache or the logits have 64 bits."""
        return any(map(is_wide, (*self.wiring.pairs, self.model.graph.spec(self.wiring.logits))))

    def __call__(self, row: Row, capacity: int) -> tuple[Shown, Arrays]:
        """The logits and the new cache. With its past, the row has at most `capacity` tokens."""
        wiring, (program, names) = self.wiring, self._program(capacity)
        sizes = _sizes_of(row, capacity, wiring)
        values, known = _inputs(wiring, row, sizes)
        values, extents = _with_true_source(wiring, row, values, sizes.extents)
        given = {*row.others, *(pair.past for pair in wiring.pairs)}
        results = results_of(self.model, values, extents, known, program, given)
        named, taps = dict(zip(names, results, strict=True)), self.names[1] if self.names else ()
        pairs = [pair for pair in wiring.pairs if row.past is None or not pair.is_cross]
        presents = {pair.past: _present(pair, named[pair.present], sizes) for pair in pairs}
        whole = (pair for pair in wiring.growing if not pair.layers)
        _require_all_tokens([_true_size(named[pair.present], pair.axis) for pair in whole], sizes)
        tapped = {name: _array(named[name]) for name in taps}
        tapped = {name: x[0] if x.shape[:1] == (1,) else x for name, x in tapped.items()}
        return Shown(_logits(wiring, named[wiring.logits], sizes), tapped), presents


def as_input(graph: Graph, name: str, x: Any) -> Any:
    """The value in its input's type. It is for a batch, so its shape is not checked."""
    spec = dataclasses.replace(graph.spec(name), shape=None)
    return put(arguments.as_values(graph.replace(specs={name: spec}), (), {name: x})[0][name])


def exact_row(network: Network, others: Arrays, count: int, held: int | None) -> Row:
    """The types of a call on `count` tokens: the first call, or one after `held` tokens."""
    wiring, like = network.wiring, jax.ShapeDtypeStruct
    types = {name: like(x.shape, x.dtype) for name, x in others.items()}
    if network.embedding and wiring.embedded - {wiring.ids}:
        ids = like((count,), network.ids_type)
        made = jax.eval_shape(watched(Embedding.__call__), network.embedding, ids)[0]
        types |= {
            n: like((1, *made[n].shape), made[n].dtype) for n in wiring.embedded - {wiring.ids}
        }
    for name in wiring.per_token - wiring.embedded:
        types[name] = like((1, count, *others[name].shape[2:]), others[name].dtype)
    row = Row(like((count, *wiring.token_shape), network.token_type), types)  # type: ignore[arg-type]
    if held is None:
        return row
    past: Any = {p.past: like(p.shape_for(held), canonical(p.dtype)) for p in wiring.pairs}
    if cross := [pair.past for pair in wiring.pairs if pair.is_cross]:
        first = watched(lambda network, row: network(row, 1)[1])
        presents = jax.eval_shape(first, network, exact_row(network, others, 1, None))[0]
        past |= {name: presents[name] for name in cross}
    return row._replace(past=past)


class _Size(NamedTuple):
    dim: Any  # An integer, or a symbolic size.
    true: Any
    room: int


class _Sizes(NamedTuple):
    """The numbers of tokens in one call."""

    extents: Extents
    held: _Size
    new: _Size

    @property
    def total(self) -> Any:
        return self.held.dim + self.new.dim


def _sizes_of(row: Row, capacity: int, wiring: Wiring) -> _Sizes:
    room, extents = len(row.ids), Extents()
    count: Any = room
    length: Any = 0
    if row.filled is not None and room > 1:
        count = jnp.clip(row.filled, 1, room)
        extents = extents.adding(Bound(1, room, room), count)[0]
    dims = len(extents.bounds)
    if row.length is not None and capacity > (least := 1 if dims else room):
        length = jnp.clip(row.length, 0, capacity - count)
        extents = extents.adding(Bound(0, capacity - least, capacity), length)[0]
    elif row.past is not None and row.length is None:
        length = capacity - room
    symbols = Sizes(extents.bounds)
    new = _Size(symbols.dim(0) if dims else room, count, room)
    if len(extents.bounds) == dims:
        return _Sizes(extents, _Size(length, length, length), new)
    # The minimum changes no size. It tells JAX that the sum fits, though the two bounds do not.
    held = jax.core.min_dim(symbols.dim(dims), capacity - new.dim)
    return _Sizes(extents, _Size(held, length, capacity), new)


def _inputs(wiring: Wiring, row: Row, sizes: _Sizes) -> tuple[Env, Env]:
    """The model's inputs: those that are traced, and those that are known."""
    _, held, new = sizes
    values: Env = {**row.others}  # type: ignore[dict-item]
    known: Env = {}
    for pair in wiring.pairs:
        if row.past is None:
            values[pair.past] = jnp.zeros(pair.shape, canonical(pair.dtype))
        elif pair.grows:
            past = cut_or_padded(row.past[pair.past], pair.shape_for(held.room))
            values[pair.past] = _sized(past, pair.shape_for(held.dim))
        else:
            values[pair.past] = row.past[pair.past]
    values[wiring.ids] = _sized(row.ids[None], (1, new.dim, *wiring.token_shape))
    for name in wiring.per_token:
        values[name] = _sized(row.others[name], (1, new.dim, *row.others[name].shape[2:]))
    positions = held.true + jnp.arange(new.room)
    keys = held.room if is_bounded(held.dim) else held.room + new.room
    total = held.true + new.true
    for mask in wiring.masks:
        causal = mask.causal(positions, mask.room or keys, total)
        values[mask.spec.name] = _sized(causal, mask.shape_for(new.dim, mask.room or sizes.total))
    for spec in wiring.supplied:
        front, dtype = least_shape(spec)[:-1], canonical(spec.dtype or np.int64)
        match SUPPLIED[spec.name]:
            case "positions":
                spread = jnp.broadcast_to(positions.astype(dtype), (*front, new.room))
                values[spec.name] = _sized(spread, (*front, new.dim))
            case "held" | "last" | "count" as kind:
                number = {"held": held.true, "last": total - 1, "count": total}[kind]
                values[spec.name] = jnp.full((*front, 1), number, dtype)
            case "kept":
                rows = new.dim if wiring.needs_all_logits else 1
                known[spec.name] = np.full(least_shape(spec), rows)
            case "total":
                known[spec.name] = np.full((), sizes.total)
            case "branch":
                known[spec.name] = np.full((1,) * len(spec.shape or ()), row.past is not None)
    return values, known


def _with_true_source(
    wiring: Wiring, row: Row, values: Env, extents: Extents
) -> tuple[Env, Extents]:
    """The inputs with their true size along the encoder's tokens, and the extents with it."""
    if not wiring.padded:
        return values, extents
    values, axes = dict(values), dict(wiring.padded)
    room = next(row.others[name].shape[axis] for name, axis in wiring.padded)
    extents, dim = extents.adding(Bound(1, room, room), jnp.squeeze(values.pop(SOURCE_LENGTH)))
    if row.past is not None:
        axes |= {pair.past: pair.axis for pair in wiring.pairs if pair.is_cross}
    for name, axis in axes.items():
        x: Any = values[name]
        if x.shape[axis] != room:
            raise OperatorError(f"'{name}' must have an entry for each of the encoder's tokens")
        values[name] = Sized(x, (*x.shape[:axis], dim, *x.shape[axis + 1 :]))
    return values, extents


def _sized(x: Array, shape: Sequence[Any]) -> Any:
    if not any(map(is_bounded, shape)):
        return x
    return Sized(x, tuple(str(dim) if is_bounded(dim) else dim for dim in shape))


def _array(x: Any) -> Array:
    return replicated(x.array if isinstance(x, Padded) else x)


def _true_size(x: Any, axis: int) -> Any:
    return x.sizes.get(axis, x.array.shape[axis]) if isinstance(x, Padded) else x.shape[axis]


def _present(pair: Pair, x: Any, sizes: _Sizes) -> Array:
    """The output for a cached tensor, which must hold the old tokens and the new."""
    array = _array(x)
    if pair.is_cross or pair.layers:
        return array
    if not pair.grows and array.shape != pair.shape:
        raise OperatorError(
            f"the cache '{pair.past}' grows, but has no free axis; input_shapes= can free one"
        )
    if pair.grows:
        room = array.shape[pair.axis] if array.ndim == len(pair.shape) else 0
        is_exact = not is_bounded(sizes.total)
        if array.shape != pair.shape_for(sizes.total if is_exact else max(room, sizes.new.room)):
            raise OperatorError(
                f"the output '{pair.present}' must hold one row's old tokens and its new ones, as "
                f"{list(pair.shape_for('tokens'))}, but is {list(array.shape)}"
            )
    return array


def _require_all_tokens(lengths: Sequence[Any], sizes: _Sizes) -> None:
    if not lengths or not is_bounded(sizes.total):
        return
    stacked, total = jnp.array(lengths), sizes.held.true + sizes.new.true
    message = "an output present* holds {} tokens, but the model was given {}"
    worst = stacked[jnp.argmax(stacked != total)]
    require(worst == total, message, worst, total, error=OperatorError)


def _logits(wiring: Wiring, x: Any, sizes: _Sizes) -> Array:
    """The logits as `Shown` has them. A model that gives fewer has kept its last tokens' rows."""
    array, new = _array(x), sizes.new
    kept = _true_size(x, array.ndim - 2) if array.ndim > 1 else 1
    rows = array.shape[-2] if array.ndim > 1 else 1
    is_too_long = isinstance(kept, int) and kept > new.room
    if not (array.ndim and rows) or any(n != 1 for n in array.shape[:-2]) or is_too_long:
        raise OperatorError(
            f"for one row of up to {new.room} tokens, the output '{wiring.logits}' must be "
            f"[1, tokens, vocabulary], but is {list(array.shape)}"
        )
    is_right = kept == new.true if rows >= new.room else (kept > 0) & (kept <= new.true)
    message, place = "it has logits for {} of {} tokens", f"the output '{wiring.logits}'"
    require(is_right, message, kept, new.true, place=place, error=OperatorError)
    array = array.reshape(rows, array.shape[-1])
    return array[: new.room] if rows >= new.room else last_rows(array, kept, rows)


def last_rows(x: Array, count: Any, wanted: int) -> Array:
    """The last `wanted` of the first `count` rows, after zeros if there are too few."""
    at = count - wanted + jnp.arange(wanted)
    return jnp.where(at[:, None] >= 0, jnp.take(x, at, 0, mode="clip"), 0)
