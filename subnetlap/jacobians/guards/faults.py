"""Why an engine would be wrong for a tensor."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ...errors import SubnetlapError
from ...subnet import TensorPart
from ...support.devices import is_out_of_memory

# By the tensor's position in `model.parameters()`, the reason that the plan shows.
Faults = dict[int, str]


def faults_for(parts: Iterable[TensorPart], reason: str) -> Faults:
    """The same fault for each of the parts."""
    return {part.position: reason for part in parts}


@contextmanager
def failures_as_faults(parts: Sequence[TensorPart], faults: Faults) -> Iterator[None]:
    """Turn an engine's exception into `faults` for the parts.

    What one engine cannot trace is a reason to use another, which meets any real error again.
    """
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError) as error:
        if isinstance(error, SubnetlapError) or is_out_of_memory(error):
            raise
        summary = str(error).strip().split("\n")[0].split(". ")[0][:90]
        faults |= faults_for(parts, f"it failed ({summary})")
