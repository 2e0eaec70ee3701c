"""Changes the float types of a whole graph, for `dtype="float64"` and `dtype="float32"`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from onnx2jax.errors import InputError
from onnx2jax.graph import analysis, static
from onnx2jax.graph.dtypes import X64_ADVICE
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.graph.rewriter import internal, renamed, rewrite, rule_of, wrapping
from onnx2jax.graph.rule import Rule
from onnx2jax.jax_support.equations import CALLS, bind, inner_jaxprs
from onnx2jax.jax_support.faults import reported, watched
from onnx2jax.jax_support.kernel import kernel_p
from onnx2jax.jax_support.settings import NARROWER
from onnx2jax.transforms.jaxprs import Closure, bind_through, trace

Types = Mapping[Any, np.dtype]
"""For each type that changes, the new one."""

_WIDER: Types = {
    **{np.dtype(x): np.dtype(np.float64) for x in (jnp.bfloat16, np.float16, np.float32)},
    np.dtype(np.complex64): np.dtype(np.complex128),
}
_NARROWER: Types = {old: new for old, new in NARROWER.items() if old.kind in "fc"}


def in_float64(graph: Graph) -> Graph:
    """The graph with float64 for every float, in its weights too."""
    check_x64()
    sizes = analysis.shape_arithmetic(graph)
    weights = {n: x if n in sizes else _converted(_WIDER, x) for n, x in graph.weights.items()}
    return _retyped(graph, _WIDER).replace(weights=weights)


def check_x64() -> None:
    """Raises unless x64 is on. Without it, a float64 model's results would lose their digits."""
    if not jax.enable_x64.value:
        raise InputError(f"dtype='float64' needs JAX's 64-bit types; {X64_ADVICE}")


def in_float32(graph: Graph) -> Graph:
    """The graph computing in float32 where it has float64. Its weights keep their types."""
    types: list[Any] = [x.dtype for x in graph.weights.values()]
    types += [spec.dtype for spec in graph.specs.values()]
    types += map(analysis.cast_type, graph.walk())
    return _retyped(graph, _NARROWER) if any(x in _NARROWER for x in types) else graph


def _retyped(graph: Graph, types: Types) -> Graph:
    """The graph in the new types. Sizes keep theirs, since other roundings could change them."""
    sizes = analysis.shape_arithmetic(graph)
    retyping = cache(lambda rule: wrapping(partial(_compute, types, rule)))
    kept = {n: internal(n, "own type") for node in graph.walk() for n in node.writes if n in sizes}

    def change(node: Node) -> Iterator[Node]:
        rule = rule_of(node)
        if not kept.keys().isdisjoint(node.writes):
            inputs, outputs = renamed(node.inputs, kept), renamed(node.outputs, kept)
            yield dataclasses.replace(node, inputs=inputs, outputs=outputs)
        counts = rule.casts_to and rule.casts_to(node.attributes) not in types
        inputs = tuple(
            kept.get(name, name) if counts or rule.slot(i) in rule.static else name
            for i, name in enumerate(node.inputs)
        )
        attributes = {
            key: x if rule.kind == "bitcast" else _new_type(types, x)
            for key, x in node.attributes.items()
        }
        node = dataclasses.replace(node, inputs=inputs, attributes=attributes)
        yield retyping(rule)(node.with_subgraphs(with_new_specs))

    def with_new_specs(graph: Graph) -> Graph:
        specs = {n: x if n in sizes else _new_type(types, x) for n, x in graph.specs.items()}
        return graph.replace(specs=specs)

    return with_new_specs(rewrite(graph, change))


def _new_type(types: Types, x: Any) -> Any:
    if isinstance(x, TensorSpec):
        return dataclasses.replace(x, dtype=_new_type(types, x.dtype))
    return types.get(x, x) if isinstance(x, np.dtype) else x


def _converted(types: Types, x: Any) -> Any:
    dtype = getattr(x, "dtype", None) if np.isscalar(x) or hasattr(x, "astype") else None
    if dtype not in types:
        return x
    return x.astype(types[dtype]) if isinstance(x, jax.Array) else np.asarray(x, types[dtype])


def _all_converted(types: Types, values: Any) -> Any:
    convert = partial(_converted, types)
    return jax.tree.map(convert, values, is_leaf=lambda x: isinstance(x, Mapping))


def _compute(
    types: Types, rule: Rule, function: Callable[..., Any], *inputs: Any, **attributes: Any
) -> Any:
    """Calls a rule's function in the new types."""
    target = rule.casts_to(attributes) if rule.casts_to else None
    if target is not None and target not in types:
        return function(*inputs, **attributes)
    if target in types and not static.is_host_only(inputs[0]) and inputs[0].dtype.kind != "c":
        return static.cast(inputs[0], types[target])
    if rule.kind == "bitcast" and getattr(inputs[0], "dtype", None) in types.values():
        raise ValueError("it reads the bits of floats, whose type dtype= has changed")
    converted = (
        x if rule.slot(i) in rule.static else _all_converted(types, x) for i, x in enumerate(inputs)
    )
    call = partial(function, *converted, **attributes)
    sees_values = rule.folds or rule.shape_only or rule.host or rule.takes_context
    if sees_values or rule.typed or rule.foreign or types is _NARROWER:
        return _all_converted(types, call())
    return reported(_replayed(types, trace(watched(call))))


def _replayed(types: Types, function: Closure, *args: Any) -> Any:
    """The function's results in the new types, also where its rule fixes a type of its own."""
    return jax.tree.map(partial(_converted, types), function.run(partial(_apply, types), *args))


def _apply(types: Types, eqn: JaxprEqn, *args: Any) -> Any:
    if eqn.primitive in CALLS:
        return bind_through(partial(_replayed, types), eqn, *args)
    if inner_jaxprs(eqn) or eqn.primitive in (kernel_p, lax.bitcast_convert_type_p):
        # These were traced for their old types, and so get operands of those.
        pairs = zip(args, (atom.aval.dtype for atom in eqn.invars), strict=True)  # type: ignore[attr-defined]
        return bind(eqn, *(jnp.asarray(x, dtype) if dtype in types else x for x, dtype in pairs))
    types_given = {key: _new_type(types, x) for key, x in eqn.params.items()}
    return bind(eqn, *map(partial(_converted, types), args), **types_given)
