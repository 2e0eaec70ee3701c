"""The `attention_mask` that `Decoder` makes for a model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from onnx2jax.graph.dtypes import canonical, is_float
from onnx2jax.graph.graph import TensorSpec


class Mask(NamedTuple):
    """A mask input, whose last axis runs over all the tokens."""

    spec: TensorSpec
    has_queries: bool  # The axis before the last runs over the new tokens.
    # The entries for a token that may be attended to, and for one that may not.
    shown: float = 1
    hidden: float = 0
    first: int = 0  # The tokens before this one are hidden too.
    room: int | None = None  # For a cache of fixed length, the mask has an entry for each place.

    @classmethod
    def of(cls, spec: TensorSpec, new_tokens: Any) -> "Mask":
        """The mask that an input is. `new_tokens` is the declared last size of the model's ids."""
        shape = spec.shape or (None, None)
        if len(shape) > 2:
            return cls(spec, shape[-2] != 1)
        return cls(spec, isinstance(new_tokens, str) and shape[:-1] == (new_tokens,))

    def over(self, places: int) -> "Mask":
        """The mask for a cache of fixed length. A tokenizer's may still end with its last token."""
        keys = (self.spec.shape or (None,))[-1]
        free = None if self.is_conventional else places
        return self._replace(room=keys if isinstance(keys, int) else free)

    @property
    def dtype(self) -> Any:
        return canonical(self.spec.dtype or jnp.int64)

    @property
    def is_conventional(self) -> bool:
        """Whether it is a tokenizer's: [batch, tokens], with 1 for a token."""
        return len(self.spec.shape or "bt") == 2 and not self.has_queries

    def meanings(self) -> list[tuple[float, float]]:
        """The pairs of `shown` and `hidden` that a model may expect, in the order to try them."""
        additive = [(0.0, float(jnp.finfo(self.dtype).min))] if is_float(self) else []
        return [(1, 0), (0, 1), *additive]

    def shape_for(self, queries: Any, keys: Any) -> tuple[Any, ...]:
        last = (queries, keys) if self.has_queries else (keys,)
        front = (self.spec.shape or (1, 1))[: -len(last)]
        return *(n if axis and isinstance(n, int) else 1 for axis, n in enumerate(front)), *last

    def causal(self, positions: Array, keys: int, total: Any) -> Array:
        """The mask with which a token at each of the `positions` sees those up to itself."""
        is_seen = jnp.arange(keys) >= self.first
        if self.room:
            is_seen = is_seen & (jnp.arange(keys) < total)
        if self.has_queries:
            is_seen = is_seen & (jnp.arange(keys) <= positions[:, None])
        shown, hidden = (jnp.array(x, self.dtype) for x in (self.shown, self.hidden))
        shape = self.shape_for(len(positions), keys)
        return jnp.broadcast_to(jnp.where(is_seen, shown, hidden), shape)
