"""Damages model files in seeded ways, and converts each in this process.

    python -m tests.helpers.mutations FOLDER FIRST COUNT

FOLDER/originals holds the models. The mutant in hand is in FOLDER/mutant, where a crash leaves it.
"""

import random
import shutil
import signal
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as litert_schema
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

import onnx2jax
from onnx2jax.frontends.onnx.domains import DOMAINS
from onnx2jax.frontends.tf import protos
from onnx2jax.frontends.tf.checkpoints.checksum import masked_crc
from onnx2jax.frontends.tf.checkpoints.sorted_table import read_table
from onnx2jax.frontends.tf.inliner import HANDLERS
from onnx2jax.frontends.tf.registry import op as tf_rules
from onnx2jax.frontends.wire import varints

CPU_SECONDS = 10
"""A conversion that takes longer counts as a hang."""

INTEGERS = [*range(-2, 28), 100, 101, 255, 2**16, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e38, np.inf, np.nan]
TEXTS = [
    "",
    " ",
    "\0",
    "\x1b[2J",
    "名",
    "^",
    ":",
    "x:²",
    "x:99999999999",
    "a:b:c",
    "-1",
    "../x",
    "/",
]
OPERATORS = {
    "op_type": [name for rules in DOMAINS.values() for name, _ in rules] + ["Constant"] * 9,
    "op": [*HANDLERS, *(name for name, _ in tf_rules), *["Switch", "Merge", "Enter", "Exit"] * 9],
}


def with_other_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, other = (rng.randrange(len(data) + 1) for _ in range(2))
        size = rng.choice([1, 2, 8, 64])
        place, replacement = rng.choice(
            [
                *[(slice(start, start + 1), [rng.randrange(256)])] * 3,
                *[(slice(start, start + 1), data[other : other + 1])] * 3,
                (slice(start, start + 1), [x ^ 1 << rng.randrange(8) for x in data[start:][:1]]),
                (slice(start, start + size), data[other : other + size]),
                (slice(start, start + size), b"\xff" * size),
                (slice(start, start), data[other : other + size]),
                (slice(start, start + size), b""),
                (slice(start, None), b""),
            ]
        )
        data[place] = replacement
    return bytes(data)


def with_other_fields(message, rng):
    """The bytes of a valid protobuf message with some fields changed, moved, added or dropped."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = defaultdict(list)
        for owner, field in fields_of(message):
            places[field].append(owner)
        # Each kind of field is as likely as any other, but for the nodes' own, which matter most.
        kinds = [f for f in places for _ in range(4 if "Node" in f.containing_type.name else 1)]
        field = rng.choice(kinds or message.DESCRIPTOR.fields)
        owner = rng.choice(places[field] or [message])
        if rng.random() < 0.15:
            field = rng.choice(owner.DESCRIPTOR.fields)
        with suppress(ValueError, TypeError):  # Protobuf refuses a number that is out of range.
            change(owner, field, places, rng)
    return message.SerializeToString(deterministic=True)


def fields_of(message):
    for field, _ in message.ListFields():
        yield message, field
        for item in items_of(message, field) if field.message_type else ():
            if hasattr(item, "ListFields"):
                yield from fields_of(item)


def is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def items_of(message, field):
    value = getattr(message, field.name)
    if is_map(field):
        return [value[key] for key in sorted(value)]
    return list(value) if field.is_repeated else [value]


def change(owner, field, places, rng):
    value, action = getattr(owner, field.name), rng.random()
    if action < 0.1:
        owner.ClearField(field.name)
    elif is_map(field):
        donor = getattr(rng.choice(places[field] or [owner]), field.name)
        key, other = rng.choice(sorted(value) or TEXTS), rng.choice(sorted(donor) or TEXTS)
        if action < 0.4:
            value.pop(key, None)
        elif isinstance(donor[other], str):
            value[key] = rng.choice([donor[other], *TEXTS])
        else:
            value[rng.choice([key, other])].ParseFromString(donor[other].SerializeToString())
    elif field.is_repeated:
        items, index = list(value), rng.randrange(len(value) + 1)
        added = [] if action < 0.3 else [new_value(owner, field, places, rng)]
        items[index : index + (action < 0.8)] = added
        owner.ClearField(field.name)
        getattr(owner, field.name).extend(items)
    elif field.message_type:
        value.CopyFrom(new_value(owner, field, places, rng))
    else:
        setattr(owner, field.name, new_value(owner, field, places, rng))


def new_value(owner, field, places, rng):
    """An awkward value, or one that the file has in another place."""
    kin = [f for f in places if (f.type, f.message_type) == (field.type, field.message_type)]
    source = rng.choice([field, field, field, *rng.sample(kin, bool(kin))])
    known = items_of(rng.choice(places[source] or [owner]), source)
    if field.message_type:
        data = rng.choice(known).SerializeToString() if known and rng.random() < 0.8 else b""
        return message_factory.GetMessageClass(field.message_type).FromString(data)
    if known and rng.random() < 0.5:
        return rng.choice(known)
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return rng.choice(OPERATORS.get(field.name, TEXTS))
        case FieldDescriptor.TYPE_BYTES:
            return with_other_bytes(rng.choice(known or [b""]), rng)
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return rng.choice(FLOATS)
        case FieldDescriptor.TYPE_BOOL:
            return rng.random() < 0.5
    return rng.choice(INTEGERS)


def damage_behind_checksums(variables, rng):
    """Changes a checkpoint's data, entries or blocks, and makes the checksums agree again."""
    index, shard = variables / "variables.index", rng.choice(sorted(variables.glob("*.data-*")))
    table, action = read_table(index.read_bytes()), rng.random()
    key = rng.choice(sorted(table))
    if action < 0.25:
        data = shard.read_bytes()
        shard.write_bytes((with_other_bytes(data, rng) + data)[: len(data)])
    elif action < 0.7:
        kind = "BundleEntryProto" if key else "BundleHeaderProto"
        table[key] = with_other_fields(protos.parse(kind, table[key]), rng)
    elif action < 0.8:
        table[rng.choice([with_other_bytes(key, rng), *sorted(table)])] = table.pop(key)
    for key in filter(None, table):
        with suppress(Exception):  # Some entries are past repair.
            table[key] = with_checksum(protos.parse("BundleEntryProto", table[key]), variables)
    index.write_bytes(table_bytes(table, rng if action >= 0.8 else None))


def with_checksum(entry, variables):
    (shard,) = variables.glob(f"*.data-{entry.shard_id:05}-*")
    data = shard.read_bytes()[entry.offset :][: entry.size]
    if protos.TYPE_NAMES[entry.dtype] == "STRING":
        lengths, end = varints(data, 0, int(np.prod([d.size for d in entry.shape.dim])))
        data = np.array(lengths, "<u4").tobytes() + data[end:]
    entry.crc32c = masked_crc(data)
    return entry.SerializeToString()


def table_bytes(table, rng=None):
    """A checkpoint's index with one block of entries. With `rng`, a block is damaged."""

    def numbers(*values):
        return b"".join(
            bytes([n]) if n < 128 else bytes([n & 127 | 128]) + numbers(n >> 7) for n in values
        )

    def block(entries):
        data = b"".join(numbers(0, len(key), len(x)) + key + x for key, x in entries)
        data += np.array([0, 1], "<u4").tobytes()
        data = (with_other_bytes(data, rng) if rng and rng.random() < 0.6 else data) + b"\0"
        return data + masked_crc(data).to_bytes(4, "little")

    entries = block(sorted(table.items()))
    index = block([(b"\xff", numbers(0, len(entries) - 5))])
    footer = numbers(0, 0, len(entries), len(index) - 5).ljust(40, b"\0")
    return entries + index + footer + (0xDB4775248B80FB57).to_bytes(8, "little")


def with_other_tables(data, rng):
    """The bytes of a well-formed TFLite file with some fields changed."""
    model = litert_schema.ModelT.InitFromPackedBuf(bytearray(data))

    def places(table):
        for name, value in vars(table).items():
            yield (type(table), name), table
            for item in value if isinstance(value, list) else [value]:
                yield from places(item) if hasattr(item, "Pack") else ()

    def other(value):
        if isinstance(value, np.ndarray | list) and len(value):
            items, index = list(value), rng.randrange(len(value))
            items[index : index + (rng.random() < 0.8)] = [other(items[index])][: rng.randrange(5)]
            return [x.item() if isinstance(x, np.generic) else x for x in items]
        if isinstance(value, bytes):
            return rng.choice([*TEXTS, b"\xff", None])
        if isinstance(value, float | np.floating):
            return rng.choice(FLOATS)
        if isinstance(value, int | np.integer):
            return rng.choice([rng.choice(INTEGERS), rng.randrange(210), int(value) + 1])
        return rng.choice([None, value])

    owners, result = defaultdict(list), data
    for kind, table in places(model):
        owners[kind].append(table)
    # The fields that wire the graph matter most.
    wiring = ("OperatorT", "OperatorCodeT", "SubGraphT", "TensorT", "WhileOptionsT")
    kinds = [kind for kind in owners for _ in range(4 if kind[0].__name__ in wiring else 1)]
    for kind in rng.choices(kinds, k=rng.choice([1, 2, 3, 5])):
        table, name = rng.choice(owners[kind]), kind[1]
        old, builder = getattr(table, name), flatbuffers.Builder()
        setattr(table, name, other(old))
        try:
            builder.Finish(model.Pack(builder), b"TFL3")
            result = bytes(builder.Output())
        except Exception:  # The field cannot hold that.
            setattr(table, name, old)
    return result


def damage(model, rng):
    """Changes one of the files of a model, and tells how."""
    files = sorted(file for file in model.parent.rglob("*") if file.is_file())
    action = rng.random()
    if model.name == "saved_model.pb" and action < 0.4:
        damage_behind_checksums(model.parent / "variables", rng)
        return "checkpoint"
    if model.suffix in (".onnx", ".pb") and action < 0.8:
        data, kind = model.read_bytes(), "SavedModel" if "saved" in model.name else "GraphDef"
        is_onnx = model.suffix == ".onnx"
        message = onnx.ModelProto.FromString(data) if is_onnx else protos.parse(kind, data)
        model.write_bytes(with_other_fields(message, rng))
        return "fields"
    if model.suffix == ".tflite" and action < 0.6:
        model.write_bytes(with_other_tables(model.read_bytes(), rng))
        return "fields"
    file = rng.choice(files)
    file.write_bytes(with_other_bytes(file.read_bytes(), rng))
    return "bytes"


def outcome(model, **options):
    try:
        text, result = repr(onnx2jax.convert(model, **options)), "converted"
    except onnx2jax.Onnx2JaxError:
        text, result = traceback.format_exc(), "refused"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FAULT {error!a:.200} at {place.filename}:{place.lineno}"
    return result if text.replace("\n", "").isprintable() else f"FAULT prints {text[-200:]!a}"


def main(folder, first, count):
    """Prints a line for each mutant. It starts before the conversion, to name one that kills us."""
    warnings.simplefilter("ignore")
    originals = sorted(folder.glob("originals/*/*model.*"))
    outputs = [onnx2jax.convert(model).outputs[0].name for model in originals]
    for number in range(first, first + count):
        rng, index = random.Random(number), number % len(originals)
        shutil.rmtree(folder / "mutant", ignore_errors=True)
        model = shutil.copytree(originals[index].parent, folder / "mutant") / originals[index].name
        print(number, originals[index].parent.name, damage(model, rng), end=" ", flush=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        # Cutting a graph also runs the onnx package's inference of types on it.
        print(outcome(model, outputs=[outputs[index]] if rng.random() < 0.25 else None))
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
