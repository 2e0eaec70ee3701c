"""Checks the tokens and the masks that a `Decoder` is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.graph.static import describe, is_traced
from onnx2jax.jax_support.faults import require


def valid_ids(ids: Any, mask: Any, held: Any = None) -> Any:
    """Which ids are no padding. A mask may also cover the tokens that a cache has `held`."""
    if mask is None:
        return None
    mask = jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
    extra = mask.shape[1] - ids.shape[1] if mask.ndim == 2 and len(mask) == len(ids) else -1
    wrong_shape = f"attention_mask is {describe(mask)}, but ids are {describe(ids)}"
    if extra < 0 or (extra and held is None):
        raise InputError(wrong_shape)
    marks = mask.astype(bool)
    check(
        mask == marks.astype(mask.dtype), "attention_mask must be 1 for a token and 0 for padding"
    )
    if extra:
        held = held if is_traced(held) else np.asarray(held)
        message = f"{wrong_shape}, and its first columns do not count the tokens in the cache"
        check(marks[:, :extra].sum(1, np.int32) == held, message)
    return marks[:, extra:]


def valid_prompts(ids: Any, mask: Any) -> Any:
    """Which ids are no padding, where no row may be empty."""
    valid = np.ones(ids.shape[:2], bool) if mask is None else valid_ids(ids, mask)
    check(valid.any(1), "each row needs a token that attention_mask does not hide")
    return valid


def narrow_ids(ids: Any, valid: Any, dtype: np.dtype) -> Any:
    """The ids in the type that JAX holds them in. Only padding may lose bits on the way."""
    if ids.dtype == dtype or ids.ndim > 2:  # Embeddings have their input's type already.
        return ids
    ids = ids if is_traced(ids) else np.asarray(ids)
    fits = ids.astype(dtype) == ids
    check(fits if valid is None else fits | ~valid, "an id is beyond 32 bits and the vocabulary")
    return ids.astype(dtype)


def token_counts(ids: Any, valid: Any) -> Any:
    return np.full(len(ids), ids.shape[1]) if valid is None else valid.sum(1)


def check_room(used: Any, more: Any, max_length: int) -> None:
    """Refuses what is known not to fit. The rest is a fault at run time."""
    used, more = np.broadcast_arrays(*(0 if is_traced(n) else n for n in (used, more)))
    row = np.argmax(used + more)
    if used.flat[row] + more.flat[row] > max_length:
        raise InputError(
            f"{used.flat[row]} tokens and {more.flat[row]} more do not fit in "
            f"max_length={max_length}"
        )


def check(ok: Any, message: str) -> None:
    """Raises unless all of `ok` holds. If it is traced, that is a fault at run time."""
    if isinstance(ok, jax.core.Tracer):
        require(ok, message, error=InputError)
    elif not np.all(ok):
        raise InputError(message)
