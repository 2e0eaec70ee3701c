"""Tells a wrong node from rounding, by running a model's nodes one at a time."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.graph import analysis
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import SMALL, Env, Value, is_host_only
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.storage import on_host
from onnx2jax.runtime.context import Setup
from onnx2jax.runtime.program import Program
from onnx2jax.sizes.advice import Advice
from onnx2jax.tools.distance import relative_error
from onnx2jax.tools.oracles import Runtime

Errors = dict[str, float]

MARGIN = 8
"""Rounding errors may be this many times the effect of random ones of the same size."""


class IsolatedNodes:
    """A model's nodes, each as a program of its own. `draws` stand in for random nodes."""

    def __init__(self, model: Model, feeds: Mapping[str, Any], draws: Mapping[str, Any]) -> None:
        blueprint, leaves = parts_of(model)
        self._graph, self._setup = blueprint.graph, blueprint.program.setup
        self.weights = {**self._graph.weights, **on_host(leaves)}
        self._given = dict.fromkeys(self._graph.inputs) | self.weights | {**feeds, **draws}
        self._nodes = [node for node in self._graph.nodes if node.writes[0] not in draws]
        self._fixed = analysis.fixed_tensors(self._graph, [*self.weights, *blueprint.by_value])
        self._programs: dict[Hashable, Program] = {}
        self._rng = np.random.default_rng(0)

    def first_wrong_node(
        self, theirs: Mapping[str, Any], runtime: Runtime, tolerance: float, standard: Graph
    ) -> tuple[Node | None, Errors]:
        """The first node that differs on equal inputs, and the errors of the tensors before it.

        The `standard` graph has none of the user's rules, and tells what each operator is.
        """
        env, errors = dict(self._given), {}
        firsts: dict[str, Node] = {}  # By name, the first of the nodes that one operator became.
        for node in self._nodes:
            got = self._run(node, env)
            want = {name: theirs[name] for name in node.writes if name in theirs}
            if not want and (results := runtime.run_node(node, list(map(env.get, node.inputs)))):
                want = {name: x for name, x in zip(node.outputs, results, strict=False) if name}
            first = firsts.pop(node.name, node) if want else firsts.setdefault(node.name, node)
            for name, x in want.items():
                errors[name] = relative_error(got[name], x)
                # Many nodes may add to an output's error, so each gets a part of the tolerance.
                limit = max(tolerance / 10, 2 * _epsilon(x))
                rule = standard.producers.get(name, node).rule
                # One operation is rounded once, however much it cancels. A branch can be opened.
                is_strict = rule and (rule.chooses or (rule.elementwise and rule.folds))
                if runtime.approximates and rule and rule.twin_at and _is_a_step_off(got[name], x):
                    continue
                if errors[name] > limit and not is_strict:
                    limit += self._slack(node, env, got, name)
                if errors[name] > limit:
                    return first if node.name else node, errors
            # The other runtime holds strings and sequences its own way, so those stay ours.
            env |= got | {name: np.asarray(x) for name, x in want.items() if _is_numeric(got[name])}
        return None, errors

    def spread(self, errors: Errors) -> Errors:
        """How far the outputs move if each node's result is off at random by its own error."""

        def outputs(noise: Errors) -> list[Value]:
            env = dict(self._given)
            for node in self._nodes:
                for name, x in self._run(node, env).items():
                    env[name] = self._jittered(x, noise.get(name, 0))
            return [env[name] for name in self._graph.outputs]

        plain = outputs({})
        moves = [list(map(relative_error, outputs(errors), plain)) for _ in range(3)]
        return dict(zip(self._graph.outputs, np.max(moves, 0).tolist(), strict=True))

    def _slack(self, node: Node, env: Any, got: Any, name: str) -> float:
        """The error that rounding inside the node may explain, judged by jittering its inputs."""
        moved = {n: self._jittered(env[n], _epsilon(env[n])) for n in node.reads}
        change = relative_error(self._run(node, moved)[name], got[name])
        return MARGIN * change if np.isfinite(change) else 0

    def _jittered(self, x: Value, size: float) -> Value:
        if size and isinstance(x, np.ndarray) and x.dtype.kind in "iu":
            return self._stepped(x, size)
        if not (size and _epsilon(x)):
            return x
        size = max(size, _epsilon(x))  # Less would be rounded away.
        return np.asarray(x * (1 + size * self._rng.standard_normal(x.shape)), x.dtype)

    def _stepped(self, codes: np.ndarray, size: float) -> np.ndarray:
        """Moves some codes by one step, enough of them for a relative error of `size`."""
        share, limits = size**2 * np.mean(np.square(codes, dtype=float)), np.iinfo(codes.dtype)
        steps = self._rng.choice([-1, 1], codes.shape) * (self._rng.random(codes.shape) < share)
        return np.asarray(np.clip(codes + steps, limits.min, limits.max), codes.dtype)

    def _run(self, node: Node, env: Any) -> dict[str, Value]:
        program, rule = self._program(node), rule_of(node)
        own = program.graph.nodes[0]
        names: dict[Any, str] = dict(zip(own.inputs, node.inputs, strict=True))
        sizes = {x for i, x in enumerate(own.inputs) if rule.slot(i) in rule.static}
        values: Env = {name: env[names.get(name, name)] for name in own.reads}
        fixed = {key for key in values if names.get(key, key) in self._fixed}
        known = {
            key: x
            for key, x in values.items()
            if _is_numeric(x)
            if key in sizes or (key in fixed and x.size <= SMALL and not is_float(x))
        }
        values = {key: x for key, x in values.items() if key not in known}
        with jax.enable_x64(True):  # A node is inside the model, so its results stay wide.
            results = program({}, values, known, jax.random.key(0))
        return dict(zip(node.writes, jax.device_get(results), strict=True))

    def _program(self, node: Node) -> Program:
        """The node as a program, which is shared by nodes that differ only in their names."""
        if not node.subgraphs:
            inputs = tuple(name and f"input {i}" for i, name in enumerate(node.inputs))
            outputs = tuple(name and f"output {i}" for i, name in enumerate(node.outputs))
            node = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        key = node.rule, node.inputs, node.outputs, node.settings
        if key not in self._programs:
            setup = Setup((), self._setup.dtype, self._setup.optimise)
            graph = Graph((node,), node.reads, node.writes)
            self._programs[key] = Program(graph, setup, (), Advice())
        return self._programs[key]


def _is_a_step_off(got: np.ndarray, want: np.ndarray) -> bool:
    """Whether the codes are within one 8-bit step. Functions of int16 codes use coarse tables."""
    step = 256 if want.dtype == np.int16 else 1
    return got.shape == want.shape and np.allclose(np.int64(got), want, rtol=0, atol=step)


def _epsilon(x: Value) -> float:
    """The machine epsilon of a float array, and 0 for any other value."""
    return float(jnp.finfo(x.dtype).eps) if isinstance(x, np.ndarray) and is_float(x) else 0


def _is_numeric(x: Value) -> bool:
    return isinstance(x, np.ndarray) and not is_host_only(x)
