"""Reads a node's place among the source's modules from the names that exporters write."""

import re
from collections.abc import Sequence
from itertools import pairwise

Path = tuple[str, ...]
"""A module's name within each of those around it, such as `("model", "layers.3", "mlp")`."""

MAX_DEPTH = 32
"""Modules below this depth count as a part of the one above."""

# LiteRT Torch ends a name at its module, which it writes as `package.Class_attribute`.
_ENDS_AT_MODULE = re.compile(r"[^;]*;(;|\d*$|\d* \()")
_CLASS = re.compile(r"(?:\w+\.)+[A-Z][^\W_]*(?:_(.+))?")


def path_in_name(name: str) -> Path:
    """The path in a name such as `/layer1/layer1.0/conv1/Conv`, whose last part is the node's own.

    TFLite joins the names of fused nodes with semicolons, and the first one counts.
    """
    parts = name.partition(";")[0].split("/")
    if _ENDS_AT_MODULE.match(name) and all(classes := list(map(_CLASS.fullmatch, parts))):
        return tuple(x[1] for x in classes if x and x[1])[:MAX_DEPTH]
    return _relative([part for part in parts[:-1] if part])


def path_of_modules(modules: Sequence[str]) -> Path:
    """The path of the last of some modules that call each other, given their full dotted names."""
    around = (name for name in modules if name and f"{modules[-1]}.".startswith(f"{name}."))
    return _relative(list(dict.fromkeys(around)))


def _relative(names: Sequence[str]) -> Path:
    """The names, each without the one before it as a prefix."""
    pairs = pairwise(["", *names[:MAX_DEPTH]])
    return tuple(name.removeprefix(f"{outer}.") or name for outer, name in pairs)
