"""The operators of ai.onnx.ml that prepare features: scalers, encoders, and those on maps."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import ml
from onnx2jax.frontends.onnx.ops.ml.models import Floats, Learnt, as_rows, flat
from onnx2jax.graph.dtypes import STRING, is_float
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.static import Tensor, is_static, namespace, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.elementwise import absolute
from onnx2jax.numerics.indices.indexing import require_indices, take
from onnx2jax.numerics.indices.lookup import positions
from onnx2jax.runtime.context import Context

Ints = Sequence[int]
Strings = Sequence[str]


def _per_feature(attribute: str, values: Any, x: Array, dtype: Any) -> Tensor:
    values = values.astype(dtype) if isinstance(values, jax.Array) else np.array(values, dtype)
    if len(values) == 1:
        return values.reshape(())
    if x.shape[-1:] != (len(values),):
        raise ValueError(f"{attribute} has {len(values)} values, but needs one, or one per feature")
    return values


@ml("Scaler")
def scaler(x: Array, offset: Learnt = None, scale: Learnt = (1,)) -> Array:
    offset, scale = flat((0,) if offset is None else offset), flat(scale)
    x = x if is_float(x) else x.astype(np.float32)
    shifted = x - _per_feature("offset", offset, x, x.dtype)
    return (shifted * _per_feature("scale", scale, x, x.dtype)).astype(np.float32)


@ml("Binarizer", elementwise=True)
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@ml("Normalizer")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    measures = {
        "MAX": lambda: x.max(-1, keepdims=True),
        "L1": lambda: absolute(x).sum(-1, keepdims=True),
        "L2": lambda: jnp.square(x).sum(-1, keepdims=True),
    }
    size = chosen("norm", norm, measures)()
    size = jnp.where(size == 0, 1, size)
    return x / (jnp.sqrt(size) if norm == "L2" else size)


@ml("Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    if is_float(x):
        fill = _per_feature("imputed_value_floats", imputed_value_floats, x, np.float32)
        missing = np.array([replaced_value_float], np.float32)
    else:
        fill = _per_feature("imputed_value_int64s", imputed_value_int64s, x, np.int64)
        missing = np.array([replaced_value_int64], np.int64)
    return jnp.where(positions(missing, x) == 0, to_device(fill).astype(x.dtype), x)


@ml("ArrayFeatureExtractor", buffers=["x"], checks=["indices"])
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    x, indices = x[None] if x.ndim == 1 else x, indices.reshape(-1)
    if not is_static(x):
        return take(x, indices, -1, from_end=False)
    require_indices(indices, x.shape[-1], from_end=False)
    return x.take(indices, -1, mode="clip")


@ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: Ints) -> Array:
    def fitted(x: Array, width: int) -> Array:
        x = as_rows(jax.lax.collapse(x, 1) if x.ndim > 2 else x)[:, :width].astype(np.float32)
        return jnp.pad(x, [(0, 0), (0, width - x.shape[1])])

    if len(inputs) != len(inputdimensions) or min(inputdimensions) < 0:
        raise ValueError("inputdimensions needs a width for each input")
    return jnp.hstack(list(map(fitted, inputs, inputdimensions)))


@lru_cache(maxsize=64)
def _index_of(keys: tuple[Any, ...]) -> Mapping[Any, int]:
    """Each key's position, with `None` for NaN. It is cached, as host rules run at every call."""
    return {key if key == key else None: index for index, key in enumerate(keys)}


def _found(keys: Sequence[Any], x: Tensor) -> Tensor:
    """The position of each element among `keys`, or -1."""
    if len(keys) and isinstance(keys[0], str) != (x.dtype == STRING):
        raise ValueError(f"its keys are {'numbers' if x.dtype == STRING else 'strings'}")
    if not is_static(x):
        return positions(np.array(keys), x)
    index = _index_of(tuple(np.array(keys, x.dtype).tolist() if is_float(x) else keys))
    found = [index.get(item if item == item else None, -1) for item in x.ravel().tolist()]
    return np.array(found, np.int32).reshape(x.shape)


def _encoded(x: Tensor, keys: Sequence[Any], values: Any, default: Any, dtype: Any) -> Tensor:
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys but {len(values)} values")
    table = np.array([*values, default], dtype)
    return (table if is_static(x) else to_device(table))[_found(keys, x)]


@ml("CategoryMapper", host=True)
def category_mapper(
    x: np.ndarray,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> np.ndarray:
    if x.dtype == STRING:
        return _encoded(x, cats_strings, cats_int64s, default_int64, np.int64)
    return _encoded(x, cats_int64s, cats_strings, default_string, STRING)


@ml("LabelEncoder", host=True)
def label_encoder_of_classes(x: np.ndarray, *, classes_strings: Strings, **defaults: Any) -> Tensor:
    numbers = range(len(classes_strings))
    return category_mapper(x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)


@ml("LabelEncoder", since=2)
def label_encoder(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    **lists: Any,
) -> Tensor:
    def only(prefix: str) -> tuple[str, Any]:
        given = [(name, value) for name, value in lists.items() if name.startswith(prefix)]
        if len(given) != 1:
            raise ValueError(f"it needs exactly one {prefix}* attribute, but has {len(given)}")
        return given[0]

    (_, keys), (name, values) = only("keys_"), only("values_")
    listed = {"values_floats": "float32", "values_int64s": "int64", "values_strings": "T"}
    dtype = np.dtype(listed[name]) if name in listed else values.dtype
    default = {"f": default_float, "T": default_string}.get(dtype.kind, default_int64)
    default = default if default_tensor is None else default_tensor.item()
    return _encoded(x, keys, values, default, dtype)


@ml("OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Tensor:
    categories, xp = cats_strings or cats_int64s, namespace(x)
    if not categories:
        raise ValueError("it has no categories")
    found = _found(categories, jnp.trunc(x) if is_float(x) else x)[..., None]
    rows = (found == xp.arange(len(categories), dtype=np.int32)).astype(np.float32)
    if not zeros:
        if is_static(x) and (found < 0).any():
            raise ValueError(f"{x[found[..., 0] < 0][0]!r} is none of its categories")
        require(found >= 0, "a value is none of its categories")
    return rows


@ml("ZipMap", host=True)
def zip_map(
    ctx: Context, x: np.ndarray, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> list[dict[Any, Any]]:
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ValueError(f"it needs rows with a score for each of its {len(labels)} labels")
    # Under `jax.grad` the values stay traced, since plain floats would have no slope.
    traced = ctx.env[ctx.node.inputs[0]]
    is_traced = isinstance(traced, jax.core.Tracer)
    rows = as_rows(traced) if is_traced else np.atleast_2d(x).tolist()
    return [dict(zip(labels, row, strict=True)) for row in rows]


@ml("DictVectorizer", host=True)
def dict_vectorizer(
    x: Mapping[Any, Any],
    *,
    int64_vocabulary: Ints = (),
    string_vocabulary: Strings = (),
    dtype: np.dtype | None = None,  # The declared type of the map's values.
) -> np.ndarray:
    has_text = dtype == STRING or any(isinstance(value, str) for value in x.values())
    if any(isinstance(key, str) != bool(string_vocabulary) for key in x):
        raise ValueError(f"the map's keys must be {'strings' if string_vocabulary else 'integers'}")
    row = [x.get(key, "" if has_text else 0) for key in string_vocabulary or int64_vocabulary]
    return np.array([row], (STRING if has_text else np.float32) if dtype is None else dtype)


@ml("CastMap", host=True)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> np.ndarray:
    # Numbers become text as in onnxruntime, which also chose the text for a missing one.
    casts: Mapping[str, tuple[Any, Any, Any]] = {
        "TO_FLOAT": (np.float32, 0, float),
        "TO_INT64": (np.int64, 0, int),
        "TO_STRING": (STRING, "0.f", lambda v: v if isinstance(v, str) else f"{np.float32(v):f}"),
    }
    dtype, missing, convert = chosen("cast_to", cast_to, casts)
    if chosen("map_form", map_form, {"DENSE": True, "SPARSE": False}):
        return np.array([[convert(x[key]) for key in sorted(x)]], dtype)
    if max_map > MAX_HOST_ELEMENTS:
        raise ValueError(f"max_map may be at most {MAX_HOST_ELEMENTS:,}")
    if not all(0 <= key < max_map for key in x):
        raise ValueError(f"the map's keys must be between 0 and {max_map - 1}")
    row = np.full((1, max_map), missing, dtype)
    row[0, list(x)] = list(map(convert, x.values()))
    return row
