"""Seeded models, data and subnets, which every contender builds for itself in its own process."""

import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np
import torch
from torch import Tensor, nn

from experiments.benchmark.measure import Options
from experiments.shared import models

Batch = tuple[Tensor, Tensor]


class Network(StrEnum):
    """The models that are measured. All but ResNet-50 are untrained."""

    LENET = auto()
    MLP = auto()
    SEGMENTER = auto()
    RESNET18 = auto()
    RESNET20 = auto()
    RESNET50 = auto()
    DISTILBERT = auto()
    EMBEDDING = auto()


@dataclass
class Loaded:
    """A model with inputs (examples, ...), labels, and its subnet's ascending flat indices (S,)."""

    model: nn.Module
    x: Tensor
    y: Tensor
    indices: Tensor

    def batches(self, size: int, examples: int | None = None) -> list[Batch]:
        """Cut the first `examples` examples, or all, into batches of this size."""
        return list(zip(self.x[:examples].split(size), self.y[:examples].split(size), strict=True))

    def selected(self) -> dict[str, Tensor]:
        """Return the flat indices within each tensor that the subnet touches, by its name."""
        selected = {}
        for name, span in _spans(self.model).items():
            inside = self.indices[(self.indices >= span.start) & (self.indices < span.stop)]
            if len(inside):
                selected[name] = (inside - span.start).to(self.x.device)
        return selected

    def freeze_untouched(self) -> Tensor:
        """Spare a peer the other tensors. Returns the indices (S,) among trainable weights."""
        selected = self.selected()
        start = 0
        indices = []
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in selected)
            if name in selected:
                indices.append(start + selected[name].cpu())
                start += parameter.numel()
        return torch.cat(indices)


@dataclass(frozen=True)
class Workload:
    """A network, and `size` random weights of its tensors whose names start with `within`."""

    network: Network
    size: int | None = None  # None takes all of those weights.
    within: str = ""
    shape: tuple[int, ...] = (1, 28, 28)  # Of an image.
    tokens: int = 32  # Of a text.
    width: int = 512  # Of the MLP and the embedding.
    classes: int = 10  # Of ResNet-18.
    float64: bool = False

    def load(self, examples: int, options: Options) -> Loaded:
        """Build the model and its data on the device. A quick run gets a miniature of both.

        Fewer examples are always a prefix of more, so contenders can be compared on them.
        """
        if options.device != "cpu":  # TF32 would make results differ, and the work unequal.
            torch.backends.cudnn.allow_tf32 = False
        workload = self._miniature() if options.quick else self
        torch.manual_seed(0)
        model = workload._model(options).eval()
        x = torch.from_numpy(workload._inputs(model, examples))
        # Labels do not enter the GGN, and two classes are valid for every model.
        positions = workload.shape[1:] if self.network is Network.SEGMENTER else ()
        y = torch.from_numpy(np.random.default_rng(1).integers(2, size=(examples, *positions)))
        if self.float64:
            model = model.double()
            x = x.double()
        device = options.device
        return Loaded(model.to(device), x.to(device), y.to(device), workload._indices(model))

    def _miniature(self) -> "Workload":
        shape = self.shape if self.network is Network.LENET else (self.shape[0], 6, 6)
        size = self.size and math.ceil(self.size / 20)
        return replace(self, size=size, shape=shape, tokens=3, width=4 + self.width // 64)

    def _model(self, options: Options) -> nn.Module:
        match self.network:
            case Network.LENET:
                return models.lenet()
            case Network.MLP:
                return models.mlp(self.width, inputs=math.prod(self.shape))
            case Network.SEGMENTER:
                return models.segmenter()
            case Network.EMBEDDING:
                table = nn.EmbeddingBag(options.size(100_000, 100), self.width)
                return nn.Sequential(table, nn.Linear(self.width, 10))
            case Network.DISTILBERT:
                import transformers

                tiny = {"vocab_size": 50, "dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 1}
                tiny["max_position_embeddings"] = self.tokens
                config = transformers.DistilBertConfig(**options.size({}, tiny))
                return transformers.DistilBertForSequenceClassification(config)
            case _ if options.quick:
                return with_statistics(_tiny_resnet(self.shape[0]), self.shape)
            case Network.RESNET18:
                return with_statistics(models.resnet18(self.shape[0], self.classes), self.shape)
            case Network.RESNET20:
                return with_statistics(models.resnet20(), self.shape)
            case Network.RESNET50:
                import timm

                return timm.create_model("resnet50.a1_in1k", pretrained=True)

    def _inputs(self, model: nn.Module, examples: int) -> np.ndarray:
        random = np.random.default_rng(0)
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                return random.integers(module.num_embeddings, size=(examples, self.tokens))
        return random.standard_normal((examples, *self.shape), dtype=np.float32)

    def _indices(self, model: nn.Module) -> Tensor:
        spans = [span for name, span in _spans(model).items() if name.startswith(self.within)]
        first = spans[0].start
        if self.size is None:
            return torch.arange(first, spans[-1].stop)
        chosen = np.random.default_rng(2).choice(spans[-1].stop - first, self.size, replace=False)
        return first + torch.from_numpy(np.sort(chosen))


def _spans(model: nn.Module) -> dict[str, range]:
    """Return the flat indices of each tensor, by its name."""
    start = 0
    spans = {}
    for name, parameter in model.named_parameters():
        spans[name] = range(start, start + parameter.numel())
        start += parameter.numel()
    return spans


def _tiny_resnet(channels: int) -> nn.Module:
    """One residual block and a last layer, under the names of ResNet-18's last ones."""
    stage = nn.Sequential(nn.Conv2d(channels, 6, 3, stride=2), models.residual_block(6, 6))
    return nn.Sequential(OrderedDict(layer4=stage, flatten=nn.Flatten(), fc=nn.Linear(24, 10)))


def with_statistics(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """Give BatchNorm real statistics: with the initial ones, it is the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(32, *shape))
    return model
