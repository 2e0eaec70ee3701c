"""PyTorch networks with random weights, which the benchmark exports without any download."""

import torch
import transformers
from torch import nn


def conv_block(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def classifier(layers, features):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))


def resnet50(groups=1, width=64):
    layers, channels = [conv_block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        inner, outer = width << stage, 256 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            body = nn.Sequential(
                conv_block(channels, inner),
                conv_block(inner, inner, 3, stride, groups),
                conv_block(inner, outer, activation=nn.Identity),
            )
            shortcut = None if block else conv_block(channels, outer, 1, stride, 1, nn.Identity)
            layers, channels = [*layers, Residual(body, shortcut), nn.ReLU()], outer
    return classifier(layers, channels)


def resnext50():
    return resnet50(groups=32, width=128)


def mobilenet_v2():
    layers, channels = [conv_block(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outer, blocks, stride in stages:
        for block in range(blocks):
            inner = channels * (1 if outer == 16 else 6)
            body = nn.Sequential(
                *[conv_block(channels, inner, activation=nn.ReLU6)] * (inner != channels),
                conv_block(inner, inner, 3, 1 if block else stride, inner, nn.ReLU6),
                conv_block(inner, outer, activation=nn.Identity),
            )
            layers, channels = [*layers, Residual(body) if block else body], outer
    return classifier([*layers, conv_block(channels, 1280, activation=nn.ReLU6)], 1280)


class UNet(nn.Module):
    """Goes up by a transposed convolution, a bilinear resize and a nearest resize in turn."""

    def __init__(self):
        super().__init__()

        def pair(inputs, outputs):
            return nn.Sequential(conv_block(inputs, outputs, 3), conv_block(outputs, outputs, 3))

        self.down = nn.ModuleList(map(pair, [3, 32, 64, 128], [32, 64, 128, 256]))
        self.grow = nn.ModuleList(
            [
                nn.ConvTranspose2d(256, 128, 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Upsample(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList(map(pair, [256, 192, 96], [128, 64, 32]))
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skips = []
        for level, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


def audio():
    """A waveform encoder and decoder with long, dilated and transposed kernels."""

    def dilated(channels):
        convs = (nn.Conv1d(channels, channels, 11, 1, 5 * d, d) for d in (1, 3, 5))
        return [Residual(nn.Sequential(nn.LeakyReLU(0.1), conv)) for conv in convs]

    return nn.Sequential(
        nn.Conv1d(1, 64, 251, 8, 125),
        *dilated(64),
        nn.Conv1d(64, 128, 41, 4, 20),
        *dilated(128),
        nn.ConvTranspose1d(128, 64, 16, 8, 4),
        nn.Conv1d(64, 1, 7, padding=3),
    )


class First(nn.Module):
    """The first output of a module that has several."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


def lstm():
    return First(nn.LSTM(128, 256, num_layers=2, batch_first=True))


def mlp():
    return nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    )


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    config = transformers.BertConfig(num_hidden_layers=6, **sizes)
    return First(transformers.BertModel(config, add_pooling_layer=False))


def dinov2_small():
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6)
    return First(transformers.Dinov2Model(config))


def whisper_tiny_encoder():
    return First(transformers.WhisperModel(transformers.WhisperConfig()).encoder)


def build(name):
    """The network in inference mode. Its biases differ, or the exporter would merge them."""
    torch.manual_seed(0)
    network = globals()[name]().eval()
    for tensor in network.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    return network


def on_device(work, device):
    """A workload's network and input."""
    return build(work.model).to(device), torch.tensor(work.feeds["sample"], device=device)


def finished(tensors):
    if tensors[0].is_cuda:
        torch.cuda.synchronize()
    return tensors
