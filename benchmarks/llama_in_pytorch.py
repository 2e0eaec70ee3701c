"""Reads a float16 file of `benchmarks.llama` into transformers' own Llama."""

import onnx
import torch
import transformers

from benchmarks import llama


def load(path, shape, device):
    config = transformers.LlamaConfig(
        vocab_size=shape.words,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.positions,
        rms_norm_eps=llama.EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": llama.THETA},
        eos_token_id=None,
    )
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    stored = {x.name: x for x in onnx.load(path, load_external_data=False).graph.initializer}

    def read(name):
        proto = stored.pop(name)
        return torch.tensor(onnx.numpy_helper.to_array(proto, str(path.parent)), device=device)

    def matrix(name):
        if (key := f"{name}.MatMul.weight") in stored:
            return read(key).T
        pairs = read(f"{key}_Q4")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2).half()
        return ((codes - 8) * read(f"{key}_scales")[..., None]).flatten(1)

    def store(module, weight):
        module.weight.data.copy_(weight)

    store(network.model.embed_tokens, read("model.embed_tokens.weight"))
    store(network.model.norm, read(f"model.layers.{shape.layers}.final_norm_layernorm.weight"))
    store(network.lm_head, matrix("lm_head"))
    for index, layer in enumerate(network.model.layers):
        at, attention = f"model.layers.{index}", layer.self_attn
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        joined = matrix(f"{at}.attn.qkv_proj").split([part.out_features for part in parts])
        for part, weight in zip(parts, joined, strict=True):
            store(part, weight)
        store(attention.o_proj, matrix(f"{at}.attn.o_proj"))
        for name in ("gate_proj", "up_proj", "down_proj"):
            store(getattr(layer.mlp, name), matrix(f"{at}.mlp.{name}"))
        for name in ("input_layernorm", "post_attention_layernorm"):
            store(getattr(layer, name), read(f"{at}.{name}.weight"))
    return network.eval()
