"""Telling a real change of the model from one that the fit does not depend on.

A tensor that the fit never read may take other values, come or go: a new fit would give the same
posterior. So may a cache that `forward` sets. The output probe must confirm either.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..errors import StalePosteriorError, in_brief
from ..subnet import is_plain_float
from .adapters import is_in_prompt_encoder
from .fingerprint import Fingerprint, Match, named_tensors, quick_digest
from .inventory import Inventory
from .output_probe import OutputProbe
from .sandbox import Call, Sandbox, sandboxed
from .usage import Usage


def stale_error(changed: str) -> StalePosteriorError:
    """Make the error for a model in which these tensors have changed."""
    return StalePosteriorError(
        "The posterior is stale: the model's weights or buffers have changed since the "
        f"fit ({changed}). Restore them, or fit again."
    )


def require_unchanged(
    fitted: Fingerprint, inventory: Inventory, call: Call, probe: OutputProbe | None
) -> None:
    """Refuse a live model that has really changed. If nothing has, one fast hash tells."""
    digest = quick_digest(inventory)
    for match in fitted.matched:
        # Setting an attribute may bring an unread tensor into use, as when adapters are switched.
        is_still_unread = not match.unread or match.attributes == inventory.snapshot.signature
        if match.model == id(call.model) and match.digest == digest and is_still_unread:
            return
    now = Fingerprint.of(call.model)
    changed = real_change(fitted, now, call, probe)
    if fitted.architecture != now.architecture:  # the subnet's positions have not followed that
        changed = changed or fitted.changed_in(now)
    if changed:
        raise stale_error(changed)
    unread = _unread_if_harmless(fitted, now) if fitted.tensors else []
    fitted.matched[:] = [Match(id(call.model), digest, inventory.snapshot.signature, tuple(unread))]


def real_change(
    fitted: Fingerprint, now: Fingerprint, call: Call, probe: OutputProbe | None
) -> str | None:
    """Say which tensors differ `now` in a way that matters to the fit; None if none do."""
    changed = fitted.changed_in(now)
    if changed is None or probe is None or not fitted.tensors or not fitted.differing(now):
        return changed
    needed = needed_by_fit(fitted, now)
    if needed:
        return in_brief(needed)
    unread = _unread_if_harmless(fitted, now)
    caches = [name for name in fitted.differing(now) if fitted.is_transient(name)]
    with sandboxed(call) as sandbox:
        usage = _watch(sandbox, [*unread, *caches])
        with sandbox.weights(_poisoned(sandbox, unread)):
            is_same_function = probe.matches(sandbox)
    true_caches = usage.rewritten.union(fitted.idle).intersection(caches)
    if usage.read - true_caches:
        return in_brief(sorted(usage.read - true_caches))
    return None if is_same_function else changed


def needed_by_fit(fitted: Fingerprint, now: Fingerprint) -> list[str]:
    """The tensors that differ `now`, and that no run of the model could show to be harmless."""
    excused = fitted.idle.union(folded(fitted, now))
    differing = [name for name in fitted.differing(now) if name in fitted.tensors]
    return [name for name in differing if name not in excused and not fitted.is_transient(name)]


def folded(fitted: Fingerprint, now: Fingerprint) -> list[str]:
    """The tensors of a prompt encoder that has been replaced by its result, if there is one.

    That result is the same for every input, so the probe's one example shows whether it changed.
    """
    names = list(filter(is_in_prompt_encoder, fitted.tensors))
    return [] if all(name in now.tensors for name in names) else names


@contextmanager
def changes_unread(fitted: Fingerprint, sandbox: Sandbox) -> Iterator[None]:
    """Refuse afterwards if the block's passes read a tensor whose change passed as harmless."""
    own = [match for match in fitted.matched if match.model == id(sandbox.model)]
    usage = _watch(sandbox, own[0].unread) if own and own[0].unread else None
    yield
    if usage is not None and usage.read:
        raise stale_error(in_brief(sorted(usage.read)))


class IdleTensors:
    """Finds the tensors that a fit does not depend on, as its data passes through a sandbox."""

    def __init__(
        self, sandbox: Sandbox, candidates: Iterable[str], selected: Iterable[int]
    ) -> None:
        names = list(named_tensors(sandbox.loan.inventory))
        self._candidates = frozenset(candidates).difference(names[at] for at in selected)
        self._usage = _watch(sandbox, self._candidates)

    def found(self) -> frozenset[str]:
        """Those of the candidates that the passes so far have not needed."""
        return self._candidates - (self._usage.read - self._usage.rewritten)


def _unread_if_harmless(fitted: Fingerprint, now: Fingerprint) -> list[str]:
    """The present tensors that differ, but for those that may be read all the same."""
    may_be_read = {*filter(fitted.is_transient, fitted.tensors), *folded(fitted, now)}
    differing = fitted.differing(now)
    return [name for name in differing if name in now.tensors and name not in may_be_read]


def _watch(sandbox: Sandbox, names: Collection[str]) -> Usage:
    tensors = named_tensors(sandbox.loan.inventory)
    return sandbox.watch({name: tensors[name] for name in names if name in tensors})


def _poisoned(sandbox: Sandbox, names: Collection[str]) -> dict[int, Tensor]:
    """NaN for each named weight, by position. It shows a use that passes no torch function."""
    weights = zip(named_tensors(sandbox.loan.inventory), sandbox.constants, strict=False)
    return {
        position: weight.new_full((), torch.nan).expand(weight.shape)
        for position, (name, weight) in enumerate(weights)
        if name in names and is_plain_float(weight)
    }
