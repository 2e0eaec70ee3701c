"""Operators on text. They run on the host, and count in bytes of UTF-8 unless told otherwise."""

import functools
import re
import string
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from onnx2jax.errors import needing_extra
from onnx2jax.frontends import regex
from onnx2jax.frontends.shared.dtypes import FLOAT32
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.static import ints

Texts = np.ndarray
on_host = functools.partial(op, host=True)


def _each(function: Callable[..., Any], dtype: Any, *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    results = list(map(function, *(x.ravel().tolist() for x in spread)))
    return np.array(results, dtype).reshape(spread[0].shape)


def _recased(change: str) -> Callable[..., Texts]:
    def rule(x: Texts, *, encoding: str = "") -> Texts:
        if encoding not in ("", "utf-8"):
            raise ValueError(f"the encoding '{encoding}' is not utf-8")
        if encoding:
            return _each(getattr(str, change), STRING, x)
        return _each(lambda text: getattr(text.encode(), change)().decode(), STRING, x)

    return rule


on_host("StringLower")(_recased("lower"))
on_host("StringUpper")(_recased("upper"))


@on_host("StringStrip")
def strip(x: Texts) -> Texts:
    return _each(lambda text: text.strip(string.whitespace), STRING, x)


def _units(text: str, unit: str) -> str | bytes:
    return text.encode() if unit == "BYTE" else text


@on_host("StringLength")
def length(x: Texts, *, unit: str = "BYTE") -> np.ndarray:
    return _each(lambda text: len(_units(text, unit)), np.int32, x)


@on_host("Substr")
def substring(x: Texts, starts: np.ndarray, counts: np.ndarray, *, unit: str = "BYTE") -> Texts:
    def part(text: str, start: int, count: int) -> str:
        units = _units(text, unit)
        if abs(start) > len(units):
            raise ValueError(f"the position {start} is outside a string of length {len(units)}")
        found = units[start:][: count if count >= 0 else None if unit == "BYTE" else 0]
        return found.decode() if isinstance(found, bytes) else found

    return _each(part, STRING, x, starts, counts)


@on_host("StringJoin")
def join(*parts: Texts, separator: str = "") -> Texts:
    return _each(lambda *texts: separator.join(texts), STRING, *parts)


@on_host("ReduceJoin")
def reduce_join(
    x: Texts, axes: np.ndarray, *, keep_dims: bool = False, separator: str = ""
) -> Texts:
    """The strings joined along `axes`, of which the first varies fastest."""
    joined = normalize_axis_tuple(ints(axes), x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in joined]
    moved, shape = x.transpose(*kept, *joined[::-1]), [x.shape[axis] for axis in kept]
    rows = [separator.join(moved[*index, ...].ravel().tolist()) for index in np.ndindex(*shape)]
    y = np.array(rows, STRING).reshape(shape)
    return np.expand_dims(y, joined) if keep_dims else y


@on_host("StaticRegexFullMatch")
def matches_fixed(x: Texts, *, pattern: str) -> np.ndarray:
    match = regex.compiled(pattern).fullmatch
    return _each(lambda text: match(text) is not None, bool, x)


@on_host("RegexFullMatch")
def matches(x: Texts, pattern: Texts) -> np.ndarray:
    return matches_fixed(x, pattern=pattern.item())


@on_host("StaticRegexReplace")
def replace_fixed(x: Texts, *, pattern: str, rewrite: str, replace_global: bool = True) -> Texts:
    compiled = regex.compiled(pattern)

    def rewritten(match: Any) -> str:
        return re.sub(r"\\(.)", lambda m: m[1] if m[1] == "\\" else match[int(m[1])] or "", rewrite)

    def pieces(text: str) -> Iterator[str]:
        done = None
        for match in compiled.finditer(text):
            if match.end() != done:  # RE2 skips an empty match that touches the one before it.
                yield text[done : match.start()] + rewritten(match)
                done = match.end()
            if not replace_global:
                break
        yield text[done:]

    return _each(lambda text: "".join(pieces(text)), STRING, x)


@on_host("RegexReplace")
def replace(x: Texts, pattern: Texts, rewrite: Texts, *, replace_global: bool = True) -> Texts:
    return replace_fixed(
        x, pattern=pattern.item(), rewrite=rewrite.item(), replace_global=replace_global
    )


def _sparse(rows: Sequence[Sequence[bytes]]) -> tuple[np.ndarray, ...]:
    places = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
    return (
        np.array(places, np.int64).reshape(-1, 2),
        np.array([token.decode() for row in rows for token in row], STRING),
        np.array([len(rows), max(map(len, rows), default=0)], np.int64),
    )


@on_host("StringSplitV2")
def split(x: Texts, separator: Texts, *, maxsplit: int = -1) -> tuple[np.ndarray, ...]:
    mark = separator.item().encode() or None

    def tokens(text: bytes) -> list[bytes]:
        found = text.split(mark, maxsplit) if maxsplit else [text]
        # What follows the last split that is allowed is a token, even if it is empty.
        return [*found, b""] if not mark and len(found) == maxsplit else found

    return _sparse([tokens(text.encode()) for text in x.tolist()])


@on_host("StringSplit")
def split_at_any(x: Texts, delimiters: Texts, *, skip_empty: bool = True) -> tuple[np.ndarray, ...]:
    marks = re.escape(delimiters.item().encode())

    def tokens(text: bytes) -> list[bytes]:
        if not marks or not text:
            return [bytes([byte]) for byte in text]
        return [token for token in re.split(b"[%s]" % marks, text) if token or not skip_empty]

    return _sparse([tokens(text.encode()) for text in x.tolist()])


def _rows(values: np.ndarray, splits: np.ndarray) -> list[list[Any]]:
    return [values[start:end].tolist() for start, end in pairwise(splits)]


def _flattened(rows: Sequence[Sequence[Any]], dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    values = np.array([item for row in rows for item in row], dtype)
    return values, np.cumsum([0, *map(len, rows)], dtype=np.int64)


@on_host("StringNGrams")
def ngrams(
    tokens: Texts,
    splits: np.ndarray,
    *,
    separator: str,
    ngram_widths: tuple[int, ...],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Texts, np.ndarray]:
    if pad_width and max(ngram_widths, default=0) ** 2 * len(splits) > MAX_HOST_ELEMENTS:
        raise ValueError("its padded n-grams are too wide")

    def of_width(row: list[str], width: int) -> list[str]:
        pads = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        padded = [left_pad] * pads + row + [right_pad] * pads
        return [separator.join(padded[i : i + width]) for i in range(len(padded) - width + 1)]

    def grams(row: list[str]) -> list[str]:
        found = [gram for width in ngram_widths for gram in of_width(row, width)]
        if row and not found and preserve_short_sequences:
            return of_width(row, len(row) + 2 * pad_width)
        return found

    values, ends = _flattened(list(map(grams, _rows(tokens, splits))), STRING)
    return values, ends.astype(splits.dtype)


def _check_utf_8(encoding: str) -> None:
    if encoding.upper().replace("-", "") != "UTF8":
        raise ValueError(f"the encoding '{encoding}' is not UTF-8")


@on_host("UnicodeDecode")
def decode(
    x: Texts,
    *,
    input_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    _check_utf_8(input_encoding)
    rows = [list(map(ord, text)) for text in x.ravel().tolist()]
    if replace_control_characters:
        if errors != "replace":
            raise ValueError("control characters can be replaced only with errors='replace'")
        rows = [[replacement_char if code < 0x20 else code for code in row] for row in rows]
    return _flattened(rows, np.int32)[::-1]


@on_host("UnicodeEncode")
def encode(
    codes: np.ndarray,
    splits: np.ndarray,
    *,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
) -> Texts:
    _check_utf_8(output_encoding)

    def character(code: int) -> str:
        if 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
        if errors == "strict":
            raise ValueError(f"{code} is no character")
        return chr(replacement_char) if errors == "replace" else ""

    return np.array(["".join(map(character, row)) for row in _rows(codes, splits)], STRING)


@on_host("AsString")
def as_string(
    x: np.ndarray,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Texts:
    if x.dtype == STRING:
        return x
    if x.dtype == bool:
        return _each(lambda flag: str(flag).lower(), STRING, x)
    if fill not in " +-0#" or max(width, precision) * x.size > MAX_HOST_ELEMENTS:
        raise ValueError("the fill is no flag of printf, or the strings are too wide")
    kind = "d" if x.dtype.kind in "iu" else "g" if shortest else "e" if scientific else "f"
    form = f"%{fill}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{kind}"
    return _each(lambda number: form % number, STRING, x)


@on_host("StringToNumber")
def to_number(x: Texts, *, out_type: np.dtype = FLOAT32) -> np.ndarray:
    return _each(float if out_type.kind == "f" else int, out_type, x)


@on_host("StringToHashBucketFast")
def hash_bucket(x: Texts, *, num_buckets: int) -> np.ndarray:
    with needing_extra("saved-model", "hashing text"):
        from farmhash import Fingerprint64
    return _each(lambda text: Fingerprint64(text.encode()) % num_buckets, np.int64, x)


@on_host("StringToHashBucketStrong")
def keyed_bucket(x: Texts, *, num_buckets: int, key: tuple[int, ...]) -> np.ndarray:
    with needing_extra("saved-model", "hashing text with a key"):
        from siphashc import siphash
    secret = np.array(key, "<i8").tobytes()
    return _each(lambda text: siphash(secret, text.encode()) % num_buckets, np.int64, x)
