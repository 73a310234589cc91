# SHIM: import from .features and .combined
from typing import Any

from . import combined
from .features import NoveltyFeatures, as_field, is_flat, share_of_prior

__all__ = ["Novelty", "NoveltyFeatures", "as_field", "is_flat", "share_of_prior"]


class Novelty(combined.Novelty):
    @classmethod
    def fit(cls, features: Any, examples: Any, state: Any = None) -> Any:
        return super().fit(features, examples, state)

    def saved(self) -> Any:
        return super().saved().tensors
