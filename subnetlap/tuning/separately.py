"""SHIM: the old entry points."""

from functools import partial

from . import common

by_evidence = partial(common.by_evidence, separately=True)
by_validation = partial(common.by_validation, separately=True)
