"""One lock for every look at a model's weights, and every pass through one.

A pass swaps the weights of modules that several models may share, and sets flags of the whole
process. Two passes at once would each restore what the other had set. So such changes last only
while the lock is held: they are undone whenever it is given up, and in a forked child.

A thread holds the lock for as long as it has a claim on it. Nothing counts how often it was taken,
so every step here is safe to repeat, and one that an interrupt cut short is simply run again.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from inspect import GEN_RUNNING, getgeneratorstate

Change = Callable[[], AbstractContextManager[object]]


class _Claim:
    """One `holding` block, and the change that is in force while it has the lock."""

    def __init__(self, change: Change) -> None:
        self.thread = threading.get_ident()
        self.has_ended = False
        self._change = change
        self._in_force: Generator[None, None, None] | None = None

    def _inside_change(self) -> Generator[None, None, None]:
        with self._change():
            yield

    def apply(self) -> None:
        """Put the change in force."""
        self._in_force = self._inside_change()
        next(self._in_force)

    def undo(self) -> None:
        """Undo the change, if it is in force."""
        # It is left running only in a forked child, by a thread that does not exist there.
        if self._in_force and getgeneratorstate(self._in_force) != GEN_RUNNING:
            self._in_force.close()

    def end(self) -> None:
        """Undo the change for good, and release the lock if no other claim is left."""
        self.has_ended = True
        self.undo()
        if self in _claims:
            _claims.remove(self)
        if not _claims:
            _release()


_lock = threading.RLock()
_claims: list[_Claim] = []  # those of the thread that holds the lock, oldest first


@contextmanager
def holding(change: Change) -> Iterator[None]:
    """Hold the lock inside the context `change()`, which is left and remade around `released`."""
    claim = _Claim(change)
    try:
        _lock.acquire()
        _claims.append(claim)
        claim.apply()
        yield
    finally:
        try:
            claim.end()
        except BaseException:
            claim.end()
            raise


@contextmanager
def locked() -> Iterator[None]:
    """Hold the lock, so that no other thread's pass has swapped the weights. It is re-entrant."""
    with holding(nullcontext):
        yield


@contextmanager
def released() -> Iterator[None]:
    """Give up the lock for the user's code, with models and flags as the user has them."""
    claims = _claims_of_this_thread()
    if not claims:
        yield
        return
    try:
        _undo_all()
        _release()
        yield
    finally:
        try:
            _resume(claims)
        except KeyboardInterrupt:  # the blocks that it unwinds through expect to have the lock
            _resume(claims)
            raise


def _claims_of_this_thread() -> list[_Claim]:
    return [claim for claim in _claims if claim.thread == threading.get_ident()]


def _undo_all() -> None:
    for claim in reversed(_claims):
        claim.undo()
    _claims.clear()


def _release() -> None:
    """Release the lock however often this thread took it, which may be never."""
    with suppress(RuntimeError):  # raised once the thread does not own it
        while True:
            _lock.release()


def _resume(claims: list[_Claim]) -> None:
    _lock.acquire()
    _undo_all()  # whatever an interrupted attempt left in force
    _claims.extend([claim for claim in claims if not claim.has_ended])
    for claim in _claims:
        claim.apply()
    if not _claims:  # a generator that held the lock was closed in the meantime
        _release()


def _forget_other_threads() -> None:
    """A forked child has only the forking thread, so no other will ever finish its pass."""
    global _lock
    if not _claims_of_this_thread():
        _lock = threading.RLock()
        _undo_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
