"""What a fit over several ranks adds: checking that they agree, and merging their sums.

Every rank calls these at the same point. With no process group they change nothing.
"""

import hashlib
from dataclasses import replace

import torch
from torch import Tensor

from ..likelihoods.saved import describe
from ..model.fingerprint import Fingerprint
from ..model.output_reader import OutputReader
from ..posterior.state import FitState, Totals
from ..support.ranks import Ranks
from .accumulate import Accumulator
from .arguments import FitArguments


def require_same_fit(arguments: FitArguments, fingerprint: Fingerprint, ranks: Ranks) -> None:
    """Refuse ranks that were given different models or arguments."""
    ranks.require_same("weights or buffers", "load the same model on all", fingerprint)
    spec = arguments.spec
    output = arguments.call.output.saved()
    if OutputReader.restored(output) is None:  # a function's values, such as a device, may differ
        output = {}
    likelihood = describe(spec.likelihood), spec.likelihood.noise.factor, output
    settings = spec.kind, spec.mc_samples, spec.clip, arguments.structure, arguments.temperature
    selector = type(arguments.selector).__name__
    ranks.require_same("arguments to fit", "pass the same on all", (likelihood, settings, selector))


def require_same_posterior(state: FitState, ranks: Ranks) -> None:
    """Refuse ranks that are about to add data to different posteriors."""
    if ranks.group is None:
        return
    prior = _digest(state.subnet.indices, *state.prior.precision.values, *state.prior.mean.values)
    ranks.require_same("subnets or priors", "pass the same on all", prior)
    # Before any data, "auto" may have begun as another structure on a rank with a longer shard.
    structure = state.curvature.name if state.totals.examples else None
    shift = None if state.shift is None else _digest(state.shift)
    history = state.totals, structure, state.noise, state.temperature, shift
    ranks.require_same("posteriors", "update the same one on all", history)


def merge_sums(sums: Accumulator, ranks: Ranks) -> None:
    """Make every rank's accumulator hold the sums of all."""
    if ranks.group is None:
        return
    axis = None if sums.sketch is None else sums.spec.class_dim  # only data shows it
    ranks.require_same("class axes", "pass class_dim to fit", axis)
    reports = ranks.gather((sums.totals, axis, sums.arity, sums.curvature.kept_rows))
    totals, axes, arities, rows = zip(*reports, strict=True)
    sums.totals = replace(sum(totals, Totals()), drawn=max(total.drawn for total in totals))
    sums.arity = max(arities)
    axis = next((axis for axis in axes if axis is not None), sums.spec.class_dim)
    sums.spec = replace(sums.spec, likelihood=sums.spec.likelihood.agreed_by(ranks), class_dim=axis)
    sums.curvature = ranks.together(lambda: sums.curvature.for_rows(sum(rows)))
    _merge_residual_squares(sums, ranks, have_data=[total.examples > 0 for total in totals])
    sums.curvature.merge(ranks)


def _merge_residual_squares(sums: Accumulator, ranks: Ranks, have_data: list[bool]) -> None:
    """The noise groups stay apart only if every rank with any data has kept the same ones."""
    reports = ranks.gather(sums.residual_squares if sums.curvature.noise_groups else None)
    squares = [r for r, has in zip(reports, have_data, strict=True) if has and r is not None]
    sums.residual_squares = None
    count = 0
    if len(squares) == sum(have_data) and len({tensor.shape for tensor in squares}) == 1:
        sums.residual_squares = torch.stack(squares).sum(dim=0)
        count = squares[0][..., 0].numel()
    ranks.together(lambda: sums.keep_noise_groups(count))


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
