"""`Laplace.tune`: the prior and the noise of the highest evidence, or the lowest validation NLL.

Both criteria first find the best factors that are common to the whole prior and to all the noise.
A separate search goes on from there, with a factor for each prior group and noise group. It
minimises a differentiable model of its criterion, and a result counts only if the criterion itself
agrees. Where the model is right only near its centre, it is made again around the result.
"""

from .evidence import by_evidence
from .head_noise import with_likeliest_head_noise
from .space import DEFAULT_BOUNDS, Options
from .validation import by_validation

__all__ = ["DEFAULT_BOUNDS", "Options", "by_evidence", "by_validation", "with_likeliest_head_noise"]
