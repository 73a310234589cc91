"""What an adapted calibration remembers of its adaptation."""

from dataclasses import dataclass
from typing import Self

import torch

from ..likelihoods.links.adjustment import Adjustment
from ..support.saved import Saved
from .baseline import Baseline
from .report import ShiftReport

_KEY = "adapted_from"


@dataclass(frozen=True, eq=False)
class Adaptation:
    """The report, and the links that `calibrate` found. Each `adapt` starts from those."""

    report: ShiftReport
    adapted_from: tuple[Adjustment, ...]  # the calibration's own, and any for `backward=False`

    def saved(self) -> Saved:
        """Its part of a file.

        The header's `adapted_from` lists those links' numbers, and a bias is the tensor
        `adapted_from.N.bias`. The report's fields are under `shift_report`. The adapted link takes
        the calibrated one's place.
        """
        report = self.report.saved()
        links = [adjustment.saved() for adjustment in self.adapted_from]
        tensors = {
            f"{_KEY}.{index}.{name}": tensor.clone()  # an unchanged link shares its bias
            for index, link in enumerate(links)
            for name, tensor in link.tensors.items()
        }
        header = {**report.header, _KEY: [dict(link.header) for link in links]}
        return Saved(header, {**report.tensors, **tensors})

    @classmethod
    def restore(
        cls, saved: Saved, baseline: Baseline | None, links: int, device: torch.device
    ) -> Self | None:
        """The one in a file with so many `links`, if any. A KeyError says that it is damaged."""
        headers = saved.header.get(_KEY)
        if headers is None:
            return None
        if baseline is None or len(headers) != links:
            raise KeyError(_KEY)
        adapted_from = [
            Adjustment.restore(Saved(header, saved.under(f"{_KEY}.{index}.").tensors), device)
            for index, header in enumerate(headers)
        ]
        return cls(ShiftReport.restore(saved, baseline.classes), tuple(adapted_from))
