"""Operators on text. All run on the host, except that TfIdfVectorizer counts integers in JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends import regex
from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import microsoft, op
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.static import Tensor, namespace
from onnx2jax.numerics.indices.lookup import row_positions


def _texts(x: np.ndarray) -> list[str]:
    if x.dtype != STRING:
        raise ValueError("the input must hold strings")
    return x.ravel().tolist()


def _padded(rows: Sequence[list[str]], shape: tuple[int, ...], fill: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    table = [row + [fill] * (width - len(row)) for row in rows]
    return np.array(table, STRING).reshape(*shape, width)


def _spans(pattern: Any, text: str, shortest: int = 0) -> Iterator[tuple[int, int]]:
    """The matches of at least `shortest` characters. One may start inside a shorter one."""
    matches = pattern.finditer(text)
    while match := next(matches, None):
        begin, end = match.span()
        if end - begin >= shortest:
            yield begin, end
        elif end - begin > 1:
            matches = pattern.finditer(text, begin + 1)


@op("StringConcat", since=20, host=True)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(np.strings.add(x, y), STRING)


@op("StringSplit", since=20, host=True)
def string_split(
    x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1
) -> tuple[np.ndarray, np.ndarray]:
    texts = [text if delimiter else text.strip() for text in _texts(x)]
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


@op("RegexFullMatch", since=20, host=True)
def regex_full_match(x: np.ndarray, *, pattern: str) -> np.ndarray:
    match = regex.compiled(pattern).fullmatch
    return np.array([match(text) is not None for text in _texts(x)], bool).reshape(x.shape)


@op("StringNormalizer", since=10, host=True)
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> np.ndarray:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have shape [C] or [1, C]")
    is_turkic = locale[:2].lower() in ("tr", "az")

    # Like C's locales, both change each character alone, and never into several.
    def lower(text: str) -> str:
        text = text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}") if is_turkic else text
        return text.lower() if text.isascii() else "".join(c.lower()[0] for c in text)

    def upper(text: str) -> str:
        text = text.replace("i", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}") if is_turkic else text
        return "".join(c.upper() if len(c.upper()) == 1 else c for c in text)

    actions: Mapping[str, Callable[[str], str]] = {"NONE": str, "LOWER": lower, "UPPER": upper}
    change = chosen("case_change_action", case_change_action, actions)
    key = actions["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(key, stopwords))
    kept = [change(text) for text in _texts(x) if not dropped or key(text) not in dropped]
    return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)


@microsoft("Tokenizer", host=True)
def tokenizer(
    x: np.ndarray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> np.ndarray:
    if not separators and not tokenexp:
        raise ValueError("it needs separators or tokenexp")
    if mincharnum < 1:
        raise ValueError("mincharnum must be positive")

    patterns = [regex.compiled(pattern, longest_match=True) for pattern in separators or [tokenexp]]

    def between(separator: Any, text: str) -> Iterator[str]:
        start = 0
        for begin, end in _spans(separator, text):
            yield text[start:begin]
            start = max(end, begin + 1)
        yield text[start:]

    def tokens_of(text: str) -> list[str]:
        if list(separators) == [""] or (not separators and tokenexp == "."):
            return list(text)
        if not separators:
            return [text[a:b] for a, b in _spans(patterns[0], text, mincharnum)]
        tokens = [text]
        for pattern in patterns:
            tokens = [t for whole in tokens for t in between(pattern, whole) if t[mincharnum - 1 :]]
        return tokens

    rows = list(map(tokens_of, _texts(x)))
    rows = [["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows
    return _padded(rows, x.shape, pad_value)


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    pool: Sequence[Any] = pool_strings if x.dtype == STRING else pool_int64s
    if not pool or x.ndim > 2:
        raise ValueError("the input must have the type of the pool, and one or two dimensions")
    if min_gram_length < 1 or max_skip_count < 0:
        raise ValueError("min_gram_length must be positive, and max_skip_count not negative")
    groups = _gram_groups(len(pool), ngram_counts)
    total = sum(map(len, groups.values()))
    if len(ngram_indexes) != total or len(weights) not in (0, total):
        raise ValueError(f"ngram_indexes and weights need an entry for each of {total} n-grams")
    if not 0 <= min(ngram_indexes) <= max(ngram_indexes) < MAX_HOST_ELEMENTS:
        raise ValueError(f"ngram_indexes must be between 0 and {MAX_HOST_ELEMENTS:,}")

    xp = namespace(x)
    rows, count = xp.atleast_2d(x), _count_texts if x.dtype == STRING else _count_integers
    parts = [
        count(rows, pool, starts, max_skip_count + 1 if n > 1 else 1)
        if min_gram_length <= n <= max_gram_length
        else xp.zeros((rows.shape[0], len(starts)), np.float32)
        for n, starts in groups.items()
    ]
    counts, scale = xp.hstack(parts), np.array(weights or 1, np.float32)
    modes = {
        "TF": lambda: counts,
        "IDF": lambda: (counts > 0) * scale,
        "TFIDF": lambda: counts * scale,
    }
    y = xp.zeros((rows.shape[0], max(ngram_indexes) + 1), np.float32)
    index: Any = (slice(None), np.array(ngram_indexes, np.int32))
    values = chosen("mode", mode, modes)()
    if xp is np:
        np.add.at(y, index, values)
    else:
        y = y.at[index].add(values)
    return y if x.ndim == 2 else y[0]


def _gram_groups(size: int, ngram_counts: Sequence[int]) -> dict[int, range]:
    """For each length `n`, the positions in the pool at which its n-grams start."""
    bounds = list(zip(ngram_counts, [*ngram_counts[1:], size], strict=True))
    groups = {n: range(low, high, n) for n, (low, high) in enumerate(bounds, 1)}
    if any(not 0 <= g.start <= g.stop <= size or (g.stop - g.start) % n for n, g in groups.items()):
        raise ValueError("ngram_counts does not divide the pool into whole n-grams")
    return {n: starts for n, starts in groups.items() if starts}


@lru_cache(maxsize=32)
def _gram_index(pool: tuple[str, ...], starts: range) -> Mapping[tuple[str, ...], int]:
    return {pool[start : start + starts.step]: i for i, start in enumerate(starts)}


def _count_texts(rows: np.ndarray, pool: Sequence[Any], starts: range, strides: int) -> np.ndarray:
    index = _gram_index(tuple(pool), starts)
    counts = np.zeros((len(rows), len(starts)), np.float32)
    for row, tokens in zip(counts, rows.tolist(), strict=True):
        for stride in range(1, min(strides, len(tokens)) + 1):
            grams = zip(*(tokens[k * stride :] for k in range(starts.step)), strict=False)
            np.add.at(row, [index[gram] for gram in grams if gram in index], 1)
    return counts


def _count_integers(rows: Array, pool: Sequence[Any], starts: range, strides: int) -> Array:
    (batch, length), n = rows.shape, starts.step
    counts = jnp.zeros((batch, len(starts)), np.float32)
    if length == 0:
        return counts
    strides = strides if jax.export.is_symbolic_dim(length) else min(strides, length)
    places = jnp.arange(length)[:, None] + jnp.arange(1, strides + 1)[:, None, None] * jnp.arange(n)
    grams = np.array(pool[starts.start : starts.stop], np.int64).reshape(-1, n)
    found = row_positions(grams, jnp.take(rows, places, 1, mode="clip"))
    is_hit = (found >= 0) & (places[..., -1] < length)
    return counts.at[jnp.arange(batch)[:, None, None], found].add(is_hit.astype(np.float32))
