"""Targets that are made up for training inputs which have none. The GGN is the same for any."""

from dataclasses import replace

from torch import Tensor

from ..activations.products import Product, showing_products
from ..data.batches import Batch
from ..data.labelling import with_packed, with_part
from ..errors import SubnetlapError
from ..likelihoods.axes import squeezed
from ..likelihoods.labels import targets_of
from ..model.sandbox import Sandbox
from .curvature import CurvatureSpec


def with_placeholders(
    batch: Batch, spec: CurvatureSpec, sandbox: Sandbox, shape: tuple[int, ...]
) -> tuple[Batch, CurvatureSpec]:
    """The batch with targets for outputs of this `shape`, and with any noise that it came with.

    The spec that comes with it knows the class axis, for the next batch.
    """
    if spec.class_dim is None and spec.likelihood.link.is_softmax and len(squeezed(shape)) > 1:
        spec = replace(spec, class_dim=_axis_of_units(sandbox, batch, shape))
    spec, layout = spec.for_outputs(shape)
    labelled = spec.likelihood.labels.with_placeholders(batch, layout)
    if labelled is None:
        raise SubnetlapError(
            "This data has no targets, but the likelihood's curvature may depend on them, as it "
            "does with class weights; pass batches (inputs, targets)."
        )
    if batch.target_parts:
        noise = with_part(batch, 1)
        labelled = with_packed(labelled, [targets_of(labelled), targets_of(noise)])
    return labelled, spec


def _axis_of_units(sandbox: Sandbox, batch: Batch, shape: tuple[int, ...]) -> int | None:
    """Where the last layer puts its units, if the outputs have as many there and nowhere else."""
    axis = units = 0

    def see(product: Product, result: object) -> None:
        nonlocal axis, units
        if isinstance(result, Tensor):
            axis = 1 if product.is_convolution else len(shape)
            units = result.shape[1 if product.is_convolution else -1]

    sandbox.run(batch[:1].to(sandbox.device), showing_products(see))
    over_tokens = batch.token_axes[0] if batch.token_axes else ()
    fitting = [at for at, size in enumerate(shape, 1) if size == units and at not in over_tokens]
    return axis if fitting == [axis] else None
