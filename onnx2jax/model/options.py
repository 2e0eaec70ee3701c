"""The options of `convert`, checked and in one form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.errors import InputError

Trainable = Iterable[str] | Callable[[str], bool]


@dataclass
class Options:
    """The keywords of `convert` that a model keeps. `graph_options.py` applies most of them.

    Pickles hold these fields by name, so each keeps its meaning and a new one needs a default.
    """

    outputs: Sequence[str] | None = None
    inputs: Sequence[str] | None = None
    # The mappings may be given as `None`, and end up as dicts.
    constants: Any = None
    input_shapes: Any = None
    trainable: Trainable | None = None
    max_loop_iterations: int | None = None
    max_sizes: Any = None
    rules: Any = None
    dtype: DTypeLike | None = None
    signature: str | None = None
    optimise: bool = True
    max_dims: Any = None
    remat: bool = False
    training: bool | None = None
    tie: Any = False  # A model keeps the `Ties` that it found, since tuning may make others.

    # The fields below are no keywords.

    # What `weights=` leaves where the source cannot say it: the shapes of the inputs and outputs,
    # and why the part that was cut away does not fit.
    shapes: Mapping[str, Any] | None = None
    misfit: str | None = None
    # Whether `dtype="float32"` leaves 16-bit params as they are, as in format version 2.
    half_params: bool = False
    # Whether `trainable` is the list of a model's own params, and so implies no others.
    lists_params: bool = False

    @property
    def is_cut(self) -> bool:
        return self.outputs is not None or self.inputs is not None

    def __post_init__(self) -> None:
        self.outputs, self.inputs = (
            as_names("outputs", self.outputs),
            as_names("inputs", self.inputs),
        )
        self.constants = as_mapping("constants", self.constants)
        self.input_shapes = as_mapping("input_shapes", self.input_shapes)
        if not callable(self.trainable):
            self.trainable = as_names("trainable", self.trainable)
        if self.max_loop_iterations is not None:
            self.max_loop_iterations = _count("max_loop_iterations", self.max_loop_iterations)
        sizes = as_mapping("max_sizes", self.max_sizes)
        self.max_sizes = {name: _count("max_sizes", size) for name, size in sizes.items()}
        dims = as_mapping("max_dims", self.max_dims)
        self.max_dims = {key: _count("max_dims", size) for key, size in dims.items()}
        self.rules = dict(map(_rule, as_mapping("rules", self.rules).items()))
        self.tie = self.tie if isinstance(self.tie, dict) else bool(self.tie)
        self.dtype = None if self.dtype is None else _float_name(self.dtype)


def as_names(option: str, names: Any) -> list[str] | None:
    if names is None or isinstance(names, str):
        return None if names is None else [names]
    listed = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{option} takes a list of tensor names, not {names!r}")
    return listed


def as_mapping(option: str, value: Any) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{option} takes a dict, not {type(value).__name__}")
    return dict(value or {})


def _count(option: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"{option} takes a count of zero or more, not {value!r}")
    return int(value)


def _rule(item: tuple[Any, Any]) -> tuple[tuple[str, str], Callable[..., Any]]:
    key, function = item
    if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
        raise InputError(f"rules maps (domain, op) to a function, but has {key!r}: {function!r}")
    return ("" if key[0] == "ai.onnx" else key[0], key[1]), function


def _float_name(dtype: Any) -> str:
    for choice in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        if dtype in (choice, np.dtype(choice), np.dtype(choice).name):
            return np.dtype(choice).name
    raise InputError(f"dtype must be bfloat16, float16, float32 or float64, not {dtype!r}")
