"""A LoRA step beside PyTorch, and `remat=True`. `--models` names float exports of SmolLM2."""

import re
from functools import partial

import jax
import numpy as np
import optax
import torch
import transformers

import onnx2jax
from benchmarks import published, report
from benchmarks.workloads import exported, floats, prompts
from onnx2jax.tools import timing

OPTIMIZER = optax.adam(1e-4)


def next_token_loss(params, model, feeds):
    logits, ids = model.apply(params, feeds)[0], feeds["input_ids"]
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()


def square_loss(params, model, feeds):
    return (model.apply(params, feeds) ** 2).mean()


@jax.jit
def step(model, state, feeds):
    gradient = jax.grad(next_token_loss)(model.params, model, feeds)
    changes, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(model.params, changes), state, gradient


def adapted_in_both(path):
    """The model, PyTorch's, and its adapters under our names. All layers' products are adapted."""
    folder = published.hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    network, model, layers = network.requires_grad_(False), onnx2jax.convert(path), {}
    for name, layer in network.named_modules():
        node = re.sub(r"\.(?!\d)", "/", name)
        if name.endswith("_proj"):
            layers |= dict.fromkeys(model.find(f"*{node}/MatMul").weights, layer)
    model = model.with_lora(list(layers), rank=8, rng=jax.random.key(0))
    params = {name: x + floats(*x.shape) / 100 for name, x in model.params.items()}
    theirs = {n: torch.tensor(np.array(x)).requires_grad_() for n, x in params.items()}
    for name, layer in layers.items():
        a, b = theirs[f"{name}.lora_A"], theirs[f"{name}.lora_B"]
        layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
    return model.with_params(params), network, theirs


def race_lora(path, args):
    model, network, adapters = adapted_in_both(path)
    optimizer = torch.optim.Adam(adapters.values(), 1e-4)
    feeds = prompts(model, 4, 128)
    ids = torch.tensor(feeds["input_ids"])

    def theirs():
        optimizer.zero_grad()
        network(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return [x.grad for x in adapters.values()]

    ours = partial(step, model, OPTIMIZER.init(model.params), jax.device_put(feeds))
    first = timing.seconds(ours)
    gradient = ours()[2]
    got = np.concatenate([np.ravel(gradient[name]) for name in adapters])
    want = np.concatenate([x.cpu().numpy().ravel() for x in theirs()])
    report.agree(path, got, want, 1e-3)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    name = f"lora_4x128 {path.parent.name}"
    report.race(name, ours, {"PyTorch": theirs}, args.seconds, f"{first:.1f}", f"{error:.0e}")


def race_remat(name, path, loss, feeds_of, seconds):
    calls, scratch = {}, {}
    for remat in (False, True):
        model = onnx2jax.convert(path, remat=remat)
        inputs = model.params, model, jax.device_put(feeds_of(model))
        compiled = jax.jit(jax.grad(loss)).lower(*inputs).compile()
        calls[remat] = partial(compiled, *inputs)
        scratch[remat] = compiled.memory_analysis().temp_size_in_bytes
    got, want = (np.concatenate([*map(np.ravel, calls[r]().values())]) for r in (True, False))
    report.agree(name, got, want, 1e-4)
    times = timing.medians(calls, seconds)
    sizes = (f"{x / 1e6:,.0f}" for x in scratch.values())
    ratios = (f"{x[True] / x[False]:.2f}" for x in (scratch, times))
    report.row(name, *sizes, *ratios)


def run(args):
    report.race_header(["PyTorch"], "First call, s", "Gradients' distance")
    for path in args.models if args.selects("lora") else ():
        race_lora(path, args)

    print()
    report.header("Gradient", "Scratch, MB", "With remat, MB", "Ratio", "Ratio of times")
    work = exported("dinov2_small", floats(8, 3, 224, 224))
    if args.selects("remat dinov2_small"):
        race_remat("dinov2_small_8", work.file(), square_loss, lambda _: work.feeds, args.seconds)
    for path in args.models if args.selects("remat smollm2") else ():
        name, feeds = f"smollm2_4x512 {path.parent.name}", partial(prompts, batch=4, length=512)
        race_remat(name, path, next_token_loss, feeds, args.seconds)
