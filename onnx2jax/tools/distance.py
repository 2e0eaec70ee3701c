"""How far apart two results are."""

import math
from typing import Any

import jax
import numpy as np


def relative_error(got: Any, want: Any) -> float:
    """The L2 norm of the difference over the norm of `want`, for arrays, sequences or maps."""
    trees: list[Any] = [jax.tree.structure(x) for x in (got, want)]
    if trees[0] != trees[1]:
        return math.inf
    return max(map(_array_error, jax.tree.leaves(got), jax.tree.leaves(want)), default=0.0)


def _array_error(got: Any, want: Any) -> float:
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "OSUT":
        texts = [x.decode() if isinstance(x, bytes) else x for x in want.flat]
        return 0.0 if list(got.flat) == texts else math.inf
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    # A result that should be zero is rounding noise, which has no relative error.
    scale = max(float(np.linalg.norm(want[np.isfinite(want)])), 1e-4 * math.sqrt(want.size + 1))
    error = float(np.linalg.norm(got[~same] - want[~same]) / scale)
    return error if math.isfinite(error) else math.inf
