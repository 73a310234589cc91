"""Running tests in a process that has the second device."""

import gc
import importlib
import multiprocessing
import os
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

import subnetlap as sl
from tests.helpers.second_device.backend import install


class Worker:
    """The process starts with the first test, and again after a crash."""

    def __init__(self):
        self._pool = None

    def run(self, test, arguments):
        """The arguments must pickle."""
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, initializer=_start)
        try:
            failure = self._pool.submit(_run, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            self._pool, failure = None, "The second device's process crashed."
        if failure:
            pytest.fail(failure, pytrace=False)

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()


def _start():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch takes one kind of accelerator at a time
    torch.set_num_threads(1)
    gc.set_threshold(50_000)
    warnings.simplefilter("ignore", sl.SubnetlapWarning)
    install()


def _run(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None
