"""Builds a source's graph, and applies the options of `convert` to it in order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx2jax.errors import InputError, warn
from onnx2jax.frontends.formats import frontend_of
from onnx2jax.frontends.source import Source
from onnx2jax.graph import analysis
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.roles import weights
from onnx2jax.graph.roles.weights import Role
from onnx2jax.graph.ties import Ties, find_copies, tied
from onnx2jax.model import graph_options
from onnx2jax.model.migrations import implied_copies
from onnx2jax.model.options import Options
from onnx2jax.numerics.preparation import HALVES
from onnx2jax.passes.assertions import without_assertions
from onnx2jax.passes.master_weights import with_master_weights
from onnx2jax.passes.running_statistics import with_running_statistics


class Edited(NamedTuple):
    graph: Graph  # Some nodes may have no rule.
    roles: dict[str, Role]
    ties: Ties


def edited_graph(
    source: Source, options: Options, loose: Mapping[str, np.ndarray] | None = None
) -> Edited:
    """The part of the source's graph that the options ask for, and what its weights are."""
    frontend = frontend_of(source)
    whole = frontend.build(source, options.signature, options.rules, options.is_cut)
    graph = graph_options.with_rules(whole, options.rules)
    if options.training is not None and frontend.in_mode:
        graph = frontend.in_mode(source, graph, options.training)
    specs = {n: replace(graph.spec(n), shape=x) for n, x in (options.shapes or {}).items()}
    graph = graph.replace(specs={**graph.specs, **specs})
    graph = graph_options.cut(graph, options.inputs, options.outputs, options.constants)
    graph = graph_options.with_input_shapes(graph, options.input_shapes)
    graph = graph_options.with_max_dims(graph, options.max_dims)
    graph = graph.replace(weights={**graph.weights, **(loose or {})})

    fixed = [graph.aliases.get(name, name) for name in options.constants]
    bare = without_assertions(graph)  # What only an assertion needs is a constant.
    roles: dict[str, Role] = dict.fromkeys(graph.weights, "constant")
    roles |= weights.roles(bare, {*analysis.shape_arithmetic(bare), *fixed})
    ties = _ties(graph, whole, roles) if options.tie is True else options.tie or {}
    if (trainable := options.trainable) is not None:
        if not (callable(trainable) or options.lists_params):
            trainable = [*trainable, *implied_copies(graph, roles, {*trainable})]
        roles = graph_options.with_trainable(graph, roles, trainable)
    roles |= {first: "param" for name, (first, _) in ties.items() if roles.get(name) == "param"}
    graph = tied(graph, ties)
    # The weights of a dead branch stay, since stored params and checkpoints hold them.
    constants = {name: x for name, x in graph.weights.items() if roles[name] == "constant"}
    graph = graph_options.without_dead_branches(graph, constants).replace(weights=graph.weights)
    graph_options.check_complete(graph, whole.inputs)
    graph = with_running_statistics(graph, _refuse if options.training else warn)
    if options.dtype == "float32" and not options.half_params:
        moving = {*(graph.updates if options.training else ())}
        moving.update(name for name in graph.weights if roles[name] == "param")
        stored = {n: x.dtype for n, x in whole.weights.items() if n in moving and x.dtype in HALVES}
        graph = with_master_weights(graph, stored)
    return Edited(graph, roles, ties)


def _refuse(cause: str) -> None:
    raise InputError(cause)


def _ties(graph: Graph, whole: Graph, roles: Mapping[str, Role]) -> Ties:
    """The copies of the params, also those that were cut away, since `save` writes them."""
    params = {n: x for n, x in graph.weights.items() if roles[n] == "param"}
    others = {n: x for n, x in whole.weights.items() if n not in graph.weights}
    found = find_copies({n: x for n, x in (params | others).items() if n not in whole.updates})
    return {name: tie for name, tie in found.items() if tie[0] in params}
