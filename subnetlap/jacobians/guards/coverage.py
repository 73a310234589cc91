"""The coverage guard: gradients reach a selected tensor only through uses that a rule took."""

from collections.abc import Collection, Sequence

from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from .faults import Faults


class CoverageGuard:
    """Watches one forward pass, in which the model holds `sentinels` for its selected tensors.

    A sentinel is a leaf with the tensor's values. A rule runs its use on the constant, so a
    sentinel enters the graph only where no rule did.
    """

    def __init__(self, sandbox: Sandbox, parts: Sequence[TensorPart]) -> None:
        self.sentinels = {
            part.position: sandbox.constants[part.position].detach().requires_grad_()
            for part in parts
        }
        self.parts_by_id = {id(self.sentinels[part.position]): part for part in parts}
        # Why a rule left a use alone. That is a fault only if the outputs depend on that use.
        self.declined: Faults = {}
        self._sandbox = sandbox

    def faults(
        self, leaves: Collection[int], untapped: Collection[int] = (), excused: bool = False
    ) -> Faults:
        """The tensors with a use that no rule took, from the ids of the graph's `leaves`.

        The graph reaches the positions `untapped` through derived weights that passed no tap.
        Those are `excused` where their plain gradient will do, as it does for one example.
        """
        if self._sandbox.differentiated:  # that backward pass used the constants again, unseen
            return dict.fromkeys(self.sentinels, "the model takes a gradient in forward")
        reached = {at for at, sentinel in self.sentinels.items() if id(sentinel) in leaves}
        faulty = reached.difference(untapped) if excused else reached.union(untapped)
        return {at: self.declined.get(at, "no rule covers a use of it") for at in sorted(faulty)}
