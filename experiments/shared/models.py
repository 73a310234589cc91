"""The experiments' networks, untrained, and plain calls of them.

Unless it says otherwise, each maps images (batch, 1, 28, 28) to logits (batch, 10). torchvision is
imported only where it is used, as that takes seconds.
"""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from experiments.shared.datasets import Batches, Inputs


def call(model: nn.Module, x: Inputs) -> Tensor:
    """Return the logits for a tensor, or for the mapping that a Hugging Face model takes."""
    return model(**x).logits if isinstance(x, Mapping) else model(x)


@torch.no_grad()
def outputs(model: nn.Module, data: Batches) -> Tensor:
    """Return the logits (examples, classes) of all batches."""
    return torch.cat([call(model, x) for x, _ in data])


def dense(*widths: int, activation: type[nn.Module] = nn.ReLU) -> list[nn.Module]:
    """Return Linear layers from each width to the next, with an activation between any two."""
    layers = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), activation()]
    return layers[:-1]


def mlp(width: int = 512, inputs: int = 784) -> nn.Module:
    """784-512-512-10 by default, with 669,706 weights."""
    return nn.Sequential(nn.Flatten(), *dense(inputs, width, width, 10))


def relu_mlp() -> nn.Module:
    """784-96-64-10, with 82,218 weights."""
    return nn.Sequential(nn.Flatten(), *dense(784, 96, 64, 10))


def tanh_mlp() -> nn.Module:
    """196-24-24-10 on halved images, with 5,578 weights."""
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), *dense(196, 24, 24, 10, activation=nn.Tanh))


def digits_mlp() -> nn.Module:
    """64-64-32-10 for images (batch, 1, 8, 8), with 6,570 weights."""
    return nn.Sequential(nn.Flatten(), *dense(64, 64, 32, 10))


def lenet() -> nn.Module:
    """LeNet-5, with 61,706 weights."""
    first = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), *dense(400, 120, 84, 10))


def deep_conv() -> nn.Module:
    """Three strided convolutions, with 5,206 weights and 210 of them in the last layer."""
    convolutions = *_halving(1, 8, kernel=5), *_halving(8, 16), *_halving(16, 16)
    return nn.Sequential(*convolutions, nn.Flatten(), *dense(64, 20, 10))


def wide_conv() -> nn.Module:
    """Two strided convolutions, with 21,114 weights and 490 of them in the last layer."""
    convolutions = *_halving(1, 8, kernel=5), *_halving(8, 16)
    return nn.Sequential(*convolutions, nn.Flatten(), *dense(400, 48, 10))


def segmenter() -> nn.Module:
    """Two convolutions that label every pixel: (batch, 3, h, w) -> (batch, 3 classes, h, w)."""
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))


class UNet(nn.Module):
    """Halves an image twice and restores it: (batch, 3, h, w) -> (batch, classes, h, w)."""

    def __init__(self, width: int = 16, classes: int = 5) -> None:
        super().__init__()
        self.top = _two_convolutions(3, width)
        self.middle = _two_convolutions(width, 2 * width)
        self.bottom = _two_convolutions(2 * width, 4 * width)
        self.middle_up = _two_convolutions(6 * width, 2 * width)
        self.top_up = _two_convolutions(3 * width, width)
        self.head = nn.Conv2d(width, classes, 1)
        self.halve = nn.MaxPool2d(2)
        self.restore = nn.Upsample(scale_factor=2)

    def forward(self, x: Tensor) -> Tensor:
        top = self.top(x)
        middle = self.middle(self.halve(top))
        bottom = self.bottom(self.halve(middle))
        middle = self.middle_up(torch.cat([middle, self.restore(bottom)], dim=1))
        return self.head(self.top_up(torch.cat([top, self.restore(middle)], dim=1)))


def resnet8() -> nn.Module:
    """Three residual blocks with BatchNorm, and 77,754 weights."""
    return _resnet(nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False), blocks=1)


def resnet20() -> nn.Module:
    """For CIFAR-10's images (batch, 3, 32, 32), with 272k weights.

    Its tensors are named as in github.com/chenyaofo/pytorch-cifar-models.
    """
    return _resnet(nn.Conv2d(3, 16, 3, padding=1, bias=False), blocks=3)


def resnet18(channels: int, classes: int) -> nn.Module:
    """torchvision's ResNet-18, with 11M weights: (batch, channels, h, w) -> (batch, classes)."""
    import torchvision

    model = torchvision.models.resnet18(num_classes=classes)
    if channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return model


def residual_block(before: int, after: int) -> nn.Module:
    """torchvision's block of two convolutions. It halves the image if it doubles the channels."""
    from torchvision.models.resnet import BasicBlock

    stride = after // before
    block = BasicBlock(before, after, stride)
    if stride > 1:
        projection = nn.Conv2d(before, after, 1, stride, bias=False)
        block.downsample = nn.Sequential(projection, nn.BatchNorm2d(after))
    return block


def _two_convolutions(before: int, after: int) -> nn.Module:
    layers = []
    for channels in before, after:
        convolution = nn.Conv2d(channels, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)


def _halving(before: int, after: int, kernel: int = 3) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, kernel, stride=2), nn.ReLU()


def _resnet(first: nn.Conv2d, blocks: int) -> nn.Module:
    """Three stages of 16, 32 and 64 channels, each of `blocks` residual blocks."""
    layers = OrderedDict(conv1=first, bn1=nn.BatchNorm2d(16), relu=nn.ReLU())
    for number, (before, after) in enumerate(pairwise([16, 16, 32, 64]), start=1):
        channels = pairwise([before] + [after] * blocks)
        layers[f"layer{number}"] = nn.Sequential(*(residual_block(*pair) for pair in channels))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(64, 10))
    return nn.Sequential(layers)
