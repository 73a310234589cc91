"""The independence guard: an example's output is the same alone as in a batch, and each time.

It is also that of the user's own call. An example of a whole batch is never alone, so only those
two are asked of it; model/members.py sees that its graphs or sequences stay apart.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...cpu.wide_linear import with_wide_linear
from ...data.batches import Batch
from ...errors import UnsupportedModelError
from ...model.comparison import gap, rounding_bounds
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...model.quantisation import quantisation_across_examples
from ...model.sandbox import Sandbox
from ...support.devices import CPU
from ...support.forecast import setting_up
from ...support.randomness import generator_states, generators_restored
from ..planning.profile import ForwardProfile, profile_forward

_ROUNDINGS = 8  # by which sums in no fixed order may differ
_REPEATS = 16  # of a pass, to see whether they do
_SEARCH = 64  # examples to look through for two that differ
_COMPARED = 4  # examples whose outputs are compared with a plain call's

_MIXES_EXAMPLES = (
    "The model mixes examples: its output for one changes with the other examples, so it "
    "has no per-example Jacobian."
)
_USUAL_CAUSES = (
    "Look for attention across the batch or a recurrent layer without batch_first=True, BatchNorm "
    "without running statistics, a sum or limit over axis 0, or an input shared by all examples "
    "whose length equals the batch size, which sl.shared(tensor) marks. If its rows are meant to "
    "depend on each other, as a graph's nodes do, mark every input so, and the batch is taken "
    "whole."
)


class _Rate(NamedTuple):
    """How often examples are run alone, to compare their outputs with those in their batch."""

    at_first: int  # examples to run alone before any is taken on trust
    every: int  # after those, two more for each chunk once this many have passed


_USUAL_RATE = _Rate(at_first=8, every=512)
# A look at the padding mask alone has no rare values, and nearly every text model takes one.
_RATE_IF_DATA_IS_READ = _Rate(at_first=32, every=1)


class IndependenceGuard:
    """Checks that a model's examples do not depend on each other, or on chance.

    Both checks give False for a model that must see one example at a time: one whose Python code
    decides by the whole batch. They refuse any other that fails.
    """

    def __init__(self) -> None:
        self.has_seen_pair = False  # whether `check_pair` has had two distinct examples
        self._compared = False  # with the user's own call
        self._checked = 0  # examples that have run alone
        self._trusted = 0  # examples that have passed since the last of those

    def check_pair(
        self, sandbox: Sandbox, pair: Batch, first: ForwardProfile, selected: set[int]
    ) -> bool:
        """Check one or two examples before any Jacobian. `first` is the first one's profile."""
        repeats = [_run_with_other_draws(sandbox, pair[:1]), sandbox.run_again(pair[:1])]
        apart = max(gap(outputs, first.outputs) for outputs in repeats if outputs is not None)
        usual, _ = rounding_bounds(first.rounding)
        if apart > usual and not _rounds_anew(sandbox, pair[:1], first, apart):
            raise UnsupportedModelError(
                "The model gives different outputs for the same input in eval mode: dropout or "
                "other random noise stays on, or it keeps state between calls. Turn that off for "
                "eval()."
            )
        if len(pair) == 1 or pair.is_whole:
            return True
        together = sandbox.run(pair)
        alone = {0: first.outputs, 1: sandbox.run(pair[1:], with_wide_linear)}
        same = _same_alone(sandbox, pair, together, alone.items(), first, slack=1)
        if not same and not _took_another_branch(sandbox, pair, first, selected):
            raise _mixing_error(sandbox)
        return same

    def check_soon(self) -> None:
        """Check the next chunk: the weights have changed, and the old may have hidden a fault."""
        self._trusted = _USUAL_RATE.every

    @setting_up()
    def spot_check(
        self, sandbox: Sandbox, batch: Batch, outputs: Tensor, profile: ForwardProfile
    ) -> bool:
        """Check a chunk now and then, as some models mix only large batches or rare values."""
        if not self._compared or sandbox.written_weights:
            _require_users_outputs(sandbox, batch, outputs, profile)
            self._compared = True
        if batch.is_whole:
            return True
        rate = _RATE_IF_DATA_IS_READ if profile.reads_data else _USUAL_RATE
        self._trusted += len(batch)
        count = max(rate.at_first - self._checked, 2 if self._trusted >= rate.every else 0)
        if len(batch) == 1 or not count:
            return True
        rows = np.unique(np.linspace(len(batch) - 1, 0, count).round()).astype(int).tolist()
        self._checked += len(rows)
        self._trusted = 0
        batch = batch.map(Tensor.detach)
        alone = ((row, sandbox.run(batch[row : row + 1], with_wide_linear)) for row in rows)
        same = _same_alone(sandbox, batch, outputs, alone, profile, slack=10)
        if not same and not profile.reads_values:
            raise _mixing_error(sandbox)
        return same


def pick_pair(batch: Batch) -> tuple[Batch, bool]:
    """Pick two examples, if possible free of NaN, and tell whether there are two distinct ones."""
    if batch.is_whole:
        return batch[:2].map(Tensor.detach), len(batch) > 1
    flat = [t[:_SEARCH].detach().reshape(min(len(t), _SEARCH), -1) for t in batch.tensors]
    clean = torch.stack([((t == t) & (t != torch.inf)).all(dim=1) for t in flat]).all(dim=0)
    rows = clean.nonzero().flatten().tolist()
    if len(rows) < 2 and len(batch) > _SEARCH:
        return pick_pair(batch[_SEARCH:])
    if len(rows) < 2 and batch.targets is not None:  # data to learn from, so the model fills gaps
        rows = list(range(len(batch)))
        flat = [t.nan_to_num() for t in flat]
    first = rows[0] if rows else 0
    differ = torch.stack([(t != t[first]).any(dim=1) for t in flat]).any(dim=0).tolist()
    second = next((row for row in rows if differ[row]), None)
    chosen = [first, second] if second is not None else list(range(len(batch))[first : first + 2])
    return batch[chosen].map(Tensor.detach), second is not None


def _mixing_error(sandbox: Sandbox) -> UnsupportedModelError:
    cause = quantisation_across_examples(sandbox.model) or _USUAL_CAUSES
    return UnsupportedModelError(f"{_MIXES_EXAMPLES} {cause}")


def _require_users_outputs(
    sandbox: Sandbox, batch: Batch, outputs: Tensor, profile: ForwardProfile
) -> None:
    """Our outputs came through rules and shortcuts, on weights that earlier passes may have set."""
    batch = batch.map(Tensor.detach)
    bound = rounding_bounds(profile.rounding)[1]
    # A few examples are enough if they agree. If they do not, the model may only be mixing them.
    sizes = {len(batch)} if sandbox.written_weights else {min(len(batch), _COMPARED), len(batch)}
    for size in sorted(sizes):
        if gap(sandbox.run_plainly(batch[:size]), outputs[:size], outputs) <= bound:
            return
    raise UnsupportedModelError(
        "The model's outputs in our passes differ from those of a plain call on the same batch. "
        "Its forward changes weights or other state that later calls depend on, as an "
        "initialisation from data does. Call it once yourself first, or turn that off for eval()."
    )


def _same_alone(
    sandbox: Sandbox,
    batch: Batch,
    together: Tensor,
    alone: Iterable[tuple[int, Tensor]],
    profile: ForwardProfile,
    slack: int,
) -> bool:
    """Whether some rows' outputs when run `alone` are those that they have in the batch."""
    usual, most = rounding_bounds(profile.rounding)
    gaps = {row: gap(outputs, together[row : row + 1], together) for row, outputs in alone}
    row = max(gaps, key=gaps.__getitem__)
    if gaps[row] <= slack * usual or gaps[row] > most:
        return gaps[row] <= most
    # Kernels round differently at another batch size, but not beside other neighbours.
    twins = sandbox.run(batch[[row] * len(batch)])
    apart = gap(twins[row], sandbox.run(batch)[row], together)
    return apart <= slack * usual or _rounds_anew(sandbox, batch, profile, apart)


def _rounds_anew(sandbox: Sandbox, batch: Batch, profile: ForwardProfile, apart: float) -> bool:
    """Whether a gap is explained by sums in no fixed order, as a GPU's atomic additions are.

    Then it is a few roundings wide, no random number is drawn, and yet repeats differ.
    """
    if apart > _ROUNDINGS * profile.rounding:
        return False
    drew = False

    def watch(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        nonlocal drew
        before = generator_states(sandbox.devices)
        result = func(*args, **kwargs)
        drew |= generator_states(sandbox.devices) != before
        return result

    outputs = sandbox.run(batch, watch)
    return not drew and any(gap(sandbox.run(batch), outputs) > 0 for _ in range(_REPEATS))


def _took_another_branch(
    sandbox: Sandbox, pair: Batch, first: ForwardProfile, selected: set[int]
) -> bool:
    """Whether an `if` may have gone another way for the pair. If not, the arithmetic mixes them."""
    if not first.reads_values or first.opaque_branches:
        return first.opaque_branches
    second, both = (profile_forward(sandbox, batch, selected) for batch in (pair[1:], pair))
    return not first.operations == second.operations == both.operations


def _run_with_other_draws(sandbox: Sandbox, batch: Batch) -> Tensor:
    """Every run restores the generators, so a random model would repeat itself."""
    with generators_restored(sandbox.devices):
        for device in {CPU, *sandbox.devices}:
            torch.rand(1024, device=device)
        return sandbox.run(batch)
