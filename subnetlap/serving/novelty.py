"""A calibration's `Novelty`, in a few products."""

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..novelty.scores import OTHER_AXES, Novelty
from ..support.buffers import Constants


class ServedNovelty(Constants):
    """All but the profile's distance is affine, and is multiplied out here."""

    matrix: Tensor  # to the whitened profile, and then the other scores' weighted sum
    offsets: Tensor  # by class; the last is for any class beyond those seen
    gain: Tensor  # of the distance
    usual: Tensor  # the mean signs, which stand in for any that is NaN

    def __init__(self, novelty: Novelty) -> None:
        super().__init__()
        means, deviations = novelty.profile_moments
        whitener = novelty.whitener / deviations[:, None]
        weights = novelty.weights / novelty.score_moments[1]
        centres = means.new_zeros(int(novelty.classes[-1]) + 2, len(means))
        centres[novelty.classes] = novelty.class_means
        centres = (centres * deviations + means) @ whitener
        level = (novelty.score_moments[0] @ weights).expand(len(centres), 1)
        top = torch.cat([whitener.new_zeros(len(weights) - 1, len(means)), weights[1:, None]], 1)
        matrix = torch.cat([top, torch.cat([whitener, whitener.new_zeros(len(means), 1)], dim=1)])
        self.keep(matrix=matrix, offsets=-torch.cat([centres, level], dim=1), gain=weights[0])
        self.keep(usual=torch.cat([novelty.score_moments[0, 1:], means]))

    def forward(self, signs: Tensor, classes: Tensor) -> Tensor:
        """(n,), from the scores and then the profile of `NoveltyFeatures`, side by side."""
        matrix, offsets = self.matrix, self.offsets
        if signs.shape[1] != matrix.shape[0]:
            raise SubnetlapError(OTHER_AXES)
        missing, offsets = signs.isnan(), offsets[classes.clamp(max=offsets.shape[0] - 1)]
        own = torch.where(missing, self.usual, signs) @ matrix + offsets
        novelty = own[:, -1] + own[:, :-1].square().sum(dim=1).log1p() * self.gain
        return novelty.masked_fill(missing[:, 0], torch.nan)
