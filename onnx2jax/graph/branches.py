"""Names the tensors inside the branches of a graph's choices as the source does."""

from collections import defaultdict
from typing import NamedTuple

from onnx2jax.graph.graph import Graph, Node


class Inner(NamedTuple):
    """A tensor that some branches of one choice compute, each in its own way."""

    choice: Node
    names: tuple[str, ...]  # Its unique name in each branch that has it.

    def name_in(self, branch: Graph) -> str | None:
        return next((name for name in self.names if name in branch.producers), None)


def inner_tensors(graph: Graph) -> dict[str, Inner]:
    """The tensors in the branches of the main graph's choices, by the names that users write.

    Where a name belongs to the main graph or to two choices, each branch's unique name stands.
    """
    found: dict[str, dict[Node, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in (node for node in graph.nodes if node.rule and node.rule.chooses):
        branches = {key: x for key, x in node.attributes.items() if isinstance(x, Graph)}
        for key, branch in branches.items():
            for name in branch.producers:
                found[name.removeprefix(f"{node.name or node.writes[0]}/{key}/")][node].append(name)
    inner: dict[str, Inner] = {}
    outer = {*graph.producers, *graph.inputs, *graph.captures}
    for plain, choices in found.items():
        is_clear = len(choices) == 1 and plain not in outer
        for choice, names in choices.items():
            groups = {plain: names} if is_clear else {name: [name] for name in names}
            inner |= {name: Inner(choice, tuple(group)) for name, group in groups.items()}
    return inner
