"""Keeps the meaning of a Keras 2 model that Keras 3 loads.

Keras 3 takes many layers by name, and computes something else. So only those pass that are known
to mean the same, or that `restore_meaning` mends.
"""

from collections.abc import Iterator
from typing import Any


def _kinds(plain: str, of_each_rank: str = "") -> frozenset[str]:
    ranked = (name.format(rank) for name in of_each_rank.split() for rank in (1, 2, 3))
    return frozenset([*plain.split(), *ranked])


_MODELS = _kinds("Functional Model Sequential")
_RECURRENT = _kinds("Bidirectional GRU LSTM RNN SimpleRNN")
_PASS_MASKS = _kinds(
    """Activation ActivityRegularization AlphaDropout BatchNormalization Dense Dropout ELU
    GaussianDropout GaussianNoise InputLayer LayerNormalization LeakyReLU PReLU ReLU
    UnitNormalization""",
    "SpatialDropout{}D",
)
_END_MASKS = _kinds(
    """Embedding Flatten Masking Permute RepeatVector Reshape DepthwiseConv1D DepthwiseConv2D
    SeparableConv1D SeparableConv2D""",
    """AveragePooling{}D Conv{}D Conv{}DTranspose Cropping{}D GlobalAveragePooling{}D
    GlobalMaxPooling{}D MaxPooling{}D UpSampling{}D ZeroPadding{}D""",
)
_ONLY_UNMASKED = _kinds(
    """Add Average Concatenate Dot Maximum Minimum Multiply Subtract GroupNormalization
    Normalization Rescaling Resizing Softmax TimeDistributed GRUCell LSTMCell SimpleRNNCell
    StackedRNNCells""",
    "ConvLSTM{}D",
)
_KNOWN = _RECURRENT | _PASS_MASKS | _END_MASKS | _ONLY_UNMASKED


def check(config: Any, backend: str) -> None:
    """Raises `ValueError` unless a model's config is known to mean the same in Keras 3."""
    _gives_mask(config, False, backend)


def _gives_mask(layer: Any, masked: bool, backend: str) -> bool:
    """Checks a layer whose input may be `masked`, and tells whether its output may be."""
    kind, settings = layer["class_name"], layer["config"]
    if kind in _MODELS:
        return _model_gives_mask(kind, settings, masked, backend)
    name = f"its layer '{settings.get('name')}' ({kind})"
    if kind not in _KNOWN:
        raise ValueError(f"{name} is not known to mean the same in both")
    if "Conv" in kind and backend == "theano":
        raise ValueError("Theano's convolutions are flipped, so save the model with TensorFlow")
    if kind in ("GRU", "GRUCell") and "reset_after" not in settings:
        raise ValueError(f"{name} would get another reset gate")
    parts = [*map(settings.get, ("layer", "backward_layer", "cell")), *settings.get("cells", ())]
    inner_masks = [_gives_mask(part, False, backend) for part in parts if part]
    if any(inner_masks) or (masked and kind in _ONLY_UNMASKED):
        raise ValueError(f"the mask at {name} would be treated differently")
    if kind in _RECURRENT:
        return masked and bool(settings.get("layer", layer)["config"].get("return_sequences"))
    return kind == "Masking" or bool(settings.get("mask_zero")) or (masked and kind in _PASS_MASKS)


def _model_gives_mask(kind: str, settings: Any, masked: bool, backend: str) -> bool:
    if kind == "Sequential":
        for layer in settings if isinstance(settings, list) else settings["layers"]:
            masked = _gives_mask(layer, masked, backend)
        return masked
    givers: set[str] = set()
    count = -1
    while count < len(givers):  # A shared layer may read one that is listed after it.
        count = len(givers)
        for layer in settings["layers"]:
            calls = list(_leaves(layer["inbound_nodes"]))
            fed = any(x in givers for x in calls if isinstance(x, str)) if calls else masked
            if _gives_mask(layer, fed, backend):
                givers.add(layer["name"])
            # Keras 3 overrides `training`, for one.
            given = {k for x in calls if isinstance(x, dict) for k in x if x[k] is not None}
            if given:
                raise ValueError(f"its layer '{layer['name']}' is called with {min(given)}=")
    outputs = settings["output_layers"]
    named = _leaves(list(outputs.values()) if isinstance(outputs, dict) else outputs)
    return any(isinstance(x, dict) or x in givers for x in named)


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list):
        for part in nested:
            yield from _leaves(part)
    else:
        yield nested


def restore_meaning(keras: Any, model: Any) -> None:
    """Makes a model that passed `check`, and that Keras 3 loaded, compute what it did."""

    def hard_sigmoid(x: Any) -> Any:
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    for layer in _layers(keras, model):
        for name, value in list(vars(layer).items()):
            if value is keras.activations.hard_sigmoid:
                setattr(layer, name, hard_sigmoid)
        if type(layer).__name__ in _RECURRENT:
            layer.supports_masking = True  # Otherwise the next layer may get no mask.


def _layers(keras: Any, model: Any) -> list[Any]:
    """The model and all layers inside it, the cells of recurrent layers included."""
    found, pending = {}, [model]
    while pending:
        if isinstance(x := pending.pop(), list | tuple):
            pending += x
        elif isinstance(x, keras.Layer) and id(x) not in found:
            found[id(x)] = x
            pending += vars(x).values()
    return list(found.values())
