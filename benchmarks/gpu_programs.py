"""What XLA compiles for an H100: the bytes that its kernels move, their number, and its scratch.

It needs `jax[cuda13]`, and without a GPU `JAX_PLATFORMS=cpu`.
`--models` names float exports of SmolLM2-135M.
"""

import tempfile
from functools import partial

import jax
import numpy as np
from onnx import helper, numpy_helper

import onnx2jax
from benchmarks import h100, handwritten, llama, report
from benchmarks.traffic import traffic
from benchmarks.workloads import CALLS, prompts

EXPERTS, CHOSEN, WIDTH = 32, 4, 2880
"""The sizes of gpt-oss-20b."""


def run(args):
    report.header("One token", "Moved, MB", "The least, MB", "Ratio", "Kernels")
    if args.selects("llama"):
        llama_tokens(llama.LLAMA_3_8B)
    if args.selects("experts"):
        ours, by_hand, least = token_of_experts()
        name = f"{CHOSEN} of {EXPERTS} experts, int4"
        beside_the_least(name, *traffic(h100.compiled(*ours), CHOSEN), least)

    print()
    report.header("Program", "Moved, MB", "Ratio", "Kernels", "By hand", "Scratch, MB", "Ratio")
    if args.selects("experts"):
        compare(name, ours, by_hand)
    resnet, minilm = CALLS["resnet50_8"], CALLS["minilm_8x128"]
    networks = [
        ("resnet50_8", resnet.file, resnet.feeds["sample"], handwritten.resnet50),
        ("minilm_8x128", minilm.file, minilm.feeds, handwritten.minilm),
        *((f"{p.parent.name}_4x512", p.resolve, None, handwritten.smollm2) for p in args.models),
    ]
    for name, file, x, network in networks:
        if args.selects(name):
            model = onnx2jax.convert(file())
            x = prompts(model, 4, 512) if x is None else x
            theirs, weights = handwritten.with_weights(network, x)
            frozen = jax.eval_shape(onnx2jax.Model.frozen, model)
            compare(name, (lambda f, x: f(x), frozen, x), (theirs, weights, x))
            ours = partial(gradient, model.apply), model.params, x
            compare(f"{name}, gradient", ours, (partial(gradient, theirs), weights, x))
            if network is handwritten.smollm2:
                compare(f"{name}, LoRA", lora_gradient(model, x), lora_by_hand(x))


def size_of(arrays):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def beside_the_least(name, moved, kernels, least):
    report.row(name, f"{moved / 1e6:,.0f}", f"{least / 1e6:,.0f}", f"{moved / least:.2f}", kernels)


def llama_tokens(shape):
    """A step of `generate` must read the cache, and all weights that are no tables."""
    with tempfile.TemporaryDirectory() as folder:
        model = onnx2jax.convert(llama.write(folder, shape, "float16"))
    weights = size_of([x for name, x in model.buffers.items() if "MatMul" in name])
    for length in (128, 8192):
        lm = jax.eval_shape(partial(onnx2jax.Decoder, max_length=length), model)
        cache = jax.eval_shape(onnx2jax.Decoder.cache, lm)
        prompt = np.zeros((1, length - 9), np.int32)
        program = h100.compiled(lambda lm, prompt: lm.generate(prompt, 9), lm, prompt)
        step = np.subtract(traffic(program, trips=1), traffic(program, trips=0)).astype(int)
        beside_the_least(f"Llama 8B, int4, {length} cached", *step, weights + size_of(cache))


def token_of_experts():
    """Our call and the one by hand, and the bytes of the weights that they need."""
    weights = {}
    for layer, rows in (("1", 2 * WIDTH), ("2", WIDTH)):
        weights[f"w{layer}"] = np.zeros((EXPERTS, rows, WIDTH // 2), np.uint8)
        weights[f"s{layer}"] = np.ones((EXPERTS, rows, WIDTH // 32), np.float16)
    how = {"k": CHOSEN, "block_size": 32, "activation_type": "swiglu", "swiglu_fusion": 1}
    inputs = ["x", "logits", "w1", "s1", "", "w2", "s2"]
    node = helper.make_node("QMoE", inputs, ["y"], domain="com.microsoft", **how)
    feeds = {"x": np.zeros((1, WIDTH), np.float16), "logits": np.zeros((1, EXPERTS), np.float16)}
    declared = [helper.make_empty_tensor_value_info(name) for name in (*feeds, "y")]
    stored = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph([node], "experts", declared[:2], declared[2:], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = onnx2jax.convert(helper.make_model(graph, opset_imports=opsets))
    ours = lambda f, x: f(x), jax.eval_shape(onnx2jax.Model.frozen, model), feeds
    by_hand = partial(handwritten.experts, chosen=CHOSEN), weights, feeds
    return ours, by_hand, size_of(weights) * CHOSEN / EXPERTS


def gradient(function, weights, x):
    return jax.grad(lambda w: (jax.tree.leaves(function(w, x))[0] ** 2).mean())(weights)


def lora_gradient(model, x):
    adapted = model.with_lora(
        model.find("*_proj/MatMul*").weights, rank=handwritten.RANK, rng=jax.random.key(0)
    )
    return lambda model, x: gradient(model.apply, model.params, x), adapted, x


def lora_by_hand(x):
    network, weights = handwritten.with_weights(partial(handwritten.smollm2, adapted=True), x)
    adapters = {i: w for i, w in enumerate(weights) if handwritten.RANK in w.shape}

    def call(weights, adapters, x):
        return network([adapters.get(i, w) for i, w in enumerate(weights)], x)

    return lambda weights, *args: gradient(partial(call, weights), *args), weights, adapters, x


def compare(name, *calls):
    programs = [h100.compiled(*call) for call in calls]
    moved, kernels = zip(*map(traffic, programs), strict=True)
    scratch = [program.memory_analysis().temp_size_in_bytes for program in programs]
    cells = [(f"{ours / 1e6:,.0f}", f"{ours / theirs:.2f}") for ours, theirs in (moved, scratch)]
    report.row(name, *cells[0], *kernels, *cells[1])
