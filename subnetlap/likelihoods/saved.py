"""A likelihood in a file's header, and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import CheckpointError
from ..model.heads import HeadForm
from .base import FoldedLikelihood
from .heads import HeadsLikelihood
from .registry import LIKELIHOODS, name_of


def describe(likelihood: FoldedLikelihood) -> dict[str, Any]:
    """The likelihood as JSON, without its noise's factor. Of a user's own there is only a name."""
    if isinstance(likelihood, HeadsLikelihood):
        form = likelihood.form
        heads = [describe(head) for head in likelihood.heads]
        places = {"keys": list(form.keys), "length": form.length, "axes": list(likelihood.axes)}
        return {"name": "heads", "heads": heads, **places}
    name = name_of(likelihood)
    if name is None:
        return {"name": "custom", "type": likelihood.user_class or type(likelihood).__name__}
    return {"name": name, "options": likelihood.options()}


def restore(saved: Mapping[str, Any], given: FoldedLikelihood | None) -> FoldedLikelihood:
    """The likelihood that `describe` gave `saved` for. `given` is the one passed to `load`."""
    if saved["name"] == "heads":
        return _heads(saved, given)
    if saved["name"] == "custom":
        if given is None or describe(given) != saved:
            raise CheckpointError(
                f"The posterior was fitted with your own likelihood, a {saved['type']}, and a file "
                "holds no code; pass the same one as load(..., likelihood=)."
            )
        return given
    kind = LIKELIHOODS[saved["name"]]
    likelihood = kind.from_options(saved["options"])
    if given not in (None, likelihood, kind()):  # a bare name says nothing about the options
        as_public = repr(likelihood).replace("Likelihood(", "(")  # by the name that users know
        raise CheckpointError(
            f"The posterior's likelihood is {saved['name']!r}, as {as_public}; pass no other."
        )
    return likelihood


def given_on_loading(likelihood: FoldedLikelihood) -> FoldedLikelihood:
    """What to give `restore` for any posterior that was made alike, whatever its noise.

    That is the user's own code, and a bare likelihood of the same kind for the rest.
    """
    if isinstance(likelihood, HeadsLikelihood):
        return replace(likelihood, heads=tuple(map(given_on_loading, likelihood.heads)))
    return likelihood if name_of(likelihood) is None else type(likelihood)()


def _heads(saved: Mapping[str, Any], given: FoldedLikelihood | None) -> HeadsLikelihood:
    form = HeadForm(tuple(saved["keys"]), saved["length"])
    by_key = dict(zip(form.keys, saved["heads"], strict=True))
    if HeadForm.of(form.build(saved["heads"])) != form or len(saved["axes"]) != len(by_key):
        raise KeyError("likelihood")
    theirs: dict[Any, FoldedLikelihood] = {}
    if isinstance(given, HeadsLikelihood):
        theirs = dict(zip(given.form.keys, given.heads, strict=True))
    if given is not None and theirs.keys() != by_key.keys():
        raise CheckpointError(f"The posterior's likelihood is {form}; pass no other.")
    heads = tuple(restore(each, theirs.get(key)) for key, each in by_key.items())
    return HeadsLikelihood(form, heads, tuple(saved["axes"]))
