"""A large dense covariance, in tables that hold only what a calibrated link reads.

A request's time goes into reading the tables, and `DenseForm`'s has S² entries.
"""

import torch
from torch import Tensor

from .base import ClosedForm, FormSpec, LastLayer, OutputCovariances, Reads
from .dense import times_each

_FEWEST_WEIGHTS = 1500  # below them the table is read too soon to matter


class MarginalForm(ClosedForm):
    """Gives each number that is read as a quadratic form of the features, with a small root."""

    roots: Tensor

    def __init__(self, layer: LastLayer, root: Tensor, gains: Tensor, spec: FormSpec) -> None:
        """`root` and `gains` are `DenseForm`'s."""
        super().__init__()
        by_unit = layer.matrix_of(root.T).movedim(0, 2)
        read = gains[:1] if spec.reads is Reads.GAPS else gains
        forms = [(unit * prior) @ unit.T for prior in read for unit in by_unit]
        if spec.reads is Reads.GAPS:
            by_unit -= by_unit.mean(dim=0)
            forms += [sum((unit * prior) @ unit.T for unit in by_unit) for prior in gains]
        values, vectors = torch.linalg.eigh(torch.stack(forms))
        self.keep(roots=(vectors * values.clamp(min=0).sqrt()[:, None]).to(spec.dtype))
        self.units = len(by_unit)
        self.reads = spec.reads
        self.row_elements = 2 * values.numel()

    @staticmethod
    def pays(layer: LastLayer, size: int, reads: Reads) -> bool:
        """Whether it is quicker than `DenseForm` for `size` selected weights."""
        units = layer.form.outputs
        is_large = size >= max(_FEWEST_WEIGHTS, units * layer.form.inputs)
        return reads is not Reads.EVERYTHING and is_large and 3 < units <= layer.form.inputs

    def forward(self, features: Tensor) -> OutputCovariances:
        forms = times_each(features, self.roots).double().square().sum(dim=2)
        if self.reads is Reads.VARIANCES:
            return OutputCovariances(forms.unflatten(0, (-1, self.units)).mT)
        return OutputCovariances(forms[: self.units].T[None], centred_total=forms[self.units :])
