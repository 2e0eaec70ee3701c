"""Compiles the functions of a `Decoder`, and keeps their code with its model."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax

from onnx2jax.decoding.ledger import Verdict, has_raised
from onnx2jax.errors import NonFiniteError
from onnx2jax.jax_support.alarms import (
    Alarms,
    asked,
    asking,
    for_each_example,
    is_staged,
    own_alarms,
)
from onnx2jax.runtime.status_line import StatusLine


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for `function(network, ...)`, whose compiled code is freed with the model's.

    JAX's caches would keep the structure of a `Network` argument, and with it the blueprint.
    An `Encoder` may stand for the network.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        line = StatusLine("compiling")

        @line.started_by
        def of_leaves(structure: Any, leaves: Any, *args: Any, **static: Any) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *args, **static)

        def run(alarms: Alarms | None, network: Any, *args: Any, **static: Any) -> Any:
            (leaves, structure), kept = jax.tree.flatten(network), network.model.blueprint.compiled
            if (key := (function, structure, alarms)) not in kept:
                kept[key] = jax.jit(wraps(function)(partial(of_leaves, structure)), **options)
            with line:
                return kept[key](leaves, *args, **static)

        @wraps(function)
        @own_alarms
        def call(network: Any, *args: Any, **static: Any) -> Any:
            alarms = asked()
            if alarms is None or is_staged():
                return run(alarms if alarms and alarms.within else None, network, *args, **static)

            def replay(verdict: Verdict, network: Any, args: Any) -> None:
                """Computes the call step by step, so that the model's nodes can be searched."""
                if has_raised(verdict, NonFiniteError):
                    with asking(alarms._replace(within="replayed")), jax.disable_jit():
                        function(network, *args, **static)

            given = jax.tree.map(copy.copy, args) if "donate_argnames" in options else args
            with asking(alarms._replace(within="compiled")):
                results = run(asked(), network, *given, **static)
            if isinstance(results[-1], Verdict):
                for_each_example(replay, results[-1], network, args)
            return results

        return call

    return decorate
