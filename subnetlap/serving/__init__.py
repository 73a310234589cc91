"""`Laplace.to_module`: a posterior and a copy of its model, as one `nn.Module`."""

from ..fitted import Fitted, Heads, Preference
from ..likelihoods.joined import naming_head
from ..model.pairs import sides_of
from ..types import Inputs
from . import building
from .base import ServedModule
from .heads import HeadsModule


def to_module(fitted: Fitted, *, backward: bool, example: Inputs | None) -> ServedModule:
    """The module for any posterior. A view has no output probe, so it is checked on the fit's."""
    probe = fitted.state.output_probe
    call = None if example is not None or probe is None else probe.made_up_call()
    if isinstance(fitted, Preference):
        if call is not None:
            args, kwargs = sides_of(*call)[0]
            example = kwargs or args
        return building.to_module(fitted.rewards(), backward, example)
    if isinstance(fitted, Heads):
        for_views = example if call is None else call[1] or call[0]
        heads = []
        for index, view in enumerate(fitted.views()):
            with naming_head(fitted.form, index):
                heads.append(building.to_module(view, backward, for_views))
            if not heads[-1].exportable:
                heads.clear()
                return building.to_module(fitted, True, example)
        return HeadsModule(fitted.form, heads)
    return building.to_module(fitted, backward, example)
