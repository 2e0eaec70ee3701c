"""The names and numbers of operators' outputs, which a GraphDef does not state."""

from onnx2jax.frontends.tf.parsing.operations import Operation

BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_BATCH_NORM = "y batch_mean batch_variance reserve_space_1 reserve_space_2"
_BATCH_GRADS = "x_backprop scale_backprop offset_backprop"
_TABLE = {
    "BlockLSTM BlockLSTMV2 LSTMBlockCell": "i cs f o ci co h",
    "BroadcastGradientArgs": "r0 r1",
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient": (
        "backprops_wrt_input backprop_wrt_min backprop_wrt_max"
    ),
    "FusedBatchNormGrad FusedBatchNormGradV2": f"{_BATCH_GRADS} reserve_space_3 reserve_space_4",
    "FusedBatchNormGradV3": f"{_BATCH_GRADS} reserve_space_4 reserve_space_5",
    "Eig SelfAdjointEigV2": "e v",
    "FusedBatchNorm FusedBatchNormV2": _BATCH_NORM,
    "FusedBatchNormV3": f"{_BATCH_NORM} reserve_space_3",
    "GRUBlockCell": "r u c h",
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "Lu": "lu p",
    "MaxPoolWithArgmax": "output argmax",
    "Merge RefMerge": "output value_index",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "Qr": "q r",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "StatelessRandomGetKeyCounter": "key counter",
    "StatelessRandomGetKeyCounterAlg": "key counter alg",
    "StringNGrams": "ngrams ngrams_splits",
    "StringSplit StringSplitV2": "indices values shape",
    "Svd": "s u v",
    "Switch RefSwitch": "output_false output_true",
    "TensorArrayConcatV3": "value lengths",
    "TensorArrayV3": "handle flow",
    "TensorListConcat TensorListConcatV2": "tensor lengths",
    "TensorListPopBack": "output_handle tensor",
    "TopK TopKV2": "values indices",
    "UnicodeDecode": "row_splits char_values",
    "Unique UniqueV2": "y idx",
    "UniqueWithCounts UniqueWithCountsV2": "y idx count",
}

OUTPUT_NAMES = {op: names.split() for ops, names in _TABLE.items() for op in ops.split()}
"""For each operator with several outputs, the names by which function bodies refer to them."""

_COUNTED_BY = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}
_NO_OUTPUTS = ("NoOp", "Assert", "PrintV2", "WriteFile", "Save", "SaveV2", "MergeV2Checkpoints")


def output_count(operation: Operation) -> int:
    """How many outputs an operation has. For an unknown operator this is a guess."""
    if operation.op in _COUNTED_BY:
        return int(operation.attributes.get(_COUNTED_BY[operation.op], 1))
    if operation.op in ("IdentityN", "ShapeN"):
        return len(operation.inputs)
    if operation.op == "OptionalGetValue":
        return len(operation.attributes.get("output_types", ()))
    if operation.op == "ConcatOffset":
        return len(operation.inputs) - 1
    if operation.op.startswith("FusedBatchNorm"):
        return 3  # The rest is scratch space for TensorFlow's gradient.
    if operation.op in _NO_OUTPUTS:
        return 0
    return len(OUTPUT_NAMES.get(operation.op, [""]))
