"""What a case is, and the parts that the families share."""

import zlib
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from tests.helpers import oracle

ENGINES = ("layerwise", "functional", "forward", "loop")
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
BATCH = 4
CLASSES = 3


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable  # () -> (model, x), in float32 on the CPU
    dtype: torch.dtype = torch.float64
    engines: tuple[str, ...] = ()  # when forced, these must match; the others may refuse
    likelihood: str = "classification"  # with the class axis last
    per_tensor: int = 5  # weights selected from each tensor
    skip: tuple[str, ...] = ()  # prefixes of tensor names left out of the selection
    finish: Callable | None = None  # (model, x) -> model, after the move to dtype and device
    context: Callable = nullcontext  # (device) -> a context that is open while the model lives
    cause: str | None = None  # regex for the message of a refusal

    @property
    def tolerance(self):
        return TOLERANCES[self.dtype]

    @contextmanager
    def build(self, device="cpu"):
        """Yield a fresh (model, x), the same on every call. Most models are left in train mode."""
        device = torch.device(device)

        def move(tensor):
            return tensor.to(device, self.dtype if tensor.is_floating_point() else None)

        with self.context(device):
            with seeded(zlib.crc32(self.name.encode())):
                model, x = self.make()
                randomise_norms(model)
                model, x = model.to(device, self.dtype), oracle.map_inputs(move, x)
                if self.finish is not None:
                    model = self.finish(model, x)
            yield model, x

    def indices(self, model):
        """Shuffled flat indices, shaped (S,), that touch every tensor not in `skip`."""
        generator = torch.Generator().manual_seed(0)
        parts, offset = [], 0
        for name, parameter in model.named_parameters():
            if not name.startswith(self.skip):
                order = torch.randperm(parameter.numel(), generator=generator)
                parts.append(offset + order[: self.per_tensor])
            offset += parameter.numel()
        indices = torch.cat(parts)
        return indices[torch.randperm(len(indices), generator=generator)]

    def targets(self, f):
        """Targets that suit the outputs `f` under this case's likelihood."""
        generator = torch.Generator().manual_seed(0)
        if self.likelihood == "classification":
            return torch.randint(f.shape[-1], f.shape[:-1], generator=generator)
        if self.likelihood == "bernoulli":
            return torch.randint(2, f.shape, generator=generator).to(self.dtype)
        return torch.randn(f.shape, generator=generator).to(self.dtype)


def case(**options):
    """Turn a function that returns (model, x) into a `Case` of the same name."""
    return lambda make: Case(make.__name__, make, **options)


def cases_in(*families):
    """The cases of some modules by name: their `Case` attributes, and their `VARIANTS` lists."""
    found = [
        value
        for family in families
        for value in [*vars(family).values(), *getattr(family, "VARIANTS", ())]
        if isinstance(value, Case)
    ]
    by_name = {value.name: value for value in found}
    assert len(by_name) == len(found), "two cases have the same name"
    return by_name


@contextmanager
def seeded(seed):
    """Seed the CPU generator inside the block only."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def randomise_norms(model):
    """Move norm layers off their initial ones and zeros, which would hide a missing factor."""
    for module in model.modules():
        if any("Norm" in kind.__name__ for kind in type(module).__mro__):
            for name in ("weight", "running_var"):
                if getattr(module, name, None) is not None:
                    getattr(module, name).uniform_(0.5, 1.5)
            for name in ("bias", "running_mean"):
                if getattr(module, name, None) is not None:
                    getattr(module, name).normal_(0, 0.3)


class Net(nn.Module):
    """A module made of named parts and a function `run(self, *inputs)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def inputs(*shape):
    """Normal inputs shaped (BATCH, *shape)."""
    return torch.randn(BATCH, *shape)


def head(width=5):
    return nn.Linear(width, CLASSES)


def mlp():
    """A plain network from 5 features to CLASSES outputs."""
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), head())


def with_head(x, *layers):
    """Return (model, x): the layers, then tanh and a Linear head of the width that they need."""
    with torch.no_grad():
        width = nn.Sequential(*layers).eval()(x.clone())[0].numel()
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), head(width)).train(), x
