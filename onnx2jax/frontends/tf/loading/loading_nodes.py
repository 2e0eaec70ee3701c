"""Adds the nodes through which TensorFlow loads new weights: savers, main ops and constants."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.shared.signatures import DEFAULT_SIGNATURE
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.checkpoints.checkpoint import Checkpoint
from onnx2jax.frontends.tf.handlers import lookup_tables
from onnx2jax.frontends.tf.loading import saved_model
from onnx2jax.frontends.tf.marks import SOURCE_NAME, TRAINABLE, VARIABLES
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.scope import Store
from onnx2jax.graph.dtypes import STRING

_STRING = protos.TYPE_NAMES.index("STRING")
_COLOCATION = "_class"


class _Builder:
    def __init__(self, graph: Message) -> None:
        self.graph, self.nodes = graph, {node.name: node for node in graph.node}
        # TensorFlow treats names that differ only in case as equal.
        self.store = Store({}, {}, taken=Counter(name.lower() for name in self.nodes))

    def name(self, wish: str) -> str:
        valid = re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_./-]", ".", wish)
        return valid + self.store.claim(valid.lower())[len(valid) :]

    def add(self, wish: str, op: str, *inputs: str, **attributes: Mapping[str, Any]) -> str:
        return self.graph.node.add(name=self.name(wish), op=op, input=inputs, attr=attributes).name

    def constant(self, wish: str, x: np.ndarray, code: int = 0) -> str:
        value = tensors.encode(x, code)
        return self.add(wish, "Const", dtype={"type": value.dtype}, value={"tensor": value})

    def assign(self, variable: Message, value: str, *after: str) -> str:
        is_resource = variable.op == "VarHandleOp"
        op, key = ("AssignVariableOp", "dtype") if is_resource else ("Assign", "T")
        typed = {key: {"type": variable.attr["dtype"].type}}
        return self.add(
            f"{variable.name}/Assign", op, variable.name, value, *_waits(after), **typed
        )

    def group(self, wish: str, nodes: Sequence[str]) -> str:
        return self.add(wish, "NoOp", *_waits(nodes))


def _waits(nodes: Sequence[str]) -> list[str]:
    return [f"^{name}" for name in nodes]


def as_saved_model(meta: Message, arrays: Mapping[str, np.ndarray]) -> tuple[Message, Checkpoint]:
    """A traced function as a SavedModel of TensorFlow 1's kind, which needs no Python objects."""
    saved = protos.new("SavedModel", saved_model_schema_version=1)
    result = saved.meta_graphs.add(graph_def=meta.graph_def, meta_info_def={"tags": ["serve"]})
    (signature,) = meta.signature_def.values()
    signature.method_name = "tensorflow/serving/predict"
    result.signature_def[DEFAULT_SIGNATURE].CopyFrom(signature)
    tensors.put_constants(result.graph_def, arrays)

    builder, names = _Builder(result.graph_def), meta.collection_def[VARIABLES].node_list.value
    variables = [builder.nodes[name] for name in names]
    _name_as_in_source(builder, variables)
    values = [arrays[tensors.variable_key(name)] for name in names]
    if variables:
        _add_saver(result, builder, variables)
    lookups = [node for node in builder.nodes.values() if node.op in lookup_tables.DECLARATIONS]
    if imports := [_add_import(builder, table, arrays) for table in lookups]:
        _set_main_op(result, builder.group("init_all_tables", imports))
    return saved, Checkpoint({v.name: x for v, x in zip(variables, values, strict=True)})


def assign_after_main_op(meta: Message, values: Mapping[str, np.ndarray]) -> None:
    """Sets variables after the main op, which would overwrite their values from a checkpoint."""
    if meta.HasField("object_graph_def"):
        raise ModelError(
            f"loading this model sets the variables {sorted(values)}, so they cannot be saved"
        )
    builder, before, assignments = _Builder(meta.graph_def), saved_model.main_op(meta), []
    for name, x in values.items():
        variable = builder.nodes[name]
        value = builder.constant(f"{name}/saved", x, variable.attr["dtype"].type)
        assignments.append(builder.assign(variable, value, *before))
    _set_main_op(meta, builder.group("main_op", assignments))


def put_defaults(graph: Message, arrays: Mapping[str, np.ndarray]) -> None:
    """Gives each changed default a constant of its own, since other nodes may read the old one."""
    builder = _Builder(graph)
    for node, key in list(tensors.defaults(graph)):
        x = arrays.get(tensors.default_key(node.name))
        if x is not None and x.dtype != STRING and x.tobytes() != arrays[key].tobytes():
            node.input[0] = builder.constant(f"{node.name}/default", x, node.attr["dtype"].type)


def _set_main_op(meta: Message, name: str) -> None:
    meta.signature_def.pop(saved_model.INIT_SIGNATURE, None)
    for key in saved_model.MAIN_OPS:
        meta.collection_def.pop(key, None)
    meta.collection_def[saved_model.MAIN_OPS[0]].node_list.value.append(name)


def _name_as_in_source(builder: _Builder, variables: Sequence[Message]) -> None:
    """Renames variables as their author did. Tracing names each after its first reader."""
    names: dict[str, str] = {}
    for node in variables:
        name = builder.name(node.attr[SOURCE_NAME].s.decode())
        names |= {mark + node.name: mark + name for mark in ("", "^", "loc:@")}
        node.name, node.attr["shared_name"].s = name, name.encode()
    for node in builder.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        if _COLOCATION in node.attr:
            places = node.attr[_COLOCATION].list.s
            places[:] = [names.get(text, text).encode() for text in map(bytes.decode, places)]


def _add_saver(meta: Message, builder: _Builder, variables: Sequence[Message]) -> None:
    codes = [variable.attr["dtype"].type for variable in variables]
    prefix = builder.constant("save/filename", np.array("model", STRING))
    keys = builder.constant("save/keys", np.array([v.name for v in variables], STRING))
    where = prefix, keys, builder.constant("save/slices", np.full(len(variables), "", STRING))
    dtypes = {"list": {"type": codes}}
    restore = builder.add("save/RestoreV2", "RestoreV2", *where, dtypes=dtypes)

    reads, assignments = [], []
    for index, (variable, code) in enumerate(zip(variables, codes, strict=True)):
        name, is_trainable = variable.name, variable.attr[TRAINABLE].b
        reads.append(builder.add(f"{name}/Read", "ReadVariableOp", name, dtype={"type": code}))
        assignments.append(builder.assign(variable, f"{restore}:{index}"))
        described = protos.new(
            "VariableDef",
            variable_name=f"{name}:0",
            initializer_name=assignments[-1],
            snapshot_name=f"{reads[-1]}:0",
            is_resource=True,
            trainable=is_trainable,
        )
        for key in ("variables", "trainable_variables")[: 1 + is_trainable]:
            meta.collection_def[key].bytes_list.value.append(described.SerializeToString())

    save = builder.add("save/SaveV2", "SaveV2", *where, *reads, dtypes=dtypes)
    saved = builder.add("save/done", "Identity", prefix, f"^{save}", T={"type": _STRING})
    saver = meta.saver_def
    saver.filename_tensor_name, saver.save_tensor_name = f"{prefix}:0", f"{saved}:0"
    saver.restore_op_name, saver.version = builder.group("save/restore_all", assignments), "V2"


def _add_import(builder: _Builder, table: Message, arrays: Mapping[str, np.ndarray]) -> str:
    name, attributes = table.name, table.attr
    attributes["shared_name"].s = name.encode()
    entries = [builder.constant(f"{name}/entries", arrays[key]) for key in tensors.table_keys(name)]
    types = {"Tin": attributes["key_dtype"], "Tout": attributes["value_dtype"]}
    return builder.add(f"{name}/import", "LookupTableImportV2", name, *entries, **types)
