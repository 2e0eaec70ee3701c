"""The errors that onnx2jax raises, and helpers that word errors and warnings."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_LIBRARIES = {"onnx2jax", "jax", "jaxlib", "contextlib", "functools"}


def printable(text: object) -> str:
    """Escapes control characters, so that a name from a model cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def summary(error: BaseException) -> str:
    """Another library's error as one line."""
    return " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__


def warn(message: str) -> None:
    """Warns at the user's line, however many frames of this package or JAX lie in between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)


class Onnx2JaxError(Exception):
    """The base of every error from this package. Its message is one printable line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class ModelError(Onnx2JaxError):
    """The source cannot be read or written, or is no valid model."""


class UnsupportedError(ModelError):
    """The model uses operators that have no rule, or an element type that JAX lacks."""


class InputError(Onnx2JaxError):
    """An argument or an option does not fit the model."""


class OperatorError(Onnx2JaxError):
    """A node cannot be computed from the values that reach it."""


class DynamicShapeError(Onnx2JaxError):
    """A size depends on data that cannot be read, or exceeds the bound that was set for it."""


class NonFiniteError(Onnx2JaxError, FloatingPointError):
    """A result holds what `jax.debug_nans` or `jax.debug_infs` forbids."""


class NonFiniteWeightError(NonFiniteError):
    """The value was in a weight, as the model's program takes it."""


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Turns a failed import into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ModelError(
            f"{subject} needs the module {error.name}: pip install 'onnx2jax[{extra}]'"
        ) from None


def nearest(name: object, names: Iterable[str]) -> list[str]:
    """The `names` that are most like a misspelt `name`."""
    return difflib.get_close_matches(str(name), list(names)[:10_000], 5, cutoff=0.3)


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and a count of the rest: `a, b, c and 2 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
