"""Decodes the attributes of an ONNX node, and checks them against the operator's schema."""

from collections.abc import Mapping
from typing import Any

from onnx import AttributeProto, defs, helper

from onnx2jax.graph.rule import Rule

Kind = AttributeProto.AttributeType
_FIELDS = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
_FIELDS |= {"floats": "FLOATS", "ints": "INTS", "strings": "STRINGS"}

# Pairs of a given and a declared type. Exporters write whole numbers where floats belong.
_HARMLESS = {("INT", "FLOAT"), ("INTS", "FLOATS")}


def kind_of(attribute: AttributeProto) -> str:
    """The name of an attribute's type. The oldest files state none, but fill one field."""
    if attribute.type:
        return Kind.Name(attribute.type)
    filled = (_FIELDS.get(field.name) for field, _ in attribute.ListFields())
    return next(filter(None, filled), "INTS")


def plain_value(attribute: AttributeProto) -> Any:
    """An attribute's value as a number, a string, or a tuple of numbers or strings."""
    typed = AttributeProto()
    typed.CopyFrom(attribute)
    typed.type = Kind.Value(kind_of(attribute))
    value = helper.get_attribute_value(typed)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, int | float | bytes) for item in items):
        raise ValueError(
            f"attribute '{attribute.name}' has the unsupported type {kind_of(attribute)}"
        )
    decoded = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    return tuple(decoded) if isinstance(value, list) else decoded[0]


def check(attributes: Mapping[str, AttributeProto], schema: defs.OpSchema, rule: Rule) -> None:
    declared = schema.attributes
    if missing := [name for name, a in declared.items() if a.required and name not in attributes]:
        raise ValueError(f"it lacks the attribute '{missing[0]}'")
    for name, attribute in attributes.items():
        if name not in declared:
            if name not in rule.attributes:
                raise ValueError(f"it has the unknown attribute '{name}'; {sorted(declared)} exist")
            continue
        kinds = kind_of(attribute), declared[name].type.name  # type: ignore[attr-defined]
        if kinds[0] != kinds[1] and kinds not in _HARMLESS:
            raise ValueError(f"attribute '{name}' must have type {kinds[1]}, not {kinds[0]}")
