"""Exports PyTorch modules. Importing this skips the test module where PyTorch is missing."""

import warnings

import pytest

from tests.helpers.extras import import_or_skip

torch = import_or_skip("torch")
transformers = import_or_skip("transformers")
import_or_skip("onnxscript")

both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Call(torch.nn.Module):
    """A module with a plain signature: `function(module, *tensors)` gives tensors."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def randomised(build, *args):
    """A seeded module with no weight left at 0 or 1, where it could hide a fault."""
    torch.manual_seed(0)
    module = build(*args).eval()
    for x in module.state_dict().values():
        if x.is_floating_point():
            x += 0.05 * torch.randn_like(x)
    return module


def export(module, feeds, folder, *, dynamo, free=None, keep_weights=False):
    """Writes an ONNX file. `free` maps inputs to `{axis: name}`, and is each batch by default.

    With `keep_weights`, the exporter folds nothing, so each weight keeps its name and its value.
    """
    free = {name: {0: "batch"} for name in feeds} if free is None else free
    if dynamo:
        axes = [dict.fromkeys(free.get(name, ()), torch.export.Dim.DYNAMIC) for name in feeds]
        options = {"dynamic_shapes": (tuple(axes),), "optimize": not keep_weights}
    else:
        options = {"dynamic_axes": free, "do_constant_folding": not keep_weights}
    path, inputs = folder / "model.onnx", tuple(map(torch.tensor, feeds.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            inputs,
            path,
            input_names=list(feeds),
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return path
