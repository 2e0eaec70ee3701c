"""Finds out, by tracing a language model, what its inputs and outputs do not declare."""

import bisect

import jax

from onnx2jax.decoding.masks import Mask
from onnx2jax.decoding.network import Arrays, Network, exact_row
from onnx2jax.decoding.visibility import seen_tokens
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.jax_support.faults import watched


def resolved(network: Network, others: Arrays, batch: int) -> Network:
    """The network with the inputs that its rows share, and with the meaning of its masks."""
    network = network.rewired(shared=_shared(network, others, batch), doubtful=frozenset())
    others = first_row(network.wiring, others, batch)
    return network.rewired(masks=tuple(_read(network, m, others) for m in network.wiring.masks))


def first_row(wiring: Wiring, others: Arrays, batch: int) -> Arrays:
    """The types of the other inputs, as one row gets them."""
    own = wiring.own_inputs(others, batch)
    shapes = {name: (1, *x.shape[1:]) if name in own else x.shape for name, x in others.items()}
    return {name: jax.ShapeDtypeStruct(shapes[name], x.dtype) for name, x in others.items()}  # type: ignore[misc]


def is_stepwise(network: Network, others: Arrays, is_first: bool) -> bool:
    """Whether the model takes one token at a time, in its first call or in a later one.

    An export that was traced on one token may accept more, but then has no causal mask.
    """
    wiring = network.wiring
    if is_first in wiring.stepwise or is_first not in wiring.traced_on_one:
        return is_first in wiring.stepwise
    if not _accepts(network, others, 2, 1):
        return True
    seen = seen_tokens(network, others, 2)
    return wiring.has_branch if seen is None else bool(seen[0, -1])


def with_limits(network: Network, others: Arrays, shape: tuple[int, ...], most: int) -> Wiring:
    """The wiring with the model's limits: how many tokens it holds, and takes in one call.

    `shape` is that of the ids. This takes several traces, so it runs only after a call has failed.
    """
    others = first_row(network.wiring, others, shape[0])
    names = [n for n in network.wiring.named_like_ids if others[n].shape[:2] == (1, shape[1])]
    if names and not _accepts(network, others, 1, None):
        network = network.rewired(per_token=frozenset(names))
    if not (_accepts(network, others, 1, None) and _accepts(network, others, 1, 1)):
        return network.wiring
    if not _accepts(network, others, 1, most - 1):
        most = bisect.bisect(
            range(most), False, 2, key=lambda n: not _accepts(network, others, 1, n)
        )
        network = network.rewired(most_tokens=most)
    starts = {True: None, False: 1}
    single = (first for first, held in starts.items() if not _accepts(network, others, 2, held))
    return network.rewired(stepwise=network.wiring.stepwise.union(single)).wiring


def _accepts(network: Network, others: Arrays, count: int, held: int | None) -> bool:
    """Whether the model can be traced on `count` tokens, at first or after `held` others."""
    try:
        row = exact_row(network, others, count, held)
        jax.eval_shape(watched(lambda model, row: model(row, count + (held or 0))), network, row)
    except Onnx2JaxError:
        return False
    return True


def _shared(network: Network, others: Arrays, batch: int) -> frozenset[str]:
    """The inputs that all rows share. Where only its size suggests a batch, a trace decides."""
    wiring = network.wiring
    names = sorted(wiring.doubtful.intersection(wiring.own_inputs(others, batch)))
    if batch == 1 or not names:
        return wiring.shared

    def works(shared: frozenset[str]) -> bool:
        row = first_row(network.rewired(shared=shared).wiring, others, batch)
        return _accepts(network, row, 1, None)

    choices = [wiring.shared, wiring.shared.union(names)]
    choices += [wiring.shared | {name} for name in names if len(names) > 1]
    found = list(filter(works, choices))
    if len(found) > 1:
        raise InputError(
            f"cannot tell whether the first axis of {names} is the batch. With input_shapes=, give "
            f"it the name that it has in '{wiring.ids}' if it is, and a fixed size if it is not"
        )
    return found[0] if found else wiring.shared


def _read(network: Network, mask: Mask, others: Arrays) -> Mask:
    """The mask with its `shown` and `hidden` values, found by trying each meaning on the model."""
    if mask.is_conventional and is_integer(mask):
        return mask

    def shows(tried: Mask, wanted: list[bool]) -> bool:
        masks = tuple(tried if other is mask else other for other in network.wiring.masks)
        seen = seen_tokens(network.rewired(masks=masks), others, 1)
        return seen is not None and seen.tolist() == [wanted]

    for shown, hidden in mask.meanings():
        meant = mask._replace(shown=shown, hidden=hidden)
        if shows(meant, [True, True]) and shows(meant._replace(first=1), [False, True]):
            if mask.spec.shape is None and hidden:
                raise InputError(f"give the shape of the mask '{mask.spec.name}' in input_shapes=")
            return meant
    if mask.is_conventional:
        return mask
    raise InputError(
        f"cannot tell which entries of {mask.spec} hide a token: neither 0, 1 nor a large negative "
        f"number does so in the model's first softmax"
    )
