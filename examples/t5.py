"""Downloads T5-small, and has PyTorch export it to a folder in optimum's layout.

`optimum-cli export onnx -m google-t5/t5-small t5-small` does that too, with an older transformers.
"""

import sys
import warnings
from pathlib import Path

REPOSITORY, REVISION = "google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"


def exported(folder=Path("t5-small")):
    if not (folder / "model.onnx").exists():
        print(f"Exporting the model to {folder}...", file=sys.stderr)
        with warnings.catch_warnings(action="ignore"):
            export(folder)
    return folder


def export(folder):
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DynamicCache, EncoderDecoderCache

    source = {"pretrained_model_name_or_path": REPOSITORY, "revision": REVISION}
    t5 = AutoModelForSeq2SeqLM.from_pretrained(**source, attn_implementation="eager").eval()
    for part in (t5.config, t5.generation_config, AutoTokenizer.from_pretrained(**source)):
        part.save_pretrained(folder)

    def encode(ids):
        return t5.encoder(ids, attention_mask=torch.zeros(1, 1, 1, 1))[0]

    def step(ids, states, *past):
        own = DynamicCache(zip(past[::2], past[1::2], strict=True))
        masks = dict.fromkeys(["attention_mask", "decoder_attention_mask"], torch.zeros(1, 1, 1, 1))
        cache = EncoderDecoderCache(own, DynamicCache())
        logits = t5(decoder_input_ids=ids, encoder_outputs=[states], cache=cache, **masks).logits
        return logits, *(x for layer in own.layers for x in (layer.keys, layer.values))

    def save(name, function, inputs, outputs):
        """`inputs` has an example of each, and the names of its free axes."""
        module = torch.nn.ModuleDict({"t5": t5}).eval()
        module.forward = function
        examples, axes = zip(*inputs.values(), strict=True)
        names = {"input_names": [*inputs], "output_names": outputs}
        free = dict(zip(inputs, axes, strict=True))
        torch.onnx.export(module, examples, folder / name, dynamo=False, dynamic_axes=free, **names)

    ids, free = torch.ones(1, 3, dtype=torch.long), {0: "batch", 1: "source"}
    save("encoder_model.onnx", encode, {"input_ids": (ids, free)}, ["last_hidden_state"])
    layers = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    inputs = {"input_ids": (ids[:, :1], {0: "batch"}), "encoder_hidden_states": (encode(ids), free)}
    inputs |= {f"past.{x}": (torch.ones(1, 8, 2, 64), {0: "batch", 2: "past"}) for x in layers}
    save("model.onnx", step, inputs, ["logits", *(f"present.{x}" for x in layers)])


if __name__ == "__main__":
    print(exported())
