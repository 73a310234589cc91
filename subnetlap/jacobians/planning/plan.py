"""The plan as a user sees it: which engine computes which tensor's rows, and why."""

from dataclasses import dataclass, field

from ...errors import check_choice
from .findings import Findings


@dataclass(frozen=True)
class Plan:
    """The engine of each selected tensor, and the reason for it.

    Get one from `plan` or `Laplace.plan`. Pass it as `engine=` to `jacobian`, `gramian` or
    `gradients.per_example` to skip the trials that it has been through.

    Attributes:
        engines: "layerwise", "forward", "functional" or "loop", by the tensor's name.
        reasons: why each quicker engine was passed over and this one taken, by the tensor's name.

    Warning:
        The weights may change between calls that share a plan; the model's code must not.

    >>> model, x = nn.Linear(3, 2), torch.randn(4, 3)
    >>> subnet = sl.Subnet.whole(model)
    >>> plan = sl.plan(model, subnet, x)
    >>> plan.engines
    {'weight': 'layerwise', 'bias': 'layerwise'}
    >>> sl.jacobian(model, subnet, x, engine=plan)[0].shape
    torch.Size([4, 2, 8])
    """

    engines: dict[str, str]
    reasons: dict[str, str]
    findings: Findings | None = field(default=None, repr=False, compare=False)  # for our own use

    def __repr__(self) -> str:
        width = max(map(len, self.engines), default=0)
        lines = [f"  {n:<{width}}  {e:<10}  {self.reasons[n]}" for n, e in self.engines.items()]
        return "\n".join(["Plan: tensor, engine, reason", *lines])


def check_engine(engine: str) -> None:
    """Refuse a name that is no engine's."""
    check_choice("engine", engine, ("auto", "layerwise", "forward", "functional", "loop"))
