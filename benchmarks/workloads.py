"""The models and inputs that the benchmark times."""

import warnings
from dataclasses import dataclass, field

import numpy as np

from benchmarks import published


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def integers(high, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(1, high, shape).astype(dtype)


def tokens(*shape):
    ids = integers(30000, *shape)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def prompts(model, batch, length, head_size=64):
    """The inputs of a language model whose cache is empty."""
    ids = integers(5000, batch, length)
    known = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    known["position_ids"] = ids * 0 + np.arange(length)
    return {
        x.name: known[x.name] if x.name in known else floats(batch, x.shape[1], 0, head_size)
        for x in model.inputs
    }


@dataclass(frozen=True)
class Workload:
    model: str  # A name from `published`, or a function of `networks`.
    feeds: dict = field(repr=False)
    in_mean: bool = True
    tolerance: float = 1e-3
    is_random: bool = False
    # Rounding to 8 bits is chaotic: onnxruntime's own results move by a tenth with its settings.
    # So a quantised model must instead be as near to this float original as onnxruntime's is.
    original: str | None = None
    # PyTorch's exporter folds batch norms away. For training they stay, as they do in PyTorch.
    folded: bool = True

    @property
    def is_published(self):
        return "sample" not in self.feeds and self.model in published.HUB | published.WHEELS

    def file(self):
        if self.is_published:
            return published.download(self.model)
        (x,) = self.feeds.values()
        size = "x".join(map(str, x.shape))
        path = published.CACHE / f"{self.model}-{size}{'' if self.folded else '-unfolded'}.onnx"
        if not path.exists():
            _export(self.model, x, path, self.folded)
        return path


def _export(name, x, path, folded):
    import torch

    from benchmarks import networks

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            networks.build(name),
            (torch.tensor(x),),
            partial,
            input_names=["sample"],
            dynamo=False,
            do_constant_folding=folded,
        )
    partial.replace(path)


def exported(name, x, **options):
    return Workload(name, {"sample": x}, **options)


CALLS = {
    "minilm_1x32": Workload("minilm", tokens(1, 32)),
    "minilm_8x128": Workload("minilm", tokens(8, 128)),
    "magika": Workload("magika", {"bytes": integers(256, 1, 2048, dtype=np.int32)}),
    "ocr_cls": Workload("ocr_cls", {"x": floats(1, 3, 48, 192)}),
    "ocr_rec": Workload("ocr_rec", {"x": floats(1, 3, 48, 320)}),
    "resnet50_1": exported("resnet50", floats(1, 3, 224, 224)),
    "resnet50_8": exported("resnet50", floats(8, 3, 224, 224)),
    "mobilenet_v2": exported("mobilenet_v2", floats(1, 3, 224, 224)),
    "unet": exported("UNet", floats(1, 3, 128, 128)),
    "audio": exported("audio", floats(1, 1, 32000)),
    "dinov2_small": exported("dinov2_small", floats(1, 3, 224, 224)),
    "whisper_encoder": exported("whisper_tiny_encoder", floats(1, 80, 3000)),
    "lstm": exported("lstm", floats(8, 100, 128)),
    "minilm_int8": Workload("minilm_int8", tokens(8, 128), in_mean=False, original="minilm"),
    "mlp": exported("mlp", floats(1, 32), in_mean=False),
    "silero_vad": Workload(
        "silero_vad",
        {"input": floats(1, 576) / 10, "state": floats(2, 1, 128) / 10, "sr": np.array(16000)},
        in_mean=False,
    ),
    "piper": Workload(
        "piper",
        {
            "input": integers(100, 1, 60),
            "input_lengths": np.array([60]),
            "scales": np.float32([0, 1, 0]),
        },
        in_mean=False,
        tolerance=5e-3,
        is_random=True,
    ),
}

GRADIENTS = {
    "resnet50_8": exported("resnet50", floats(8, 3, 224, 224), folded=False),
    "mobilenet_v2_8": exported("mobilenet_v2", floats(8, 3, 224, 224), folded=False),
    "resnext50_4": exported("resnext50", floats(4, 3, 224, 224), folded=False),
    "minilm_8x128": exported("minilm", integers(30000, 8, 128), folded=False),
}
