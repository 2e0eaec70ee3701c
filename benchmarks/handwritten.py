"""Networks as one would write them directly in JAX.

Those with float weights take `weight(*shape)`, which gives their next weight, and the input.
"""

import jax
import jax.numpy as jnp
from jax import lax

RANK = 8
"""That of the adapters."""


def with_weights(network, x):
    """The network as a function of a list of weights and the input, and the types of that list."""
    types = []

    def record(*shape):
        types.append(jax.ShapeDtypeStruct(shape, jnp.float32))
        return jnp.zeros(shape)

    def function(weights, x):
        remaining = iter(weights)
        return network(lambda *shape: next(remaining), x)

    jax.eval_shape(lambda x: network(record, x), x)
    return function, types


def resnet50(weight, x):
    def conv(x, features, size=1, stride=1):
        kernel, padding = weight(size, size, x.shape[-1], features), [(size // 2,) * 2] * 2
        layout = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, kernel, [stride] * 2, padding, dimension_numbers=layout)
        return y + weight(features)

    x = jax.nn.relu(conv(x.transpose(0, 2, 3, 1), 64, 7, 2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = jax.nn.relu(conv(jax.nn.relu(conv(x, 64 << stage)), 64 << stage, 3, stride))
            x = jax.nn.relu(
                conv(y, 256 << stage) + (x if block else conv(x, 256 << stage, 1, stride))
            )
    return x.mean((1, 2)) @ weight(2048, 1000) + weight(1000)


def minilm(weight, feeds):
    def dense(x, features):
        return x @ weight(x.shape[-1], features) + weight(features)

    def norm(x):
        return jax.nn.standardize(x, epsilon=1e-12) * weight(384) + weight(384)

    ids, allowed = feeds["input_ids"], feeds["attention_mask"][:, None, None] > 0
    x = weight(30522, 384)[ids] + weight(2, 384)[feeds["token_type_ids"]]
    x = norm(x + weight(512, 384)[: ids.shape[1]])
    for _ in range(6):
        q, k, v = (dense(x, 384).reshape(*ids.shape, 12, 32) for _ in range(3))
        x = norm(
            x + dense(jax.nn.dot_product_attention(q, k, v, mask=allowed).reshape(x.shape), 384)
        )
        x = norm(x + dense(jax.nn.gelu(dense(x, 1536), approximate=False), 384))
    return x


def smollm2(weight, feeds, adapted=False):
    """The logits, and the keys and values for a cache."""

    def dense(x, features):
        y = x @ weight(x.shape[-1], features)
        return y + x @ weight(x.shape[-1], RANK) @ weight(RANK, features) if adapted else y

    def norm(x):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight(576)

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    ids, allowed = feeds["input_ids"], feeds["attention_mask"][:, None, None] > 0
    angles = jnp.arange(ids.shape[1])[:, None, None] * 1e5 ** -(jnp.arange(32) / 32)
    cos, sin, table, cache = jnp.cos(angles), jnp.sin(angles), weight(49152, 576), []
    x = table[ids]
    for _ in range(30):
        h = norm(x)
        q, k, v = (dense(h, 64 * n).reshape(*ids.shape, n, 64) for n in (9, 3, 3))
        cache += [k := rotated(k), v]
        mixed = jax.nn.dot_product_attention(rotated(q), k, v, mask=allowed, is_causal=True)
        x += dense(mixed.reshape(x.shape), 576)
        h = norm(x)
        x += dense(jax.nn.silu(dense(h, 1536)) * dense(h, 1536), 576)
    return norm(x) @ table.T, *(part.swapaxes(1, 2) for part in cache)


def experts(weights, feeds, chosen):
    """One token through gated experts, whose bytes hold two codes, in blocks of 32."""
    best, places = lax.top_k(feeds["logits"][0].astype(jnp.float32), chosen)

    def dense(x, layer):
        data, scales = weights[f"w{layer}"][places], weights[f"s{layer}"][places]
        data, x = data.reshape(*scales.shape, 16), x.reshape(chosen, 1, -1, 16, 2)
        low, high = ((codes.astype(x.dtype) - 8) for codes in (data & 15, data >> 4))
        return ((low * x[..., 0] + high * x[..., 1]) * scales[..., None]).sum((2, 3))

    y = dense(jnp.repeat(feeds["x"], chosen, 0), 1)
    return jax.nn.softmax(best) @ dense(jax.nn.silu(y[:, ::2]) * y[:, 1::2], 2)
