"""A fresh process for each contender, so that none meets another's caches or memory."""

import multiprocessing
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")


class ContenderError(RuntimeError):
    """A contender raised, was killed, or ran out of time."""


def preload(modules: Iterable[str]) -> None:
    """Import these once, in the idle process from which every contender is forked."""
    multiprocessing.get_context("forkserver").set_forkserver_preload(list(modules))


def isolated(call: Callable[[], T], timeout: float | None = None) -> T:
    """Return `call()`, computed in a fresh process. The call and its result must pickle."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, call))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise ContenderError(f"no result within {timeout} s")
        result = pickle.loads(receiver.recv_bytes())
        process.join(timeout=10)
    except EOFError:
        raise ContenderError("the process died, probably for lack of memory") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, ContenderError):
        raise result
    return result


def _answer(sender: Connection, call: Callable[[], object]) -> None:
    # The peers warn about their own internals, once per process.
    warnings.filterwarnings("ignore", "Full backward hook is firing|There is a performance drop")
    warnings.filterwarnings("ignore", category=FutureWarning, module="kronfluence")
    try:
        result = call()
    except Exception:
        result = ContenderError(traceback.format_exc())
    # Plain pickle copies tensors; multiprocessing's would share memory with a process that ends.
    sender.send_bytes(pickle.dumps(result))
