"""The node cases that come with the onnx package, and comparisons at their tolerances."""

import warnings
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax.experimental.compilation_cache import compilation_cache
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def is_expanded(self):
        """Whether it repeats another case, with the operator replaced by its function body."""
        return "_expanded" in self.name


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    cases = []
    for case in found:
        name = case.name.removeprefix("test_")
        cases.append(Case(name, case.model, *_decoded(case.data_sets[0]), case.rtol, case.atol))
    return cases


def _decoded(x):
    if isinstance(x, list | tuple):
        return [_decoded(item) for item in x]
    if isinstance(x, onnx.TensorProto):
        return numpy_helper.to_array(x)
    return x if x is None or isinstance(x, dict) else np.asarray(x)


@dataclass(frozen=True)
class Reason:
    """Why some cases fail, and with which exception. Unless `strict`, they may also pass."""

    text: str
    raises: type[Exception] | tuple[type[Exception], ...]
    strict: bool = True


def reason_for(case, failures):
    """Why a case is expected to fail. `failures` maps reasons to patterns of names."""
    matching = (r for r, names in failures.items() if any(fnmatchcase(case.name, n) for n in names))
    return next(matching, None)


def marks_for(case, failures):
    if reason := reason_for(case, failures):
        return [pytest.mark.xfail(reason=reason.text, raises=reason.raises, strict=reason.strict)]
    return []


def sample(cases):
    """The first and last case of each operator, for checks that every run cannot afford in full."""
    by_operator = defaultdict(list)
    for case in cases:
        if not case.is_expanded:
            by_operator[case.model.graph.node[-1].op_type].append(case)
    return {case for group in by_operator.values() for case in (group[0], group[-1])}


def long_unless(usual):
    return [] if usual else [pytest.mark.long]


@contextmanager
def shared_compilation(folder):
    """Many cases come to the same program, which a cache in `folder` then compiles once."""
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def configure(values):
        for name in settings:
            jax.config.update(name, values[name])
        compilation_cache.reset_cache()

    before = dict(jax.config.values)
    configure(settings)
    try:
        yield
    finally:
        configure(before)


def is_float(x):
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def assert_outputs(got, case):
    """Exact structure, shapes and dtypes, and values within the tolerances of the onnx runner."""
    got = [got] if len(case.outputs) == 1 else list(got)
    assert jax.tree.structure(got) == jax.tree.structure(case.outputs)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(case.outputs), strict=True):
        assert a.shape == b.shape
        if b.dtype.kind in "OU":
            assert a.tolist() == b.tolist()
            continue
        assert isinstance(a, jax.Array)
        assert a.dtype == jax.dtypes.canonicalize_dtype(b.dtype)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            rtol = max(case.rtol, 2**-6) if b.dtype == jnp.bfloat16 else case.rtol
            wide = np.complex128 if b.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(np.asarray(a).astype(wide), b.astype(wide), rtol, case.atol)
        else:
            assert a.tolist() == b.tolist()
