"""Tokens, the outputs of assertions.

An assertion is a node that only reports a fault. A token holds nothing, but reading one keeps the
assertion alive and passes its fault on. A branch or a loop with assertions has a token too.
"""

from collections.abc import Iterable

import numpy as np

from onnx2jax.graph.graph import Node
from onnx2jax.graph.rewriter import internal
from onnx2jax.graph.rule import Rule

_JOINED = Rule(lambda *tokens: np.True_, shape_only=True)
AFTER = Rule(lambda x, *tokens: x, maybe_static=["x", "tokens"])


def token_name(owner: str) -> str:
    return internal(owner, "token")


def is_token(name: str) -> bool:
    return name.endswith(token_name(""))


def joined(token: str, others: Iterable[str]) -> Node:
    """A node whose token carries the faults of the `others`."""
    return Node(token, "Token", tuple(others), (token,), rule=_JOINED)


def after(owner: str, x: str, tokens: Iterable[str]) -> Node:
    """A node that gives `x` unchanged, but with the faults of the tokens."""
    return Node(owner, "After", (x, *tokens), (internal(owner, "checked"),), rule=AFTER)
