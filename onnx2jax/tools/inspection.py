"""Describes a model, even one that cannot be converted."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax

from onnx2jax.errors import DynamicShapeError, InputError, listed, printable
from onnx2jax.frontends import formats
from onnx2jax.graph import validation
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rewriter import is_internal
from onnx2jax.graph.roles.weights import Role
from onnx2jax.graph.ties import find_copies
from onnx2jax.model import samples
from onnx2jax.model.convert import convert
from onnx2jax.model.edited_graph import edited_graph
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.names import users_of
from onnx2jax.model.options import Options


def inspect(
    path: str,
    options: Mapping[str, Any],
    each_weight: bool = False,
    each_layer: bool = False,
    depth: int | None = None,
) -> dict[str, Any]:
    with formats.naming(path):
        source = formats.read(path)
        graph, roles, ties = edited_graph(source, Options(**options))
        unsupported = validation.unsupported_operators(graph)
        model = None if unsupported else convert(source, **options)

    def specs(names: tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            {"name": s.name, "dtype": s.type_name, "shape": s.shape, "kind": s.kind, "text": str(s)}
            for s in map(graph.spec, names)
        ]

    def totals(weights: Mapping[str, Any]) -> dict[str, int]:
        return {
            "arrays": len(weights),
            "elements": sum(x.size for x in weights.values()),
            "bytes": sum(x.nbytes for x in weights.values()),
        }

    groups: dict[str, Any] = {"weights": graph.weights}
    if model:
        groups = {"params": model.params, "buffers": model.buffers}
    # Nodes that only pass an assertion on are not the model's own.
    own = (node for node in graph.walk() if node.domain or not all(map(is_internal, node.writes)))
    each: dict[str, Any] = {"params": _each_weight(graph, roles)} if each_weight else {}
    if model and each_layer:
        table = model.summary(depth=depth)
        each |= {"layers": [layer.as_json() for layer in table.root.parts], "summary": str(table)}
    params = {n: x for n, x in graph.weights.items() if roles[n] == "param"}
    ties = ties or find_copies({n: x for n, x in params.items() if graph.merged.get(n, n) == n})
    return each | {
        "format": source.format,
        "inputs": specs(graph.inputs),
        "outputs": specs(graph.outputs),
        "weights": {role: totals(weights) for role, weights in groups.items()},
        "copies": [{"name": n, "of": first, "transposed": t} for n, (first, t) in ties.items()],
        "operators": dict(Counter(node.operator for node in own).most_common()),
        "unsupported": dict(sorted(unsupported.items())),
        "jit": _fits_in_jit(model) if model else {"fits": None, "why": "operators are unsupported"},
    }


def _each_weight(graph: Graph, roles: Mapping[str, Role]) -> list[dict[str, Any]]:
    users = users_of(graph, [name for name in graph.weights if roles[name] != "constant"])
    return [
        {
            "name": name,
            "shape": graph.weights[name].shape,
            "dtype": graph.weights[name].dtype.name,
            "role": "param" if roles[name] == "param" else "buffer",
            "nodes": [str(node) for node in nodes],
        }
        for name, nodes in users.items()
    ]


def _fits_in_jit(model: Model) -> dict[str, Any]:
    for spec in model.inputs:
        if spec.kind == "map" or spec.type_name == "string":
            return {"fits": False, "why": f"JAX has no type for {spec}"}
    concrete = parts_of(model)[0].by_value

    def trace(feeds: dict[str, Any]) -> None:
        traced = {name: x for name, x in feeds.items() if name not in concrete}
        jax.eval_shape(lambda m, x: m(feeds | x, rng=jax.random.key(0)), model, traced)

    try:
        samples.first_accepted(model.inputs, {}, trace)
    except DynamicShapeError as error:
        return {"fits": False, "why": str(error)}
    except InputError as error:
        return {"fits": None, "why": str(error)}
    return {"fits": True, "why": f"{sorted(concrete)} must not be traced" if concrete else None}


def as_text(facts: Mapping[str, Any]) -> str:
    def counted(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none"

    jit = {True: "yes", False: "no", None: "unknown"}[facts["jit"]["fits"]]
    rows = [
        *(("input", spec["text"]) for spec in facts["inputs"]),
        *(("output", spec["text"]) for spec in facts["outputs"]),
        *(
            (role, f"{t['elements']:,} values in {t['arrays']} arrays, {t['bytes'] / 1e6:,.2f} MB")
            for role, t in facts["weights"].items()
        ),
        *(
            ("copy", f"{x['name']} is {x['of']}{' transposed' * x['transposed']}; see tie=True")
            for x in facts["copies"]
        ),
        ("operators", counted(facts["operators"])),
        ("unsupported", counted(facts["unsupported"])),
        ("fits in jit", ": ".join(filter(None, [jit, facts["jit"]["why"]]))),
    ]
    for x in facts.get("params", ()):
        nodes = listed(x["nodes"]) or "no node"
        rows.append((x["role"], f"{x['name']}: {x['dtype']}{list(x['shape'])}, in {nodes}"))
    lines = [printable(f"{label:12} {text}") for label, text in rows]
    return "\n".join(lines + (["", facts["summary"]] if "summary" in facts else []))
