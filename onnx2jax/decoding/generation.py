"""The compiled loop that chooses tokens and feeds them back."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding import probes
from onnx2jax.decoding.attempts import Attempts
from onnx2jax.decoding.cache import Cache, capacities_for, empty_cache
from onnx2jax.decoding.choice import Choice, traced_process
from onnx2jax.decoding.chunks import Chunk, compacted, last_logits, where_rows
from onnx2jax.decoding.compiled import compiled
from onnx2jax.decoding.inputs import Prompts
from onnx2jax.decoding.ledger import (
    Ledger,
    Verdict,
    earlier,
    has_failed,
    no_entries,
    settled_by_row,
)
from onnx2jax.decoding.network import Arrays, Network
from onnx2jax.decoding.search import Search, Texts
from onnx2jax.decoding.steps import Feeder, Plan, require_numbers
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.graph.static import is_traced, is_unreadable
from onnx2jax.jax_support.faults import Fault, require
from onnx2jax.jax_support.settings import promotion
from onnx2jax.transforms.x64 import in_x64


def generated(
    attempts: Attempts,
    prompts: Prompts,
    choice: Choice,
    beams: int = 1,
    patches: Any = None,
    stride: int = 1,
    found: Sequence[Fault] = (),
) -> Iterator[Any]:
    """Yields all the tokens so far: after the first, and then at most `stride` new ones apart.

    The `found` faults are those of the arguments.
    """

    def run(prompts: Prompts, counts: tuple[int, ...]) -> Iterator[Any]:
        if names := sorted(prompts.network.wiring.per_token):
            raise InputError(f"generate has no {names} for new tokens; feed them in steps")
        network, most = prompts.network.probed((), patches).stacked(), attempts.max_length
        prompts = prompts._replace(network=network).in_bucket(obeys_max_dims=not counts)
        plan = Plan((min(prompts.ids.shape[1], most),), "empty", counts)
        capacities = capacities_for(network, prompts.ids.shape[1], most, growth=2)
        return _rounds(prompts, choice, beams, plan, capacities, stride)

    latest = 0
    for made, tokens, verdicts in attempts.results(run, prompts):
        tokens = settled_by_row(tokens, found, verdicts)
        if made > latest:  # An attempt that begins again repeats its first tokens.
            latest = made
            yield tokens


def _rounds(
    prompts: Prompts, choice: Choice, beams: int, plan: Plan, capacities: Sequence[int], stride: int
) -> Iterator[tuple[int, Any, list[Verdict]]]:
    """Yields how many tokens were made, all tokens, and the latest faults.

    The `plan` is for the prompts, and the cache takes each of the `capacities` in turn.
    """
    (network, ids, valid, others), process = prompts, choice.process
    count, room = int(choice.most_tokens), capacities[-1] + 1
    longest = ids.shape[1] if is_traced(valid) else int(valid.sum(1).max())
    first, verdict = _start(
        network, ids, valid, others, plan=plan, capacity=capacities[0], room=room
    )
    if process is not None:
        rows, words = beams * len(ids), first.logits.shape[-1]
        choice = choice._replace(process=traced_process(process, rows, words, room))
    search, later = _begin(network, first._replace(cache=None), choice, beams=beams)
    yield 1, search.result(count), [verdict, later]
    cache = first.cache if beams == 1 else _repeated(network, first.cache, times=beams)
    made = 1

    def launched(capacity: int, end: int) -> Iterator[tuple[int, Search, Verdict]]:
        nonlocal cache, search, made
        if _capacity_of(network, cache, capacity) < capacity:
            cache = _grow(network, cache, capacity=capacity)
        while made < end:
            made = min(made + stride, end)
            cache, search, verdict = proceed(
                network, cache, search, others, choice, made, capacity=capacity
            )
            yield made, search, verdict

    for capacity in capacities:
        end = count if capacity == capacities[-1] else min(count, capacity + 1 - longest)
        if made >= end or _is_over(search):
            continue
        # The next steps are launched before these are read, so that the device never waits.
        for (number, found, verdict), _ in pairwise(
            chain(launched(capacity, end), [(0, search, later)])
        ):
            yield number, found.result(count), [verdict]
            if _is_over(found):
                return


def _is_over(search: Search) -> bool:
    return not is_unreadable(search) and bool(np.asarray(search.is_done).all())


def _capacity_of(network: Network, cache: Cache, default: int) -> int:
    return next((cache.past[p.past].shape[1 + p.axis] for p in network.wiring.growing), default)


def _in_model_types(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the cache and the logits 64 bits wide if the model's are. Neither leaves `generate`."""

    @wraps(function)
    def call(network: Network, *args: Any, **static: Any) -> Any:
        run = partial(function, **static)
        with promotion():
            return in_x64(run, network, *args) if network.is_wide else run(network, *args)

    return call


class _Started(NamedTuple):
    """The prompts, after the model has seen them."""

    texts: Texts
    cache: Any
    logits: Array
    has_failed: Array


@compiled(static_argnames=("plan", "capacity", "room"))
@_in_model_types
def _start(
    network: Network,
    ids: Array,
    valid: Array,
    others: Arrays,
    *,
    plan: Plan,
    capacity: int,
    room: int,
) -> tuple[_Started, Verdict]:
    """Feeds the prompts to an empty cache of that `capacity`. The texts have `room` for so many."""
    network, ids, others = lax.stop_gradient((network.rewired(needs_all_logits=False), ids, others))
    feeder, chunk = Feeder(network, plan, Ledger()), compacted(network.wiring, ids, valid, others)
    shown, cache, entries = feeder.feed(empty_cache(network, len(ids), plan.capacities[-1]), chunk)
    texts, logits = Texts.of(chunk.ids, chunk.added, room), last_logits(shown.logits, chunk)
    cache = _grown(network, cache, capacity=capacity)
    return _Started(texts, cache, logits, has_failed(entries)), feeder.ledger.verdict(entries)


@compiled(static_argnames="beams")
@_in_model_types
def _begin(
    network: Network, started: _Started, choice: Choice, *, beams: int
) -> tuple[Search, Verdict]:
    """Chooses each first token. Prompts of all lengths share this program."""
    search = Search.after(started.texts, started.has_failed, beams)
    ledger, logits = Ledger(), started.logits.repeat(beams, 0)
    search, _, entries = _extended(ledger, search, logits, choice, no_entries(len(logits)), None)
    return search, ledger.verdict(entries)


@compiled(static_argnames="times")
@_in_model_types
def _repeated(_: Network, cache: Cache, *, times: int) -> Cache:
    return jax.tree.map(lambda x: x.repeat(times, 0), cache)


def _extended(
    ledger: Ledger, search: Search, logits: Array, choice: Choice, entries: Array, most: int | None
) -> tuple[Search, Array | None, Array]:
    """`Search.extended`, and each text's fault. `entries` are those of the step with the logits."""

    def check(logits: Array, scores: Array, has_way: Array) -> None:
        require_numbers(logits)
        require(logits.max() > -jnp.inf, "all of the model's logits are -inf", error=OperatorError)
        if choice.process is not None:
            require(~jnp.isnan(scores), "process gave NaN", error=InputError)
            require(has_way, "process left no token to choose", error=InputError)

    scores = search.scores(logits, choice, most)
    found = jax.vmap(ledger.watched(check))(logits, scores, search.has_way(scores))[1]
    # Texts that are done run on, since that is quickest, but their results are dropped.
    is_done = search.is_done.repeat(len(logits) // len(search.is_done))
    entries = where_rows(is_done, jnp.zeros_like(entries), earlier(entries, found))
    return *search.extended(scores, choice, has_failed(entries)), entries


def _grown(network: Network, cache: Cache, *, capacity: int) -> Cache:
    def grown(x: Array, axis: int) -> Array:
        return jnp.pad(x, [(0, (capacity - n) * (a == axis)) for a, n in enumerate(x.shape)])

    past = {p.past: grown(cache.past[p.past], 1 + p.axis) for p in network.wiring.growing}
    return cache._replace(past=cache.past | past)


_grow = compiled(static_argnames="capacity")(_in_model_types(_grown))


@compiled(donate_argnames="cache", static_argnames="capacity")
@_in_model_types
def proceed(
    network: Network,
    cache: Cache,
    search: Search,
    others: Arrays,
    choice: Choice,
    until: Array,
    *,
    capacity: int,
) -> tuple[Cache, Search, Verdict]:
    """Goes on until the texts have so many new tokens, or are done. `cache` lacks their last."""
    network, others = lax.stop_gradient((network, others))
    batch, rows = len(search.is_done), len(cache.length)
    if 1 < batch < rows:  # The beams of a single prompt share its inputs.
        network = probes.resolved(network, others, batch)
        own = network.wiring.own_inputs(others, batch)
        network = network.rewired(shared=frozenset(others).difference(own))
        others = others | {name: others[name].repeat(rows // batch, 0) for name in own}
    feeder = Feeder(network, Plan((capacity,), "started"), Ledger())

    def goes_on(carry: tuple[Cache, Search, Array]) -> Array:
        return (carry[1].made < until) & ~carry[1].is_done.all()

    def step(carry: tuple[Cache, Search, Array]) -> tuple[Cache, Search, Array]:
        cache, search, before = carry
        chunk = Chunk(search.texts.last[:, None].astype(network.ids_type), others)
        shown, cache, entries = feeder.feed(cache, chunk)
        logits = last_logits(shown.logits, chunk)
        search, parents, entries = _extended(
            feeder.ledger, search, logits, choice, entries, capacity + 1
        )
        if parents is not None:
            cache = cache._replace(past={name: x[parents] for name, x in cache.past.items()})
        return cache, search, earlier(before, entries)

    cache, search, entries = lax.while_loop(goes_on, step, (cache, search, no_entries(rows)))
    return cache, search, feeder.ledger.verdict(entries)
