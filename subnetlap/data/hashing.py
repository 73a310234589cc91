"""A hash of each example, which is the same in any batch, at any padding and on any device.

Saved posteriors hold these hashes, so other arithmetic here would hide their examples.
"""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..support.checksums import block_sums
from ..support.devices import CPU
from .batches import Batch
from .labelling import with_part
from .padding import MASK

# Those of SplitMix64, as signed numbers.
_INCREMENT = -0x61C8864680B583EB
_MULTIPLIERS = -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def hash_inputs(batch: Batch) -> Tensor:
    """(examples,) int64 on the inputs' device. Neither names nor the arguments' order count."""
    if batch.is_whole:
        return _hash_rows_of_whole(batch)
    named = batch.named_inputs()
    # Masks differ with the padding, and a decoder's inputs repeat the targets.
    skipped = [value for name, value in named.items() if "mask" in name or "decoder_" in name]
    tensors = [x for x in batch.tensors if not any(x is value for value in skipped)]
    sums = [_sums(_without_padding(x, named.get(MASK))) for x in tensors or batch.tensors]
    for items in batch.lists:  # the text of any other object may differ between runs
        plain = [repr(item) if isinstance(item, str | int | float) else "" for item in items]
        sums.append(torch.tensor([zlib.crc32(text.encode()) for text in plain], device=CPU))
    return torch.stack([_scrambled(each).to(sums[0].device) for each in sums]).sum(dim=0)


def hash_targets(batch: Batch, ignore_index: int) -> tuple[Tensor, Tensor]:
    """(examples,) int64 on the CPU, and whether each example has any target that counts.

    Only the first array of targets is read, which is one head's, and no noise.
    """
    targets = (with_part(batch, 0) if batch.target_parts else batch).targets
    assert targets is not None
    values = targets.to(CPU).float()
    is_ignored = (values == ignore_index) | values.isnan()
    sums = _sums(_without_padding(values.masked_fill(is_ignored, 0), batch.real))
    return _scrambled(_scrambled(sums)), ~is_ignored.reshape(len(batch), -1).all(dim=1)


def _without_padding(values: Tensor, mask: object) -> Tensor:
    """Each row's real positions, and then zeros, which add nothing to a checksum."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape != values.shape[:2]:
        return values
    is_padding, order = (mask.to(values.device) == 0).byte().sort(dim=1, stable=True)
    by_token = values.reshape(*mask.shape, values.shape[2:].numel())
    moved = by_token.gather(1, order.unsqueeze(2).expand_as(by_token))
    return moved.masked_fill(is_padding.bool().unsqueeze(2), 0)


def _hash_rows_of_whole(batch: Batch) -> Tensor:
    """By a graph's own nodes, or a node's own features; failing that, by all inputs and the row."""
    rows = torch.from_numpy(batch.origin[:, 1].copy())
    tensors = [x for x in batch.tensors if x.layout == torch.strided and x.ndim and x.numel()]
    for features in tensors[:1]:
        for owners in _owners_of(features, batch):
            totals = torch.zeros(batch.output_rows or 0, dtype=torch.long, device=CPU)
            return totals.index_add_(0, owners, _scrambled(_sums(features)).to(CPU))[rows]
        if len(features) == batch.output_rows:
            return _scrambled(_sums(features[rows.to(features.device)]))
    return _scrambled(sum((_scrambled(_sums(x[None])).to(CPU) for x in tensors), rows))


def _owners_of(nodes: Tensor, batch: Batch) -> Iterator[Tensor]:
    """Any input that numbers each node's graph, where the output has a row for each graph."""
    for x in batch.tensors:
        if x is not nodes and x.dtype == torch.long and x.shape == (len(nodes),):
            owners = x.to(CPU)
            if owners.unique_consecutive().tolist() == list(range(batch.output_rows or 0)):
                yield owners


def _sums(values: Tensor) -> Tensor:
    """(n,) for values (n, ...), whatever the width of their integers."""
    if not values.is_floating_point() and not values.is_complex():
        values = values.int()
    zeros = torch.zeros(len(values), dtype=torch.long, device=values.device)
    rows = values.detach().resolve_conj().resolve_neg().reshape(len(values), values[0].numel())
    blocks = enumerate(block_sums(rows))
    return sum(((2 * place + 1) * block for place, block in blocks), zeros)


def _scrambled(sums: Tensor) -> Tensor:
    """Checksums are linear in the bits, so that two examples' differences could cancel."""
    sums = sums + _INCREMENT
    for multiplier in _MULTIPLIERS:
        sums = (sums ^ ((sums >> 32) & 0xFFFFFFFF)) * multiplier
    return sums
