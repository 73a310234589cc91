"""Seeded training of small networks, and a cache so that a second run skips it."""

import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from time import process_time

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.shared.datasets import Examples
from experiments.shared.models import dense

Build = Callable[[], nn.Module]
Tensors = dict[str, Tensor]

BATCH = 128


def seeded(build: Build, seed: int) -> nn.Module:
    """Build a network with the starting weights of this seed."""
    torch.manual_seed(seed)
    return build()


def cached(folder: Path, compute: Callable[..., Tensors], *arguments: object) -> Tensors:
    """Return `compute(*arguments)`, kept under a digest of its source and the arguments' values."""
    digest = hashlib.sha256(inspect.getsource(compute).encode())

    def absorb(value: object) -> None:
        if isinstance(value, Tensor):
            digest.update(value.contiguous().numpy())
        elif isinstance(value, tuple | list):
            for item in value:
                absorb(item)
        else:
            digest.update(repr(value).encode())
            if isinstance(value, nn.Module):
                absorb(list(value.state_dict().values()))

    absorb(arguments)
    path = folder / "cache" / f"{digest.hexdigest()[:16]}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        save_file({name: t.contiguous() for name, t in compute(*arguments).items()}, partial)
        partial.replace(path)
    return load_file(path)


def classifier(
    build: Build, data: Examples, epochs: int, seed: int, folder: Path
) -> tuple[nn.Module, float]:
    """Train a network under a unit Gaussian prior. Returns it, and the CPU seconds that took."""
    model = seeded(build, seed)
    state = cached(folder, _train_classifier, model, data, epochs, seed)
    seconds = float(state.pop("seconds"))
    model.load_state_dict(state)
    return model.eval(), seconds


def _train_classifier(model: nn.Module, data: Examples, epochs: int, seed: int) -> Tensors:
    count = len(data.y)
    order = torch.Generator().manual_seed(seed)
    steps = epochs * math.ceil(count / BATCH)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1 / count, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    start = process_time()
    for _ in range(epochs):
        for rows in torch.randperm(count, generator=order).split(BATCH):
            optimiser.zero_grad()
            F.cross_entropy(model(data.x[rows]), data.y[rows]).backward()
            optimiser.step()
            schedule.step()
    return {**model.state_dict(), "seconds": torch.tensor(process_time() - start)}


def regressors(
    inputs: int, hidden: int, data: Sequence[Examples], steps: int, seed: int, folder: Path
) -> list[nn.Module]:
    """Train a network with one hidden layer on each data set, all in one batched run."""

    def build() -> nn.Module:
        return nn.Sequential(*dense(inputs, hidden, 1))

    models = [seeded(build, seed + number) for number in range(len(data))]
    state = cached(folder, _train_regressors, models, data, steps, seed)
    for number, model in enumerate(models):
        model.load_state_dict({name: stack[number] for name, stack in state.items()})
    return [model.eval() for model in models]


def _train_regressors(
    models: list[nn.Module], data: Sequence[Examples], steps: int, seed: int
) -> Tensors:
    """Each step follows the log posterior for a unit prior and the noise that the residuals show.

    Adam treats each weight by itself, so the stacked networks do not affect one another.
    """
    state, _ = torch.func.stack_module_state(models)
    first, first_bias, second, second_bias = state.values()
    x, y = (nn.utils.rnn.pad_sequence(part, batch_first=True) for part in zip(*data, strict=True))
    counts = torch.tensor([len(examples.y) for examples in data])
    optimiser = torch.optim.Adam(state.values(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    draws = torch.Generator().manual_seed(seed)
    networks = torch.arange(len(data))[:, None]
    for _ in range(steps):
        rows = (torch.rand(len(data), BATCH, generator=draws) * counts[:, None]).long()
        features = torch.baddbmm(first_bias[:, None], x[networks, rows], first.mT).relu()
        outputs = torch.baddbmm(second_bias[:, None], features, second.mT)
        errors = (outputs - y[networks, rows]).square().mean(dim=(1, 2))
        penalty = sum(stack.square().flatten(1).sum(dim=1) for stack in state.values())
        optimiser.zero_grad()
        (errors + errors.detach() * penalty / counts).sum().backward()
        optimiser.step()
        schedule.step()
    return {name: stack.detach() for name, stack in state.items()}
