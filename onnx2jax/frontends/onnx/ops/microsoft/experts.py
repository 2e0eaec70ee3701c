"""onnxruntime's mixtures of experts, in which each token passes through a few of many networks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.onnx.choices import check_choice, chosen
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.numerics.elementwise import clamp, gelu, relu, widened
from onnx2jax.numerics.experts import Product, routed
from onnx2jax.numerics.indices.ranking import top_k
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.quantized import row_formats

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "relu2": lambda x: jnp.square(relu(x)),
    "gelu": partial(gelu, approximate=True),
    "geglu": partial(gelu, approximate=True),
    "silu": jax.nn.silu,
    "swiglu": jax.nn.silu,
    "identity": jnp.positive,
}

JITTER = 0.01
"""The sparse mixer weighs an expert against the experts within twice this share of its logit."""


class _Layer(NamedTuple):
    """A dense layer of each expert. All arrays have the experts on their first axis."""

    product: Product
    weights: tuple[Array, ...]
    bias: Array | None = None
    scale: Array | None = None

    def __call__(self, x: Array, experts: Array) -> Array:
        y = routed(self.product, experts, x, *self.weights)
        if self.scale is not None:
            y *= jnp.take(self.scale, experts, 0, mode="clip")[..., None]
        return y if self.bias is None else y + jnp.take(self.bias, experts, 0, mode="clip")


# Both operators are `typed`, or the float16 weights of all experts would be widened in each call.
@microsoft("MoE", product=True, typed=True)
def mixture_of_experts(
    x: Array,
    logits: Array,
    w1: Array,
    b1: Array | None,
    w2: Array,
    b2: Array | None = None,
    w3: Array | None = None,
    b3: Array | None = None,
    **attributes: Any,
) -> Array:
    def layer(w: Array | None, bias: Array | None, width: int) -> _Layer | None:
        if w is None:
            return None
        # Early files state the two axes in the other order, but store the same rows.
        return _Layer(row_formats.floats, (w.reshape(len(w), -1, width),), bias)

    hidden = x.shape[-1]
    inner = w2.size // len(w2) // hidden
    layers = layer(w1, b1, hidden), layer(w2, b2, inner), layer(w3, b3, hidden)
    return _mixture(x, logits, None, *layers, **attributes)


@preparation
def _codes(w: Array, *, quant_type: str = "int") -> Any:
    return row_formats.Bytes(w, w.shape) if quant_type == "int" and w.ndim == 3 else w


@microsoft(
    "QMoE",
    buffers=["w1", "w2", "w3", "s1", "s2", "s3", "z1", "z2", "z3", "global1", "global2"],
    learnt=["b1", "b2", "b3"],
    prepare=dict.fromkeys(["w1", "w2", "w3"], _codes),
    product=True,
    typed=True,
)
def quantized_mixture_of_experts(
    x: Array,
    logits: Array,
    w1: Array,
    s1: Array | None,
    b1: Array | None,
    w2: Array,
    s2: Array | None = None,
    b2: Array | None = None,
    w3: Array | None = None,
    s3: Array | None = None,
    b3: Array | None = None,
    z1: Array | None = None,
    z2: Array | None = None,
    z3: Array | None = None,
    shares: Array | None = None,
    global1: Array | None = None,
    global2: Array | None = None,
    *,
    accuracy_level: int = 0,  # It allows a less exact product, and does not ask for one.
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Array:
    check_choice("quant_type", quant_type, ("int", "fp4", "nvfp4", "fp8"))
    if quant_type == "int" and weights_prepacked == 1:
        raise ValueError("its weights are laid out for one GPU kernel; export for a CPU")

    def layer(w: Any, scales: Any, bias: Any, zeros: Any, overall: Any, bits: int) -> _Layer | None:
        if w is None:
            return None
        w = _codes(w, quant_type=quant_type)
        if quant_type == "int":
            return _integer_layer(w, scales, bias, zeros, bits or expert_weight_bits, block_size)
        if quant_type == "fp8" and block_size <= 0:
            block, scales, overall = w.shape[1:], overall[:, None, None], None
        elif quant_type == "fp8":
            block, overall = (block_size, block_size), None
        else:
            block = 1, 32 if quant_type == "fp4" else 16
        is_transposed = quant_type != "fp8"
        if quant_type == "nvfp4" and weights_prepacked == 1:
            w, is_transposed = w.reshape(*scales.shape[:2], -1), False
        return _Layer(row_formats.SmallFloats(block, is_transposed), (scales, w), bias, overall)

    layers = (
        layer(w1, s1, b1, z1, global1, fc1_expert_weight_bits),
        layer(w2, s2, b2, z2, global2, fc2_expert_weight_bits),
        layer(w3, s3, b3, z3, None, fc3_expert_weight_bits),
    )
    if shares is None:  # onnxruntime's kernel for CPUs takes its softmax over the chosen experts.
        attributes["normalize_routing_weights"] = 1
    return _mixture(x, logits, shares, *layers, **attributes)


def _integer_layer(
    w: Any, scales: Array | None, bias: Array | None, zeros: Array | None, bits: int, block: int
) -> _Layer:
    check_choice("expert_weight_bits", bits, (2, 3, 4, 8))
    if scales is None or len(w.shape) != 3 or scales.shape[:2] != w.shape[:2]:
        raise ValueError(
            "each row of the weights needs scales; if they are prepacked, export for a CPU"
        )
    scales = scales if scales.ndim == 3 else scales[..., None]
    blocks, width = scales.shape[2], w.shape[2] * 8 // bits
    if width % blocks or (blocks > 1 and block > 0 and blocks * block != width):
        raise ValueError(f"{width} codes are not {blocks} blocks of {block}")
    weights = (scales, w.data) if zeros is None else (scales, w.data, zeros)
    return _Layer(row_formats.Integers(bits), weights, bias)


def _mixture(
    x: Array,
    logits: Array,
    shares: Array | None,
    first: Any,
    second: Any,
    third: _Layer | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = float("inf"),
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Array:
    activation = chosen("activation_type", activation_type, _ACTIVATIONS)
    check_choice("swiglu_fusion", swiglu_fusion, (0, 1, 2))
    count = logits.shape[-1]
    if any(len(w) != count for w in jax.tree.leaves([f[1:] for f in (first, second, third) if f])):
        raise ValueError(f"the router has {count} experts, and so must all the weights")
    if not 1 <= k <= count or (use_sparse_mixer and k != 2):
        raise ValueError(f"k must be from 1 to {count}, and 2 for the sparse mixer")
    logits = widened(logits).reshape(*x.shape[:-1], count)
    if use_sparse_mixer and shares is None:
        experts, weights = _sparse_mixer(logits)
    else:
        experts, weights = _route(logits, shares, k, bool(normalize_routing_weights))

    rows = jnp.broadcast_to(widened(x)[..., None, :], (*experts.shape, x.shape[-1]))
    gate, linear = first(rows, experts), None if third is None else third(rows, experts)
    if activation_type.endswith("glu") and linear is None:
        # Files that predate the attribute, such as gpt-oss's, are interleaved.
        if not (swiglu_fusion or activation_type == "swiglu"):
            raise ValueError(f"{activation_type} needs a third layer, or swiglu_fusion")
        halves = gate[..., ::2], gate[..., 1::2]
        gate, linear = jnp.split(gate, 2, -1) if swiglu_fusion == 2 else halves
    if activation_type == "swiglu" and linear is not None:
        gate = gate if swiglu_limit_after_activation else clamp(gate, None, swiglu_limit)
        gate = gate * jax.nn.sigmoid(activation_alpha * gate)
        gate = clamp(gate, None, swiglu_limit) if swiglu_limit_after_activation else gate
        inner = gate * (clamp(linear, -swiglu_limit, swiglu_limit) + activation_beta)
    else:
        inner = activation(gate) if linear is None else activation(gate) * linear
    return (weights[..., None] * second(inner, experts)).sum(-2).astype(x.dtype)


def _route(logits: Array, shares: Array | None, k: int, normalize: bool) -> tuple[Array, Array]:
    """Each token's experts and their weights. As in onnxruntime, the last of equals is chosen."""
    best, places = top_k(logits[..., ::-1], k)
    experts = logits.shape[-1] - 1 - places
    if shares is None:
        log_total = jax.nn.logsumexp(best if normalize else logits, -1, keepdims=True)
        return experts, jnp.exp(best - log_total)
    weights = jnp.take_along_axis(widened(shares).reshape(logits.shape), experts, -1)
    total = weights.sum(-1, keepdims=True)
    return experts, relu(weights / jnp.where(total == 0, jnp.inf, total) if normalize else weights)


def _sparse_mixer(logits: Array) -> tuple[Array, Array]:
    """Phi-3.5-MoE's routing: the best expert, and then the best of the others."""
    best, experts = top_k(logits, 2)
    peaks, logits = best[..., None], logits[..., None, :]
    is_far = lax.stop_gradient((peaks - logits) / jnp.maximum(abs(logits), peaks)) > 2 * JITTER
    is_best = jnp.arange(logits.shape[-1]) == experts[..., :1, None]
    is_taken = is_best & jnp.array([[False], [True]])
    return experts, 1 / jnp.exp(jnp.where(is_far | is_taken, -jnp.inf, logits - peaks)).sum(-1)
