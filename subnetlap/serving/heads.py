"""The module for several heads, where each of them is plain tensor code."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..model.heads import HeadForm
from .base import ServedModule


class HeadsModule(ServedModule):
    """The heads share one copy of the model, which each of them runs."""

    exportable = True

    def __init__(self, form: HeadForm, heads: Sequence[ServedModule]) -> None:
        super().__init__(heads[0].model)
        for head in heads:
            head.model = self.model
        self.form, self.heads = form, nn.ModuleList(heads)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.form.build([head(*args, **kwargs) for head in self.heads])
