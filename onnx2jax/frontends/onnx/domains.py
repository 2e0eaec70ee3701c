"""The operator domains of ONNX: a registry of rules for each, and the opsets that were reviewed."""

from functools import lru_cache

from onnx import defs

from onnx2jax.graph.registry import Registry
from onnx2jax.graph.rule import Rule

op = Registry()
ml = Registry()
microsoft = Registry()
preview = Registry()
training = Registry()
aten = Registry()
quark = Registry()

DOMAINS = {
    "": op,
    "ai.onnx.ml": ml,
    "com.microsoft": microsoft,
    "ai.onnx.preview": preview,
    "ai.onnx.preview.training": training,
    "org.pytorch.aten": aten,
    "com.amd.quark": quark,
    "com.vai.quantize": quark,
}

REVIEWED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The newest opset whose schemas the rules were checked against. A later change is refused."""


@lru_cache(maxsize=4096)
def schema_at(domain: str, name: str, version: int) -> defs.OpSchema | None:
    """The standard's definition of an operator at an opset, if it had one by then."""
    version = max(min(version, 2**31 - 1), 0)
    return defs.get_schema(name, version, domain) if defs.has(name, version, domain) else None


def find_rule(domain: str, name: str, version: int) -> Rule | None:
    schema = schema_at(domain, name, version)
    if domain not in DOMAINS or (schema and schema.since_version > REVIEWED.get(domain, version)):
        return None
    return DOMAINS[domain].find(name, version)
