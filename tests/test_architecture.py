"""Imports follow the layers that docs/architecture.md describes."""

import ast
import graphlib
import sys

import pytest

from tests.helpers.processes import ROOT

PACKAGE = ROOT / "onnx2jax"
# From the bottom up. Each may import those before it.
LAYERS = [
    "errors",
    "jax_support",
    "numerics",
    "transforms",
    "graph",
    "sizes",
    "runtime",
    "passes",
    "frontends",
    "model",
    "decoding",
    "tools",
]
# Users import these, or stored pickles name them.
TOP_LEVEL = ["__init__", "__main__", "backend", "conversion", "errors"]
FORMATS = ["frontends.onnx", "frontends.tf", "frontends.tflite"]
# The only modules that may name a package that is not required, or an oracle.
OPTIONAL = {
    "ai_edge_litert": ["tools.litert", "frontends.tflite.schema"],
    "onnxruntime": ["tools.oracles"],
    "tensorflow": ["tools.oracles", "frontends.tf.live"],
    "cramjam": ["frontends.tf.checkpoints.sorted_table"],
    "google_crc32c": ["frontends.tf.checkpoints.checksum"],
    "farmhash": ["frontends.tf.ops.strings"],
    "siphashc": ["frontends.tf.ops.strings"],
    "flatbuffers": [f"frontends.tflite.{m}" for m in ("custom_options", "editor", "packing")],
    "h5py": ["frontends.tf.keras_files"],
    "keras": ["frontends.tf.keras_files"],
    "huggingface_hub": ["frontends.hub"],
    "PIL": ["frontends.onnx.ops.image_decoding"],
}
REQUIRED = {"jax", "numpy", "onnx", "google", "ml_dtypes", "re2", "onnx2jax"}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_in(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def importers(*packages):
    targets = [f"onnx2jax.{package}" for package in packages]
    return [m for m in MODULES if any(is_in(name, *targets) for name in imports(m))]


def test_every_module_is_in_a_layer():
    assert {m.split(".")[0] for m in MODULES} == {*LAYERS, *TOP_LEVEL}
    assert [m for m in MODULES if "." not in m] == TOP_LEVEL


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    above = [*LAYERS[LAYERS.index(layer) + 1 :], "backend", "conversion"]
    assert [m for m in importers(*above) if is_in(m, layer)] == []


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_known_only_to_its_frontend(format):
    allowed = format, "frontends.formats", "tools.oracles", "tools.litert", "backend"
    allowed += ("frontends.tflite.flex",) * (format == "frontends.tf")  # Its operators are these.
    assert [m for m in importers(format) if not is_in(m, *allowed)] == []


@pytest.mark.parametrize("platform", ["numerics.cpu", "numerics.gpu"])
def test_a_platform_plugs_in_at_one_place(platform):
    outside = [m for m in importers(platform) if not is_in(m, platform)]
    assert outside == ["numerics.__init__"]


def test_no_modules_import_each_other():
    def owner(name):
        parts = name.split(".")[1:]
        prefixes = (".".join(parts[:n]) for n in range(len(parts), 0, -1))
        return next((m for p in prefixes for m in (p, f"{p}.__init__") if m in MODULES), None)

    needs = {m: {owner(name) for name in imports(m) if is_in(name, "onnx2jax")} for m in MODULES}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(MODULES)


def test_no_protobuf_gets_past_the_frontends():
    inner = [m for m in MODULES if is_in(m, *LAYERS) and not is_in(m, "frontends", "tools")]
    assert [(m, n) for m in inner for n in imports(m) if is_in(n, "onnx", "google")] == []


def test_only_public_interfaces_of_required_packages_are_used():
    def is_allowed(module, name):
        top, *rest = name.split(".")
        is_private = top != "onnx2jax" and any(p[0] == "_" and p[-1] != "_" for p in rest)
        is_present = top in REQUIRED or top in sys.stdlib_module_names
        is_offered = is_present or module in OPTIONAL.get(top, ())
        return is_offered and not is_private and not is_in(name, "onnx.reference")

    assert [(m, name) for m in MODULES for name in imports(m) if not is_allowed(m, name)] == []
