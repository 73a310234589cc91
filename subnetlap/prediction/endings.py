"""Where each generated sequence ends. Its result does not say which end tokens `generate` got."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True, eq=False)
class Endings:
    """The ids, each (n,) on the CPU, that are known to end a sequence, and to fill it up."""

    ends: Tensor
    fillers: Tensor
    are_given: bool  # whether the user named the `ends`; else they are the model's defaults

    def is_real(self, tokens: Tensor, is_likeliest: Tensor) -> Tensor:
        """Which new `tokens` (sequences, new) come up to and with their sequence's end.

        `is_likeliest` says of each whether the model preferred it to all others.
        """
        is_end = torch.isin(tokens, self.ends)
        if self.are_given:
            return is_end.cumsum(dim=1) - is_end.long() == 0
        # Only a last run of one token can be filler, and the first token never is.
        in_run = (tokens != tokens[:, -1:]).flip(1).cumsum(dim=1).flip(1) == 0
        in_run[:, 0] = False
        starts_run = in_run & ~pad(in_run[:, :-1], (1, 0))
        follows_end = in_run & pad(is_end[:, :-1], (1, 0))

        # A greedy search takes only the likeliest token, which tells its own from any filler.
        is_greedy = (is_likeliest | in_run).all()
        is_chosen = is_greedy & (is_likeliest | ~in_run).all(dim=1, keepdim=True)
        is_filler = torch.isin(tokens, self.fillers)
        may_fill = is_filler | is_end | (in_run.sum(dim=1, keepdim=True) > 1)
        another_went_on = is_greedy & is_likeliest.all(dim=1).any()

        begins_filling = follows_end & (is_filler | is_end | ~is_chosen)
        begins_filling |= starts_run & is_filler & ~is_end & ~is_chosen
        begins_filling |= starts_run & may_fill & another_went_on & ~is_likeliest
        return begins_filling.cumsum(dim=1) == 0
