"""Which inputs to label next, by the variance that their labels would remove from other inputs.

Begin at steps.py. measuring.py says what one label measures, shortlist.py cuts a large pool down,
and greedy.py picks from that by conditioning in function space.

A *candidate* is an input of the pool, and a *target* is an input whose prediction matters.
"""

from .shortlist import Reader
from .steps import REPLAYS, choose

__all__ = ["REPLAYS", "Reader", "choose"]
