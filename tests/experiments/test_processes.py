"""The benchmark's contenders run in processes of their own, whose failures are reported."""

import os
import time
from functools import partial

import pytest

from experiments.benchmark.measure import Options
from experiments.benchmark.processes import ContenderError, isolated


def test_each_call_has_a_fresh_process():
    assert len({os.getpid(), isolated(os.getpid), isolated(os.getpid)}) == 3


@pytest.mark.parametrize(
    ("call", "timeout", "message"),
    [
        (partial(int, "x"), None, "ValueError: invalid literal"),
        (partial(os._exit, 1), None, "died"),
        (partial(time.sleep, 60), 0.01, "no result within"),
    ],
)
def test_a_failure_names_its_cause(call, timeout, message):
    with pytest.raises(ContenderError, match=message):
        isolated(call, timeout)


def wait_a_minute(_options):
    time.sleep(60)


def test_a_deadline_shortens_a_contenders_time():
    with pytest.raises(ContenderError, match="no result within 0 s"):
        Options(deadline=time.monotonic()).run(wait_a_minute, timeout=30)
