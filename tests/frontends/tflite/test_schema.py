"""Fails when LiteRT's schema gains something, until someone has decided what it means here."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as schema

import onnx2jax
from onnx2jax.frontends.tflite import editor
from tests.helpers.tflite_files import Fed, normal, one_operator, packed

REVIEWED = Path(__file__).with_name("reviewed_schema.txt")


def members():
    """The values of each enum, which has the operators and types, and the fields of each table."""
    for name, kind in inspect.getmembers(schema, inspect.isclass):
        if hasattr(kind, "Pack"):
            yield name[:-1], list(vars(kind()))
        elif not hasattr(kind, "Init"):
            yield name, [value for value in vars(kind) if value[0] != "_"]


def test_every_operator_option_and_type_has_been_reviewed():
    """Support or refuse what is new, and then add it to the file. An unknown option is ignored."""
    entries = (entry.split(":") for entry in REVIEWED.read_text().replace("\n ", " ").splitlines())
    known = {name: words.split() for name, words in entries}
    new = [f"{name}.{x}" for name, own in members() for x in own if x not in known.get(name, ())]
    assert new == []


def test_the_editor_copies_every_field_of_a_table():
    copied = {"Model": editor._MODEL, "SubGraph": editor._SUBGRAPH, "Tensor": editor._TENSOR}
    fields = dict(members())
    assert {name: len(x) for name, x in copied.items()} == {x: len(fields[x]) for x in copied}


def test_an_option_that_would_change_the_result_is_refused():
    options = schema.FullyConnectedOptionsT(quantSpec=[1, 2, 3])
    file, args = one_operator(
        "FULLY_CONNECTED", [Fed(normal(2, 4)), normal(3, 4)], [normal(2, 3)], options
    )
    with pytest.raises(onnx2jax.Onnx2JaxError, match="quant_spec"):
        onnx2jax.convert(packed(file))(*args)


@pytest.mark.long
def test_reading_a_file_loads_the_schema_and_not_the_runtime(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(
        packed(one_operator("NEG", [Fed(normal(2))], [normal(2)])[0])
    )
    program = f"import onnx2jax, sys; onnx2jax.convert({str(path)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [m for m in modules if "ai_edge_litert." in m] == ["ai_edge_litert.schema_py_generated"]
