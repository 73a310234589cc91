"""The one front of the engines: open a differentiator, and pass groups of examples through it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batches import Batch
from ..errors import SubnetlapError, in_brief, warn
from ..model.calling import ModelCall
from ..model.output_reader import OutputLike, OutputReader
from ..model.sandbox import sandboxed
from ..subnet import Subnet, bind, parts_of
from ..support.lock import holding
from ..support.memory import check_limit
from ..types import Engine, Indices
from .planning.findings import Findings
from .planning.plan import Plan, check_engine
from .session import Session


class Differentiator:
    """A model and a subnet, with what the guards have found. It copies no data and no weights.

    With `by_layer`, the rows of wholly selected weights come as `OuterProducts`.
    """

    def __init__(
        self,
        call: ModelCall,
        subnet: Subnet,
        engine: Engine,
        memory_limit: int,
        by_layer: bool = False,
    ) -> None:
        self.call = call
        self.model = call.model
        self.subnet = subnet
        self.memory_limit = check_limit(memory_limit)
        check_engine(engine)
        self.findings = Findings(call, subnet, engine, by_layer)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        subnet: Subnet | Indices,
        engine: Engine | Plan,
        memory_limit: int,
        output: OutputLike | OutputReader | None = None,
    ) -> "Differentiator":
        """Make one from a public call's arguments. It shares the findings behind a `Plan`."""
        subnet = bind(subnet, model)
        reader = OutputReader.of(output)
        if not isinstance(engine, Plan):
            return cls(ModelCall(model, output=reader), subnet, engine, memory_limit)
        findings = engine.findings
        if findings is None or findings.call.model is not model or findings.subnet != subnet:
            raise SubnetlapError("The plan was made for another model or subnet; make a new one.")
        if findings.call.output != reader:
            raise SubnetlapError("The plan was made for another output=; pass the same to both.")
        findings.allow_for_new_weights(model)
        differentiator = cls(findings.call, findings.subnet, findings.engine, memory_limit)
        differentiator.findings = findings
        return differentiator

    def anew(self) -> "Differentiator":
        """A copy that has found nothing yet, as chunks' sizes and trials hold for one device."""
        old = self.findings
        return type(self)(self.call, self.subnet, old.engine, self.memory_limit, old.by_layer)

    @property
    def plan(self) -> Plan:
        """The engines that were last used. A later change of plan leaves it as it is."""
        note = ""
        if any(profile.branches for profile in self.findings.profiles.values()):
            note = "; one example at a time, as the model branches on its values"
        reasons = {name: reason + note for name, reason in self.findings.reasons.items()}
        return Plan(dict(self.findings.engines), reasons, self.findings)

    def assign_roles(self, batch: Batch) -> Batch:
        """Mark the shared inputs of a batch that no stream has read."""
        return self.call.examiner(self.memory_limit).assign_roles(batch)

    @contextmanager
    def open(self, differentiable: bool = False, shift: Tensor | None = None) -> Iterator[Session]:
        """Put the model in the sandbox for as long as the block lasts.

        With a `shift` (S,) of the selected weights, chunks have the outputs f + J · shift.
        """
        with sandboxed(self.call, self.findings.inventory) as sandbox, ExitStack() as stack:
            if differentiable:  # the fused kernels have no second derivative
                stack.enter_context(holding(partial(sdpa_kernel, SDPBackend.MATH)))
            yield Session(self.findings, sandbox, self.memory_limit, differentiable, shift)

    def warn_of_unused_tensors(self, reached_elsewhere: Iterable[set[int]] = ()) -> None:
        """Warn of selected tensors that no output has depended on, here or on another rank."""
        reached = self.findings.reached.union(*reached_elsewhere)
        unused = [part.name for part in parts_of(self.subnet) if part.position not in reached]
        if unused:
            warn(
                f"The outputs never depended on {', '.join(unused)}: the module is not called, or "
                "its result is unused or detached. Those Jacobian columns are zero; leave them out."
            )

    def warn_of_detached_weights(self) -> None:
        """Warn of selected tensors whose columns hold only a part of the outputs' derivative."""
        profiles = self.findings.profiles.values()
        partial_columns = self.findings.reached & {at for each in profiles for at in each.detached}
        names = [part.name for part in parts_of(self.subnet) if part.position in partial_columns]
        if names:
            warn(
                f"The model detaches a function of {in_brief(names)}, as DoRA does its norm. The "
                "Jacobian is autograd's, which leaves that path out, so it is not the outputs' "
                "true derivative, and the variances follow it. Remove the detach in eval mode, or "
                "select other weights, such as DoRA's magnitudes or the last layer."
            )
