"""The fields of TensorFlow's protobuf messages that this package reads or writes.

Of a GraphDef, only the debugging notes and the hints for type inference are left out. The messages
have a descriptor pool of their own, so TensorFlow can be imported beside them.
"""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, text_format

from onnx2jax.errors import summary

Message = Any
_Field = descriptor_pb2.FieldDescriptorProto

TYPE_NAMES = """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8
QINT32 BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2
FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2
FLOAT4_E2M1FN""".split()  # noqa: SIM905

REFERENCE = 100
"""What TensorFlow 1 adds to the code of a type for a reference to a variable."""

_ENUMS = {
    "DataType": {
        f"DT_{name}{suffix}": code + offset
        for code, name in enumerate(TYPE_NAMES)
        for suffix, offset in (("", 0), ("_REF", REFERENCE))
    },
    "CheckpointFormatVersion": {"LEGACY": 0, "V1": 1, "V2": 2},
}

# A field is `name:number:type`. Before the type, `*` repeats it, `%` makes it a map from strings,
# and `|` makes it one of the message's alternatives.
MESSAGES = {
    "Dim": "size:1:int64 name:2:string",
    "TensorShapeProto": "dim:2:*Dim unknown_rank:3:bool",
    "TensorProto": """dtype:1:DataType tensor_shape:2:TensorShapeProto tensor_content:4:bytes
        float_val:5:*float double_val:6:*double int_val:7:*int32 string_val:8:*bytes
        scomplex_val:9:*float int64_val:10:*int64 bool_val:11:*bool dcomplex_val:12:*double
        half_val:13:*int32 uint32_val:16:*uint32 uint64_val:17:*uint64 float8_val:18:bytes
        version_number:3:int32 resource_handle_val:14:*ResourceHandleProto
        variant_val:15:*VariantTensorDataProto""",
    "DtypeAndShape": "dtype:1:DataType shape:2:TensorShapeProto",
    "ResourceHandleProto": """device:1:string container:2:string name:3:string hash_code:4:uint64
        maybe_type_name:5:string dtypes_and_shapes:6:*DtypeAndShape""",
    "VariantTensorDataProto": "type_name:1:string metadata:2:bytes tensors:3:*TensorProto",
    "NameAttrList": "name:1:string attr:2:%AttrValue",
    "ListValue": """s:2:*bytes i:3:*int64 f:4:*float b:5:*bool type:6:*DataType
        shape:7:*TensorShapeProto tensor:8:*TensorProto func:9:*NameAttrList""",
    "AttrValue": """list:1:|ListValue s:2:|bytes i:3:|int64 f:4:|float b:5:|bool type:6:|DataType
        shape:7:|TensorShapeProto tensor:8:|TensorProto placeholder:9:|string
        func:10:|NameAttrList""",
    "NodeDef": "name:1:string op:2:string input:3:*string device:4:string attr:5:%AttrValue",
    "ArgDef": """name:1:string description:2:string type:3:DataType type_attr:4:string
        number_attr:5:string type_list_attr:6:string handle_data:7:*DtypeAndShape is_ref:16:bool""",
    "AttrDef": """name:1:string type:2:string default_value:3:AttrValue description:4:string
        has_minimum:5:bool minimum:6:int64 allowed_values:7:AttrValue""",
    "OpDeprecation": "version:1:int32 explanation:2:string",
    "OpDef": """name:1:string input_arg:2:*ArgDef output_arg:3:*ArgDef attr:4:*AttrDef
        summary:5:string description:6:string deprecation:8:OpDeprecation is_aggregate:16:bool
        is_stateful:17:bool is_commutative:18:bool allows_uninitialized_input:19:bool
        control_output:20:*string is_distributed_communication:21:bool""",
    "OpList": "op:1:*OpDef",
    "ArgAttrs": "attr:1:%AttrValue",
    "ArgAttrEntry": "key:1:uint32 value:2:ArgAttrs",
    "ResourceArgUniqueIdEntry": "key:1:uint32 value:2:uint32",
    "FunctionDef": """signature:1:OpDef node_def:3:*NodeDef ret:4:%string attr:5:%AttrValue
        control_ret:6:%string arg_attr:7:*ArgAttrEntry
        resource_arg_unique_id:8:*ResourceArgUniqueIdEntry""",
    "GradientDef": "function_name:1:string gradient_func:2:string",
    "RegisteredGradient": "gradient_func:1:string registered_op_type:2:string",
    "FunctionDefLibrary": """function:1:*FunctionDef gradient:2:*GradientDef
        registered_gradients:3:*RegisteredGradient""",
    "VersionDef": "producer:1:int32 min_consumer:2:int32 bad_consumers:3:*int32",
    "GraphDef": """node:1:*NodeDef library:2:FunctionDefLibrary version:3:int32
        versions:4:VersionDef""",
    "TensorInfo": "name:1:string dtype:2:DataType tensor_shape:3:TensorShapeProto",
    "SignatureDef": """inputs:1:%TensorInfo outputs:2:%TensorInfo method_name:3:string
        defaults:4:%TensorProto""",
    "MetaInfoDef": """meta_graph_version:1:string stripped_op_list:2:OpList tags:4:*string
        tensorflow_version:5:string tensorflow_git_version:6:string stripped_default_attrs:7:bool
        function_aliases:8:%string""",
    "SaverDef": """filename_tensor_name:1:string save_tensor_name:2:string restore_op_name:3:string
        max_to_keep:4:int32 sharded:5:bool keep_checkpoint_every_n_hours:6:float
        version:7:CheckpointFormatVersion""",
    "NodeList": "value:1:*string",
    "BytesList": "value:1:*bytes",
    "Int64List": "value:1:*int64",
    "FloatList": "value:1:*float",
    "AnyList": "value:1:*Any",
    "CollectionDef": """node_list:1:NodeList bytes_list:2:BytesList int64_list:3:Int64List
        float_list:4:FloatList any_list:5:AnyList""",
    "AssetFileDef": "tensor_info:1:TensorInfo filename:2:string",
    "VariableDef": """variable_name:1:string initializer_name:2:string snapshot_name:3:string
        is_resource:5:bool trainable:7:bool""",
    "SavedVariable": "trainable:3:bool name:6:string",
    "SavedConstant": "operation:1:string",
    "CapturedTensor": "name:1:string concrete_function:2:string",
    "SavedObject": """variable:7:SavedVariable constant:9:SavedConstant
        captured_tensor:12:CapturedTensor""",
    "NoneValue": "",
    "TensorSpecProto": "",
    "TupleValue": "values:1:*StructuredValue",
    "StructuredValue": """none_value:1:|NoneValue tensor_spec_value:33:|TensorSpecProto
        list_value:51:|TupleValue tuple_value:52:|TupleValue""",
    "SavedConcreteFunction": "bound_inputs:2:*int32 output_signature:4:StructuredValue",
    "SavedObjectGraph": "nodes:1:*SavedObject concrete_functions:2:%SavedConcreteFunction",
    "MetaGraphDef": """meta_info_def:1:MetaInfoDef graph_def:2:GraphDef saver_def:3:SaverDef
        collection_def:4:%CollectionDef signature_def:5:%SignatureDef
        asset_file_def:6:*AssetFileDef object_graph_def:7:SavedObjectGraph""",
    "SavedModel": "saved_model_schema_version:1:int64 meta_graphs:2:*MetaGraphDef",
    "SerializedTensor": "checkpoint_key:3:string",
    "TrackableObject": "attributes:2:*SerializedTensor",
    "TrackableObjectGraph": "nodes:1:*TrackableObject",
    "Extent": "start:1:int64 length:2:|int64",
    "TensorSliceProto": "extent:1:*Extent",
    "BundleHeaderProto": "num_shards:1:int32 endianness:2:int32 version:3:VersionDef",
    "BundleEntryProto": """dtype:1:DataType shape:2:TensorShapeProto shard_id:3:int32
        offset:4:int64 size:5:int64 crc32c:6:fixed32 slices:7:*TensorSliceProto""",
}


def _add_field(message: Message, name: str, number: int, kind: str) -> None:
    field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
    mark, kind = kind[0], kind.lstrip("*%|")
    if mark in "*%":
        field.label = _Field.LABEL_REPEATED
    if mark == "|":
        field.oneof_index = 0
    if mark == "%":
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, kind)
        kind = f"{message.name}.{entry.name}"
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = ".google.protobuf.Any" if kind == "Any" else f".tensorflow.{kind}"


def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="tf", package="tensorflow", syntax="proto3")
    file.dependency.append(any_pb2.DESCRIPTOR.name)
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": k, "number": n} for k, n in values.items()])
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        if "|" in fields:
            message.oneof_decl.add(name="value")
        for field_name, number, kind in (field.split(":") for field in fields.split()):
            _add_field(message, field_name, int(number), kind)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return pool


_POOL = _pool()
_CLASSES = {
    name: message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tensorflow.{name}"))
    for name in MESSAGES
}


def parse(name: str, data: bytes = b"") -> Message:
    """The message of the named type in `data`."""
    return _CLASSES[name].FromString(data)


def parse_text(text: str) -> Message:
    """The GraphDef or SavedModel in a text, or an empty message if the text holds neither."""
    # Text does not name its type. Undeclared fields are skipped, so the first field must tell it.
    lines = text.split("\n")
    first = text_format.Tokenizer(lines).token
    kind = "SavedModel" if first in new("SavedModel").DESCRIPTOR.fields_by_name else "GraphDef"
    message = new(kind)
    try:
        if first in message.DESCRIPTOR.fields_by_name:
            text_format.ParseLines(lines, message, allow_unknown_field=True, descriptor_pool=_POOL)
    except (text_format.Error, ValueError, RecursionError) as error:
        raise SyntaxError(f"this is no {kind} in text format: {summary(error)}") from None
    return message


def new(kind: str, /, **fields: Any) -> Message:
    return _CLASSES[kind](**fields)
