"""What the rows `gramian` and `gradients` share: timing one call on one batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import OURS, Report
from experiments.benchmark.workloads import Loaded, Network, Workload

# The timed call. It returns pieces (rows, ...) which, flattened and joined, are the result.
Call = Callable[[], list[Tensor]]
# A contender's set-up, which is not timed.
Prepare = Callable[[Loaded], Call]


@dataclass
class Contest:
    """One workload's lines of a report. The first `checked` rows of the results must agree."""

    report: Report
    workload: Workload
    batch: int
    checked: int | None
    options: Options

    @property
    def task(self) -> str:
        """The name of these lines."""
        subnet = "whole" if self.workload.size is None else f"S = {self.workload.size:,}"
        return f"{self.workload.network}, {subnet}"

    def add_ours(self, prepare: Callable[..., Call]) -> Measurement:
        """Time our call with its plan made beforehand, as the peers' set-up is, and without."""
        planned = self._measure(partial(prepare, planned=True))
        self.report.add(self.task, OURS, planned)
        anew = self._measure(partial(prepare, planned=False))
        self.report.add_rival(self.task, f"{OURS}, planning anew", anew, planned)
        return planned

    def add_peer(self, name: str, prepare: Prepare, ours: Measurement, check: bool = True) -> None:
        """Time another library's call, unless only ours are wanted."""
        if self.options.ours_only:
            return
        theirs = self._measure(prepare)
        if check:
            self.report.check_same(self.task, ours.values["result"], theirs.values["result"])
        self.report.add_rival(self.task, name, theirs, ours)

    def _measure(self, prepare: Prepare) -> Measurement:
        return self.options.run(_time, prepare, self.workload, self.batch, self.checked)


def contests(
    report: Report, batches: dict[Network, int], checked: int | None, options: Options
) -> Iterator[Contest]:
    """Yield each network at its batch size, whole and with a subnet of 1,000 weights."""
    for network, batch in options.size(batches, {Network.MLP: 4}).items():
        for size in None, 1000:
            yield Contest(report, Workload(network, size), batch, checked, options)


def _time(
    prepare: Prepare, workload: Workload, batch: int, checked: int | None, options: Options
) -> Measurement:
    loaded = workload.load(batch, options)
    meter = Meter(options)
    call = prepare(loaded)
    result = torch.cat([piece[:checked].flatten(1) for piece in call()], dim=1).detach().cpu()
    seconds = meter.best(call)
    return Measurement(seconds, batch, meter.peak_mb(), f"batch {batch}", {"result": result})
