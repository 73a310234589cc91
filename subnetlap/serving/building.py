"""Choosing the module for a posterior."""

from dataclasses import replace
from itertools import chain

from torch import Tensor

from ..data.batches import Batch
from ..data.values import Arguments
from ..errors import UnsupportedModelError
from ..fitted import Fitted, Heads, Preference
from ..likelihoods.joined import naming_head
from ..model.attempts import attempt
from ..model.fingerprint import Fingerprint
from ..model.isolation import modules_restored
from ..model.pairs import sides_of
from ..prediction.closed_form.tail import NotLastLayer
from ..support.lock import locked
from ..support.modes import own_modes
from ..types import Inputs
from .base import HeadsModule, ServedModule
from .copying import private_copy, require_no_use_of, require_same_outputs
from .deciding import Promises, add_decisions
from .general import GeneralModule
from .tracing import NotTraceable, traceable_module


def to_module(
    fitted: Fitted, promises: Promises, *, backward: bool, example: Inputs | None
) -> ServedModule:
    """The module for any posterior: plain tensor code where that is possible."""
    if isinstance(fitted, Preference):
        pair = _made_up_call(fitted) if example is None else None
        if pair is not None:
            args, kwargs = sides_of(*pair)[0]
            example = kwargs or args
        fitted = fitted.rewards()
    promises.check(fitted)
    module: ServedModule
    if isinstance(fitted, Heads):
        heads = _traceable_heads(fitted, backward, example)
        module = heads or _module_of(fitted, backward=True, example=example)
    else:
        module = _module_of(fitted, backward, example)
    with own_modes():
        add_decisions(module, fitted, promises)
    return module


def _traceable_heads(fitted: Heads, backward: bool, example: Inputs | None) -> HeadsModule | None:
    call = _made_up_call(fitted) if example is None else None  # a view has none of its own
    if call is not None:
        example = call[1] or call[0]
    heads = []
    for index, view in enumerate(fitted.views()):
        with naming_head(fitted.form, index):
            heads.append(_module_of(view, backward, example))
        if not heads[-1].exportable:
            return None
    return HeadsModule(fitted.form, heads)


def _module_of(fitted: Fitted, backward: bool, example: Inputs | None) -> ServedModule:
    model = fitted.differentiator.model
    with own_modes(), locked():
        with fitted.session():  # the one check that the model is still that of the fit
            if example is None:
                call = _made_up_call(fitted)
            else:
                call = next(fitted.inputs(example, "Serve"))[:2].arguments()
        originals = list(chain(model.parameters(), model.buffers()))
        general = GeneralModule(private_copy(model), fitted)
        try:
            if call is None:
                general.check_on_first_call(originals)
                raise NotTraceable(
                    "no example showed which layer is last; pass one as to_module(example=)"
                )
            batch = general.as_batch(*call)
            _require_faithful_copy(fitted, general, batch)
            changed = _changed_by_call(general, batch, originals)
            if changed:
                general = GeneralModule(private_copy(model), fitted)
                raise NotTraceable(f"the model's forward changes its own {changed}")
            if fitted.state.likelihood.views():
                raise NotTraceable("not every head is a last layer that holds the whole subnet")
            profiles = fitted.differentiator.findings.profiles.values()
            has_branched = any(profile.branches for profile in profiles)
            return traceable_module(general, batch, backward=backward, has_branched=has_branched)
        except (NotTraceable, NotLastLayer) as reason:
            if not backward:
                raise UnsupportedModelError(
                    f"backward=False is not possible, as {reason}."
                ) from None
            general.reason = str(reason)
            return general


def _made_up_call(fitted: Fitted) -> Arguments | None:
    """The arguments that the fit made up for its output probe, which need no data."""
    probe = fitted.state.output_probe
    return None if probe is None else probe.made_up_call()


def _require_faithful_copy(fitted: Fitted, general: GeneralModule, batch: Batch) -> None:
    with replace(fitted, checks_model=False).session() as session:
        original = attempt(session.sandbox, batch)
    with general.fitted.session() as session:
        copied = session.sandbox.run(batch)
    if original.outputs is not None:
        require_same_outputs(original.outputs, copied, original.epsilon)


def _changed_by_call(general: GeneralModule, batch: Batch, originals: list[Tensor]) -> str | None:
    """Name a tensor that a call changes. Refuses a copy that reaches the `originals`."""
    model = general.model
    before = Fingerprint.of(model)
    with modules_restored(model):
        require_no_use_of(originals, model, general.output, *batch.clone().arguments())
        return before.changed_in(Fingerprint.of(model))
