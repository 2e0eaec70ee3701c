"""The network and the data of transfer_learning.py: ResNet-18 with its batch norms, and digits."""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from transformers import ResNetForImageClassification

REPOSITORY, REVISION = "microsoft/resnet-18", "65a5785d9156231087c481e0c7dd33a5ff6f7e3e"

pixels, labels = load_digits(n_class=3, return_X_y=True)
images = np.kron(pixels.reshape(-1, 1, 8, 8) / 8 - 1, np.ones((3, 4, 4))).astype(np.float32)
BATCHES = [(images[i : i + 16], labels[i : i + 16]) for i in range(0, 480, 16)]
UNSEEN = images[480:]


def exported():
    path = Path("resnet18.onnx")
    if not path.exists():
        torch.onnx.export(
            ResNetForImageClassification.from_pretrained(REPOSITORY, revision=REVISION).eval(),
            (torch.zeros(2, 3, 64, 64),),
            path,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            optimize=False,  # Otherwise the batch norms are folded into the convolutions.
            external_data=False,
            verbose=False,
        )
    return path


def report(logits, model):
    """Compares onnxruntime's logits for the unseen images with their labels, and with a model."""
    print(f"accuracy in onnxruntime: {(logits.argmax(1) == labels[480:]).mean():.2f}")
    print(f"largest difference from JAX: {abs(logits - model(UNSEEN)).max():.1e}")
