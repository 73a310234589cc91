"""The floor: an exact fit's passes and product, without gathering a single Jacobian entry.

Its backward passes stop at the first layer's output, as a fit's do. It runs the model's operations
as they are, so a fit that finds a shorter way through them can come in under it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from scipy.linalg.blas import dsyrk
from torch import Tensor, nn

from experiments.benchmark.measure import Measurement, Meter, Options, fastest
from experiments.benchmark.workloads import Workload

CLASSES = 10
FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def passes(workload: Workload, batch: int, layout: str, options: Options) -> Measurement:
    """Time one forward pass, and classes − 1 backward passes with no gradient of any weight."""
    loaded = workload.load(batch, options)
    model = loaded.model.requires_grad_(False).to(memory_format=FORMATS[layout])
    x = loaded.x.to(memory_format=FORMATS[layout])
    directions = torch.randn(CLASSES - 1, batch, CLASSES, device=x.device)
    meter = Meter(options)
    run = partial(_passes, model, x, directions)
    # Small models finish a batch too quickly for a single one to be timed well.
    count = options.size(math.ceil(0.2 / meter.once(run)[0]), 1)
    seconds = meter.best(lambda: [run() for _ in range(count)])
    return Measurement(seconds, batch * count, meter.peak_mb(), f"batch {batch}, {layout}")


def triangle(size: int, options: Options) -> Measurement:
    """Time one triangle of RᵀR in float64, by BLAS's routine or in blocks, whichever is faster."""
    examples = options.size(256, 4)
    rows = torch.randn(examples * (CLASSES - 1), size, dtype=torch.float64, device=options.device)
    total = rows.new_zeros(size, size)
    ways: dict[str, Callable[[], object]] = {
        f"blocks of {block}": partial(_blocks, total, rows, block) for block in (128, 256)
    }
    if options.device == "cpu":
        ways["dsyrk"] = lambda: dsyrk(1.0, rows.numpy().T, 1.0, total.numpy().T, overwrite_c=True)
    meter = Meter(options)
    trials = []
    for name, run in ways.items():
        run()
        trials.append(Measurement(meter.best(run), examples, total.nbytes / 1e6, name))
    return fastest(trials)


def forward(workload: Workload, batches: Sequence[int], options: Options) -> Measurement:
    """Time a plain forward pass without gradients, at the best of these batch sizes."""
    loaded = workload.load(max(batches), options)
    meter = Meter(options)
    trials = []
    for batch in batches:
        meter.reset_peak()
        run = partial(loaded.model, loaded.x[:batch])
        with torch.no_grad():
            run()
            trials.append(Measurement(meter.best(run), batch, meter.peak_mb(), f"batch {batch}"))
    return fastest(trials)


def _passes(model: nn.Module, x: Tensor, directions: Tensor) -> None:
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    starts: list[Tensor] = []
    with first.register_forward_hook(lambda _, __, output: starts.append(output.requires_grad_())):
        f = model(x)
    if x.is_cuda:  # A GPU wants few large kernels, a CPU small working sets.
        torch.autograd.grad(f, starts, directions, is_grads_batched=True)
        return
    for direction in directions:
        torch.autograd.grad(f, starts, direction, retain_graph=True)


def _blocks(total: Tensor, rows: Tensor, block: int) -> None:
    for start in range(0, len(total), block):
        stop = start + block
        total[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
