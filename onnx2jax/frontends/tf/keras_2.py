"""Mends or refuses the layers that Keras 3 loads with another meaning than they were saved with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx2jax.errors import ModelError

ADVICE = "load it with tf_keras.models.load_model, and convert that model"

_PASS_MASKS_OTHERWISE = (
    *("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"),
    *("Normalization", "Rescaling", "TimeDistributed"),
)


class Description(NamedTuple):
    """What a Keras file says about itself."""

    version: str
    backend: str
    config: Any

    @property
    def is_old(self) -> bool:
        return self.version.startswith(("1.", "2."))


def check_axes(config: Any) -> None:
    """Refuses a layer with several axes, which Keras 3 does not read from an .h5 file."""
    for kind, settings in _described_layers(config):
        if isinstance(axes := settings.get("axis"), dict):  # Keras stores a tuple as a dict.
            axes = axes.get("items")
        if isinstance(axes, list) and len(axes) > 1:
            raise ModelError(
                f"Keras 3 ignores the axes {axes} of the {kind} layer in an .h5 file. Convert the "
                f"model as it is in memory, or as tf_keras loads it"
            )


def restore_meaning(keras: Any, model: Any, description: Description) -> None:
    """Makes a model that Keras 3 loaded from a file of Keras 2 compute what it did in Keras 2."""
    for kind, settings in _described_layers(description.config):
        if "Conv" in kind and description.backend == "theano":
            raise ModelError("Theano's convolutions are flipped; save the model with TensorFlow")
        if kind in ("GRU", "GRUCell") and "reset_after" not in settings:
            raise ModelError(f"Keras 3 gives this old GRU another reset gate; {ADVICE}")

    def hard_sigmoid(x: Any) -> Any:
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    for layer in _layers(keras, model):
        for name, value in list(vars(layer).items()):
            if value is keras.activations.hard_sigmoid:
                setattr(layer, name, hard_sigmoid)
        for inner in _layers(keras, layer) if _is_masked(keras, layer) else ():
            if type(inner).__name__ in _PASS_MASKS_OTHERWISE:
                raise ModelError(
                    f"this file is from Keras 2, and Keras 3 treats the mask at its layer "
                    f"'{inner.name}' differently; {ADVICE}"
                )


def _described_layers(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(config, dict) and isinstance(config.get("config"), dict):
        yield str(config.get("class_name")), config["config"]
    if isinstance(config, dict | list):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _described_layers(part)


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


def _is_masked(keras: Any, layer: Any) -> bool:
    inputs = keras.tree.flatten(getattr(layer, "input", None))
    return any(getattr(x, "_keras_mask", None) is not None for x in inputs)
