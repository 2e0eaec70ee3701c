"""Cuts a source as the options of `convert` cut its graph, for `save(path, cut=True)`."""

from collections.abc import Mapping
from dataclasses import replace

from onnx2jax.frontends.formats import frontend_of
from onnx2jax.frontends.source import Source
from onnx2jax.graph.graph import Graph, Shape, TensorSpec
from onnx2jax.model.edited_graph import edited_graph
from onnx2jax.model.options import Options
from onnx2jax.model.tensor_types import inferred_specs


def cut_source(source: Source, options: Options) -> Source:
    """The part of the source that a model computes, with the types of its inputs and outputs."""
    frontend, signature, rules = frontend_of(source), options.signature, options.rules
    assert frontend.cut and frontend.with_shapes
    plain = Options(
        options.outputs, options.inputs, options.constants, rules=rules, signature=signature
    )
    part = edited_graph(source, replace(plain, input_shapes=options.input_shapes)).graph
    if vague := [name for name in part.inputs if _is_vague(part.spec(name))]:
        before = edited_graph(source, Options(vague, rules=rules, signature=signature)).graph
        freed = [part.aliases.get(name, name) for name in options.input_shapes]
        found = {n: x for n, x in inferred_specs(before).items() if n in vague}
        found |= {n: replace(x, shape=part.spec(n).shape) for n, x in found.items() if n in freed}
        part = _completed(part, found)
    found = inferred_specs(part)
    part = _completed(part, {name: found[name] for name in part.outputs if name in found})
    fixed = {part.aliases.get(name, name) for name in options.constants} & part.weights.keys()
    source = frontend.cut(
        source, signature, rules, part, {n: part.weights[n] for n in sorted(fixed)}
    )

    def redeclared(name: str | None, declared: Shape) -> Shape:
        if name in (*part.inputs, *part.outputs):
            return declared
        return (name in found and found[name].shape) or (None,) * len(declared)

    return frontend.with_shapes(source, None, redeclared) if options.input_shapes else source


def _is_vague(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and (spec.dtype is None or spec.shape is None)


def _completed(graph: Graph, found: Mapping[str, TensorSpec]) -> Graph:
    """The graph with what was found about some tensors, and else with what it declares."""
    specs = dict(graph.specs)
    for name, spec in found.items():
        old, shape = graph.spec(name), spec.shape
        if shape is not None and old.shape is not None and len(old.shape) == len(shape):
            shape = tuple(x if n is None else n for x, n in zip(old.shape, shape, strict=True))
        specs[name] = replace(old, dtype=spec.dtype, shape=shape)
    return graph.replace(specs=specs)
