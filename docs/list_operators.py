"""Rewrites the lists in operators.md from the registries: python docs/list_operators.py"""

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx2jax.frontends.onnx import domains
from onnx2jax.frontends.tf import inliner, registry
from onnx2jax.frontends.tflite import registry as lite
from onnx2jax.frontends.tflite import subgraphs
from onnx2jax.graph.registry import Registry

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- list_operators.py writes everything below this line. -->\n"


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.lower(), n)))


def section(title: str, rules: Registry, read_by_loader: Iterable[str] = ()) -> Iterator[str]:
    newest = {name: versions[-1] for name, versions in rules}
    names = {*newest, *read_by_loader}
    yield f"## {title}"
    yield f"{len(names)} operator{'s' * (len(names) > 1)}: {listed(names)}."
    for label, has in {
        "Reads an input's value": lambda rule: rule.static,
        "Size depends on data": lambda rule: rule.sized,
        "Runs on the host": lambda rule: rule.host is True,
    }.items():
        if found := [name for name, rule in newest.items() if has(rule)]:
            yield f"**{label}:** {listed(found)}."


def paragraphs() -> Iterator[str]:
    for domain, rules in domains.DOMAINS.items():
        opset = f", to opset {domains.REVIEWED[domain]}" if domain in domains.REVIEWED else ""
        yield from section(f"{domain or 'ai.onnx'}{opset}", rules, [] if domain else ["Constant"])
    yield from section("TensorFlow", registry.op, inliner.HANDLERS)
    yield from section("TFLite", lite.op, subgraphs.HANDLERS)
    yield from section("TFLite, custom", lite.custom)


def fresh_page() -> str:
    introduction, _ = PAGE.read_text("utf-8").split(MARKER)
    wrapped = (textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs())
    return introduction + MARKER + "".join(f"\n{text}\n" for text in wrapped)


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), "utf-8")
