"""Per-example gradients, and tools for them. Gradients are (batch, S); no function changes them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .data.batches import check_finite, first_bad_row
from .data.frames import column_names
from .data.streams import nonempty
from .errors import SubnetlapError, check_positive
from .jacobians.differentiator import Differentiator
from .jacobians.planning.plan import Plan
from .likelihoods.registry import LikelihoodLike, resolve
from .model.calling import ModelCall
from .model.columns import by_target_columns, targets_name
from .model.output_reader import OutputLike, OutputReader
from .posterior.curvature import CurvatureSpec, clip_factors
from .posterior.linearisation import linearise
from .select.ranking import apportion, to_count
from .subnet import Subnet, assemble, bind, parts_of
from .support.devices import float64_device, widen
from .support.memory import DEFAULT_MEMORY_LIMIT, require_memory
from .support.randomness import Seed, generator, normal
from .types import Engine, Indices, Inputs, Numbers, Targets

__all__ = ["clip", "compress", "noisy_sum", "per_example", "top_k_mask"]


def per_example(
    model: nn.Module,
    x: Inputs,
    y: Targets,
    likelihood: LikelihoodLike,
    subnet: Subnet | Indices | None = None,
    *,
    output: OutputLike | None = None,
    noise_std: Numbers = 1.0,
    class_dim: int | None = None,
    engine: Engine | Plan = "auto",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Tensor:
    """(batch, S): the gradient of each example's negative log-likelihood, in eval mode.

    Args:
        model, x, engine, memory_limit: as for `jacobian`. In a training loop, pass a `Plan` as the
            engine, because the engines' trials cost more than a small batch.
        y: the targets, with the examples on axis 0.
        likelihood, output, noise_std, class_dim: as for `fit`.
        subnet: without one, S is all the weights, in the order of `parameters_to_vector`.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    >>> gradients = sl.gradients.per_example(model, x, y, "classification")
    >>> gradients.shape
    torch.Size([4, 8])
    >>> nn.functional.cross_entropy(model(x), y, reduction="sum").backward()
    >>> torch.allclose(gradients.sum(dim=0)[6:], model.bias.grad, atol=1e-5)
    True
    """
    subnet = Subnet.whole(model) if subnet is None else bind(subnet, model)
    resolved = resolve(likelihood)
    noise_std = by_target_columns(noise_std, {targets_name(0): column_names(y)})
    noisy = resolved.with_noise(resolved.noise.given(noise_std))
    call = noisy.labels.configure(ModelCall(model, output=OutputReader.of(output)))
    batch = call.labelling.labelled(call.labelling.adapt((x, y), 0), 0)
    batch = nonempty(batch.map(Tensor.detach))
    differentiator = Differentiator.of(model, subnet, engine, memory_limit, call.output)
    batch = differentiator.assign_roles(batch)
    check_finite(batch)
    with differentiator.open() as session:
        group = linearise(session, CurvatureSpec(noisy, "ef", class_dim), batch)
        needed = len(batch) * len(subnet) * session.dtype.itemsize
        cure = "Pass fewer examples, or a smaller subnet."
        require_memory(needed, session.device, "A gradient for each example", cure)
        result = torch.empty(len(batch), 1, len(subnet), dtype=session.dtype, device=session.device)
        for chunk in group.gradient_chunks(1 / noisy.noise.factor**2):
            group.likelihood.check_outputs(chunk.f, session.last_operation)
            with torch.no_grad():
                chunk.first.write(result[chunk.place])
    differentiator.warn_of_unused_tensors()
    return result.squeeze(1)


def clip(gradients: Tensor, max_norm: float, *, per_tensor: Subnet | None = None) -> Tensor:
    """Scale down each example whose norm exceeds `max_norm`.

    With `per_tensor`, the subnet that the columns belong to, each of its T tensors is clipped to
    `max_norm / √T` by itself, so that the whole norm keeps the same bound.

    >>> sl.gradients.clip(torch.tensor([[3.0, 4.0], [0.3, 0.4]]), max_norm=1)
    tensor([[0.6000, 0.8000],
            [0.3000, 0.4000]])
    """
    tensors = 1 if per_tensor is None else len(parts_of(per_tensor))
    bound = check_positive("max_norm", max_norm) / tensors**0.5

    def clipped(block: Tensor, _: int) -> Tensor:
        # Dividing by the largest entry first keeps the squares from overflowing.
        peak = widen(block.abs().amax(dim=1, keepdim=True)).clamp(min=1e-30)
        norms = (block / peak).square().sum(dim=1, keepdim=True).sqrt() * peak
        return (block * clip_factors(norms, bound)).to(block.dtype)

    return _by_tensor(gradients, per_tensor, clipped)


def noisy_sum(
    gradients: Tensor,
    max_norm: float,
    noise_multiplier: float,
    *,
    per_tensor: Subnet | None = None,
    seed: Seed = None,
) -> Tensor:
    """(S,): the sum of the clipped gradients, with noise of size `noise_multiplier × max_norm`.

    The noise is Gaussian and is added once, to the sum, as in the DP-SGD of Abadi et al. (2016),
    "Deep Learning with Differential Privacy". `per_tensor` is as for `clip`.

    Warning:
        The noise comes from NumPy's generator, which is not secure, and no privacy budget is kept.

    >>> gradients = torch.tensor([[3.0, 4.0], [0.3, 0.4]])
    >>> sl.gradients.noisy_sum(gradients, max_norm=1, noise_multiplier=0)
    tensor([0.9000, 1.2000])
    >>> sl.gradients.noisy_sum(gradients, max_norm=1, noise_multiplier=1.1, seed=0).shape
    torch.Size([2])
    """
    total = widen(clip(gradients, max_norm, per_tensor=per_tensor)).sum(dim=0)
    if noise_multiplier != 0:
        deviation = check_positive("noise_multiplier", noise_multiplier) * max_norm
        noise = normal(generator(seed), tuple(total.shape), float64_device(total.device))
        total += (deviation * noise).to(total.dtype).to(total.device)
    return total.to(gradients.dtype)


def top_k_mask(gradients: Tensor, k: int | float, *, per_tensor: Subnet | None = None) -> Tensor:
    """Boolean (batch, S): each example's `k` largest magnitudes, ties to the lowest column.

    `k` is a count or a fraction. With `per_tensor`, the subnet that the columns belong to, the `k`
    are shared among its tensors in proportion to their sizes.

    >>> sl.gradients.top_k_mask(torch.tensor([[1.0, -5.0, 2.0, 2.0]]), k=2)
    tensor([[False,  True,  True, False]])
    """
    _check(gradients, per_tensor)
    sizes = [gradients.shape[1]] if per_tensor is None else list(per_tensor.counts.values())
    shares = apportion(to_count(k, gradients.shape[1]), sizes)

    def mask(block: Tensor, index: int) -> Tensor:
        if not shares[index]:
            return torch.zeros_like(block, dtype=torch.bool)
        magnitudes = block.abs()
        least = magnitudes.topk(shares[index], sorted=False).values.amin(dim=1, keepdim=True)
        above = magnitudes > least
        tied = magnitudes == least
        room = shares[index] - above.sum(dim=1, keepdim=True)
        return above | (tied & (tied.cumsum(dim=1, dtype=torch.int32) <= room))

    return _by_tensor(gradients, per_tensor, mask)


def compress(
    gradients: Tensor, k: int | float, *, per_tensor: Subnet | None = None
) -> tuple[Tensor, Tensor]:
    """(kept, dropped), which sum to `gradients`. For error feedback, add `dropped` to the next.

    `kept` holds the entries that `top_k_mask` marks, given the same arguments.

    >>> sl.gradients.compress(torch.tensor([[1.0, -5.0, 2.0, 3.0]]), k=0.5)
    (tensor([[ 0., -5.,  0.,  3.]]), tensor([[1., 0., 2., 0.]]))
    """
    mask = top_k_mask(gradients, k, per_tensor=per_tensor)
    return gradients.masked_fill(~mask, 0), gradients.masked_fill(mask, 0)


def _by_tensor(
    gradients: Tensor, subnet: Subnet | None, function: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Apply `function` to each tensor's columns and number, or with no subnet to all at once."""
    _check(gradients, subnet)
    if subnet is None:
        return function(gradients, 0)
    parts = [part.to(gradients.device) for part in parts_of(subnet)]
    return assemble(parts, [function(gradients[:, p.columns], i) for i, p in enumerate(parts)])


def _check(gradients: Tensor, subnet: Subnet | None) -> None:
    is_matrix = isinstance(gradients, Tensor) and gradients.ndim == 2
    if not is_matrix or not gradients.is_floating_point():
        raise SubnetlapError("gradients must be a floating-point tensor shaped (batch, S).")
    width = gradients.shape[1]
    if subnet is not None and not (isinstance(subnet, Subnet) and len(subnet) == width):
        raise SubnetlapError(f"per_tensor must be the Subnet of the {width} columns.")
    row = None if gradients.sum().isfinite() else first_bad_row(gradients.isfinite())
    if row is not None:
        raise SubnetlapError(
            f"Row {row} of the gradients holds NaN or infinity; drop that example."
        )
