"""The lock, and the changes that last only while it is held."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from inspect import CO_GENERATOR
from itertools import count
from threading import Event, Thread

import pytest

from subnetlap.support import lock
from subnetlap.support.lock import holding, locked, released

PATIENCE = 20


@contextmanager
def marked(marks, name):
    marks.append(name)
    try:
        yield
    finally:
        assert marks.pop() == name


def other_thread_gets_the_lock(seconds=PATIENCE):
    got = Event()
    Thread(target=locked()(got.set), daemon=True).start()
    return got.wait(seconds)


def test_nested_changes_are_undone_for_the_users_code_and_made_again():
    marks = []
    with holding(partial(marked, marks, "outer")), locked():
        with holding(partial(marked, marks, "inner")):
            with released():
                assert marks == [] and other_thread_gets_the_lock()
                with holding(partial(marked, marks, "the user's own call")):
                    assert marks == ["the user's own call"]
            assert marks == ["outer", "inner"]
        assert marks == ["outer"] and not other_thread_gets_the_lock(0.05)
    assert marks == [] and other_thread_gets_the_lock()


def test_a_thread_without_the_lock_releases_nothing():
    marks = []
    with holding(partial(marked, marks, "ours")), ThreadPoolExecutor(1) as pool:
        assert pool.submit(released()(marks.copy)).result(PATIENCE) == ["ours"]
        assert not other_thread_gets_the_lock(0.05)


def test_a_block_that_ends_while_the_lock_is_given_up_is_not_resumed():
    marks = []

    def holder():
        with holding(partial(marked, marks, "abandoned")):
            yield

    generator = holder()
    next(generator)
    with released():
        generator.close()
    assert marks == [] and other_thread_gets_the_lock()


def test_a_change_that_fails_to_be_undone_does_not_keep_the_lock():
    marks = []
    with pytest.raises(AssertionError), holding(partial(marked, marks, "ours")):
        marks.append("left over")
    assert other_thread_gets_the_lock()


@pytest.mark.parametrize("event", ["call", "c_return"])  # where CPython handles signals
def test_an_interrupt_anywhere_leaves_no_change_and_no_lock(event):
    marks = []

    def work():
        with holding(partial(marked, marks, "outer")), locked():
            with holding(partial(marked, marks, "inner")), released():
                assert marks == []
            assert marks == ["outer"]

    def is_interrupted(stop):
        steps = count(1)

        def interrupt(frame, kind, _):
            # Raised as a generator resumes, it would skip the `finally` that a real one meets.
            resumes = kind == "call" and frame.f_code.co_flags & CO_GENERATOR
            is_step = frame.f_code.co_filename == lock.__file__ and kind == event
            if is_step and not resumes and next(steps) == stop:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                work()
            finally:
                sys.setprofile(None)
            return False
        return True

    stop = 1
    while is_interrupted(stop):
        assert marks == [] and other_thread_gets_the_lock(), stop
        stop += 1
    assert stop > 15
