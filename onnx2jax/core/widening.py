"""Makes float64 of every float in a graph, for `dtype="float64"`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from onnx2jax.core import analysis, static
from onnx2jax.core.dtypes import X64_ADVICE, canonical
from onnx2jax.core.graph import Graph, Node, TensorSpec
from onnx2jax.core.rewriting import Wrapping, internal, rewrite, rule_of
from onnx2jax.core.rule import Rule
from onnx2jax.errors import InputError
from onnx2jax.numerics import compat
from onnx2jax.numerics.jaxprs import CALLS, Closure, bind, bind_through, trace
from onnx2jax.numerics.kernels import kernel_p

_WIDER: dict[Any, np.dtype] = {
    **{np.dtype(x): np.dtype(np.float64) for x in (jnp.bfloat16, np.float16, np.float32)},
    np.dtype(np.complex64): np.dtype(np.complex128),
}


def in_float64(graph: Graph) -> Graph:
    """Sizes are still computed in their own types, since other roundings could change them."""
    _check_x64()
    sizes = analysis.shape_arithmetic(graph)
    wrapping = cache(lambda rule: Wrapping(partial(_in_float64, rule)))

    narrow = {n: internal(n, "narrow") for node in graph.walk() for n in node.writes if n in sizes}

    def change(node: Node) -> Iterator[Node]:
        rule = rule_of(node)
        if not narrow.keys().isdisjoint(node.writes):
            inputs, outputs = (
                tuple(narrow.get(n, n) for n in x) for x in (node.inputs, node.outputs)
            )
            yield dataclasses.replace(node, inputs=inputs, outputs=outputs)
        counts = rule.casts_to and rule.casts_to(node.attributes) not in _WIDER
        inputs = tuple(
            narrow.get(name, name) if counts or rule.slot(i) in rule.static else name
            for i, name in enumerate(node.inputs)
        )
        attributes = {
            key: x if rule.kind == "bitcast" else _wider_type(x)
            for key, x in node.attributes.items()
        }
        node = dataclasses.replace(node, inputs=inputs, attributes=attributes)
        yield wrapping(rule)(node.with_subgraphs(with_wide_specs))

    def with_wide_specs(graph: Graph) -> Graph:
        specs = {n: x if n in sizes else _wider_type(x) for n, x in graph.specs.items()}
        return graph.replace(specs=specs)

    weights = {name: x if name in sizes else _widened(x) for name, x in graph.weights.items()}
    return with_wide_specs(rewrite(graph, change)).replace(weights=weights)


def _check_x64() -> None:
    if canonical(np.float64) != np.float64:
        raise InputError(f"dtype='float64' needs JAX's 64-bit types; {X64_ADVICE}")


def _wider_type(x: Any) -> Any:
    if isinstance(x, TensorSpec):
        return dataclasses.replace(x, dtype=_wider_type(x.dtype))
    return _WIDER.get(x, x) if isinstance(x, np.dtype) else x


def _widened(x: Any) -> Any:
    dtype = getattr(x, "dtype", None) if np.isscalar(x) or hasattr(x, "astype") else None
    if dtype not in _WIDER:
        return x
    return x.astype(_WIDER[dtype]) if isinstance(x, jax.Array) else np.asarray(x, _WIDER[dtype])


def _all_widened(values: Any) -> Any:
    return jax.tree.map(_widened, values, is_leaf=lambda x: isinstance(x, Mapping))


def _in_float64(rule: Rule, function: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    _check_x64()
    target = rule.casts_to(attributes) if rule.casts_to else None
    if target is not None and target not in _WIDER:
        return function(*inputs, **attributes)
    if target in _WIDER and not static.is_host_only(inputs[0]) and inputs[0].dtype.kind != "c":
        return static.cast(inputs[0], _WIDER[target])
    if rule.kind == "bitcast" and getattr(inputs[0], "dtype", None) == np.float64:
        raise ValueError("it reads the bits of floats, so it cannot run with dtype='float64'")
    wide = (x if rule.slot(i) in rule.static else _all_widened(x) for i, x in enumerate(inputs))
    call = partial(function, *wide, **attributes)
    sees_values = rule.folds or rule.shape_only or rule.host or rule.takes_context
    if sees_values or rule.typed or rule.foreign:
        return _all_widened(call())
    return _replayed(trace(call))


def _replayed(function: Closure, *args: Any) -> Any:
    """Some operators are defined in float32, whatever they are given."""
    results = function.code.run([*function.captured, *args], _apply)
    return jax.tree.unflatten(function.code.structure, list(map(_widened, results)))


def _apply(eqn: JaxprEqn, *args: Any) -> Any:
    if eqn.primitive in CALLS:
        return bind_through(_replayed, eqn, *args)
    has_code = any(map(compat.is_jaxpr, jax.tree.leaves(eqn.params)))
    if has_code or eqn.primitive in (kernel_p, lax.bitcast_convert_type_p):
        pairs = zip(args, (atom.aval.dtype for atom in eqn.invars), strict=True)  # type: ignore[attr-defined]
        return bind(eqn, *(jnp.asarray(x, dtype) if dtype in _WIDER else x for x, dtype in pairs))
    types_given = {key: _wider_type(x) for key, x in eqn.params.items()}
    return bind(eqn, *map(_widened, args), **types_given)
