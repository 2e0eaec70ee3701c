"""Writes a Llama with random weights, node for node as onnxruntime-genai's builder does.

python -m benchmarks.llama FOLDER --dtype float16 --layers 4
"""

import argparse
import dataclasses
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TYPES = {
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
}
BLOCK, PIECE, EPSILON, THETA = 32, 2**18, 1e-5, 500_000.0


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes of a Llama. The defaults are Llama-3-8B's."""

    layers: int = 32
    width: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    words: int = 128256
    positions: int = 8192

    @property
    def head_size(self):
        return self.width // self.heads


LLAMA_3_8B = Shape()


def write(folder, shape=LLAMA_3_8B, dtype="float32", quantized=True, seed=0):
    """Writes `model.onnx` and `model.onnx.data` into the folder, and gives the former's path.

    The builder writes float32 for a CPU, and float16 or bfloat16 for CUDA. `quantized` gives the
    products 4-bit weights. One seed gives the same weights in each type, but for their rounding.
    """
    if quantized and (shape.width % BLOCK or shape.inner % BLOCK):
        raise ValueError(f"4-bit weights need widths that are multiples of {BLOCK}")
    path = Path(folder, "model.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".onnx.data").open("wb") as data:
        graph = _Writer(data, shape, TYPES[dtype], quantized, seed).graph()
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


class _Writer:
    """Collects the nodes, and writes each weight as it is made, a piece at a time."""

    def __init__(self, data, shape, element, quantized, seed):
        self.data, self.shape, self.element, self.quantized = data, shape, element, quantized
        self.dtype = helper.tensor_dtype_to_np_dtype(element)
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []

    def stored(self, name, dims, element, pieces):
        start = self.data.tell()
        for piece in pieces:
            self.data.write(piece.view(np.uint8))
        place = {"location": "model.onnx.data", "offset": start, "length": self.data.tell() - start}
        weight = TensorProto(name=name, dims=dims, data_type=element, data_location="EXTERNAL")
        for key, value in place.items():
            weight.external_data.add(key=key, value=str(value))
        self.weights.append(weight)
        return name

    def random_bytes(self, count):
        for start in range(0, count, PIECE):
            size = min(PIECE, count - start)
            yield self.random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]

    def normal(self, name, dims, deviation, mean=0.0):
        # Picking among 256 values is many times quicker than drawing and rounding each element.
        half = self.random.standard_normal(128)
        values = (mean + deviation / half.std() * np.r_[half, -half]).astype(self.dtype)
        pieces = (values.take(picks) for picks in self.random_bytes(math.prod(dims)))
        return self.stored(name, dims, self.element, pieces)

    def node(self, op, name, inputs, outputs=None, **attributes):
        outputs = outputs or [f"{name}/output_0"]
        contributed = op in ("MatMulNBits", "GroupQueryAttention") or op.startswith("Skip")
        domain = "com.microsoft" if contributed else None
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def constant(self, value):
        name, outputs = f"/model/constant_nodes/INT64/{value}", [f"/model/constants/INT64/{value}"]
        tensor = numpy_helper.from_array(np.array(value, np.int64))
        return self.node("Constant", name, [], outputs, value=tensor)

    def lengths(self):
        """Each row's last position, and the length of the mask."""
        at, ones = "/model/attn_mask_reformat/attn_mask_subgraph", self.constant([1])
        counts = self.node("ReduceSum", f"{at}/ReduceSum", ["attention_mask", ones], keepdims=0)
        last = self.node("Sub", f"{at}/Sub", [counts, ones])
        last = self.node("Cast", f"{at}/Sub/Cast", [last], to=TensorProto.INT32)
        sizes = self.node("Shape", f"{at}/Shape", ["attention_mask"])
        total = self.node("Gather", f"{at}/Gather", [sizes, self.constant(1)], axis=0)
        return last, self.node("Cast", f"{at}/Gather/Cast", [total], to=TensorProto.INT32)

    def rotations(self):
        size, positions = self.shape.head_size, np.arange(self.shape.positions)
        angles = np.outer(positions, THETA ** -(np.arange(0, size, 2) / size))
        return [
            self.stored(name, angles.shape, self.element, [function(angles).astype(self.dtype)])
            for name, function in (("cos_cache", np.cos), ("sin_cache", np.sin))
        ]

    def product(self, place, x, rows, columns, output=None):
        """A product that keeps the variance of `x`."""
        name, deviation = f"{place}/MatMul", rows**-0.5
        outputs, key = [output or f"{name}/output_0"], f"{name[1:].replace('/', '.')}.weight"
        if not self.quantized:
            weight = self.normal(key, [rows, columns], deviation)
            return self.node("MatMul", name, [x, weight], outputs)
        dims = [columns, rows // BLOCK, BLOCK // 2]
        pieces = self.random_bytes(math.prod(dims))
        codes = self.stored(f"{key}_Q4", dims, TensorProto.UINT8, pieces)
        # Scales have either sign, as the builder's do. Uniform codes from -8 to 7 deviate by 4.6.
        scales = self.normal(f"{key}_scales", dims[:2], deviation / 4.6)
        attributes = {"K": rows, "N": columns, "bits": 4, "block_size": BLOCK}
        if self.element == TensorProto.FLOAT:
            attributes["accuracy_level"] = 4
        return self.node("MatMulNBits", f"{name}_Q4", [x, codes, scales], outputs, **attributes)

    def norm(self, layer, kind, x, skip):
        """The norm of `x + skip`, and that sum."""
        at = f"/model/layers.{layer}/{kind}_layernorm"
        gain = self.normal(f"{at[1:].replace('/', '.')}.weight", [self.shape.width], 0.1, mean=1)
        outputs = [f"{at}/output_0"]
        if skip is None:
            op, more = "SimplifiedLayerNormalization", {"axis": -1, "stash_type": 1}
            return self.node(op, f"{at}/LayerNorm", [x, gain], outputs, epsilon=EPSILON, **more), x
        if layer < self.shape.layers:
            outputs += ["", "", f"{at}/output_3"]
        op = "SkipSimplifiedLayerNormalization"
        self.node(op, f"{at}/SkipLayerNorm", [x, skip, gain], outputs, epsilon=EPSILON)
        return outputs[0], outputs[-1]

    def attention(self, layer, x, shared):
        at, shape = f"/model/layers.{layer}/attn", self.shape
        columns = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        packed = self.product(f"{at}/qkv_proj", x, shape.width, columns)
        past = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        present = [f"present.{layer}.{kind}" for kind in ("key", "value")]
        mixed = self.node(
            "GroupQueryAttention",
            f"{at}/GroupQueryAttention",
            [packed, "", "", *past, *shared, "", "", ""],
            [f"{at}/GroupQueryAttention/output_0", *present],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self.product(f"{at}/o_proj", mixed, shape.width, shape.width)

    def mlp(self, layer, x):
        at, width, inner = f"/model/layers.{layer}/mlp", self.shape.width, self.shape.inner
        gate = self.product(f"{at}/gate_proj", x, width, inner)
        up = self.product(f"{at}/up_proj", x, width, inner)
        sigmoid = self.node("Sigmoid", f"{at}/act_fn/Sigmoid", [gate])
        gate = self.node("Mul", f"{at}/act_fn/Mul", [gate, sigmoid])
        gated = self.node("Mul", f"{at}/Mul", [gate, up])
        return self.product(f"{at}/down_proj", gated, inner, width)

    def logits(self, x):
        """Writes the head, and gives the type of its result."""
        sizes = self.shape.width, self.shape.words
        if self.element != TensorProto.BFLOAT16:
            self.product("/lm_head", x, *sizes, output="logits")
            return self.element
        narrow = self.product("/lm_head", x, *sizes)
        self.node("Cast", "/lm_head/Cast", [narrow], ["logits"], to=TensorProto.FLOAT)
        return TensorProto.FLOAT

    def caches(self, prefix, length):
        dims = ["batch_size", self.shape.kv_heads, length, "kv_cache_dim"]
        return [
            helper.make_tensor_value_info(f"{prefix}.{layer}.{kind}", self.element, dims)
            for kind in ("key", "value")
            for layer in range(self.shape.layers)
        ]

    def graph(self):
        shape, declare = self.shape, helper.make_tensor_value_info
        shared = [*self.lengths(), *self.rotations()]
        table = self.normal("model.embed_tokens.weight", [shape.words, shape.width], 1)
        x, skip = self.node("Gather", "/model/embed_tokens/Gather", [table, "input_ids"]), None
        for layer in range(shape.layers):
            normed, x = self.norm(layer, "input", x, skip)
            normed, x = self.norm(layer, "post_attention", x, self.attention(layer, normed, shared))
            skip = self.mlp(layer, normed)
        element = self.logits(self.norm(shape.layers, "final_norm", x, skip)[0])
        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            declare("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
            *self.caches("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            declare("logits", element, ["batch_size", "sequence_length", shape.words]),
            *self.caches("present", "total_sequence_length"),
        ]
        return helper.make_graph(self.nodes, "main_graph", inputs, outputs, self.weights)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--dtype", choices=TYPES, default="float32")
    parser.add_argument("--unquantized", action="store_true")
    for field in dataclasses.fields(Shape):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    options = vars(parser.parse_args())
    folder, dtype, unquantized = map(options.pop, ("folder", "dtype", "unquantized"))
    print(write(folder, Shape(**options), dtype, not unquantized))


if __name__ == "__main__":
    main()
