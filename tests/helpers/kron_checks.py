"""A Kronecker fit, and the comparison of its factors with the oracle's."""

import torch

import subnetlap as sl
from tests.helpers.kron_oracle import curvature_of, kronecker_blocks
from tests.helpers.oracle import assert_matches


def fit(model, data, likelihood="classification", subnet=None, **options):
    subnet = sl.Subnet.whole(model) if subnet is None else subnet
    return sl.fit(model, data, likelihood, subnet, structure="kron", **options)


def kronecker_modules(laplace):
    lines = (line.split() for line in repr(laplace).splitlines() if "×" in line)
    return {words[0].rstrip(",").rpartition(".")[0] for words in lines}


def assert_factors(laplace, model, x, likelihood, names=None, real=None, tolerance=1e-9):
    curvature, blocks = curvature_of(laplace), kronecker_blocks(model, x, likelihood, real)
    columns = {int(index): column for column, index in enumerate(laplace.subnet.indices)}
    assert kronecker_modules(laplace) >= set(names or blocks)
    for name in names or blocks:
        own = torch.tensor([columns[int(index)] for index in blocks[name][0]])
        wanted = torch.zeros(len(own), len(curvature), dtype=torch.float64)
        wanted[:, own] = blocks[name][1]
        assert_matches(curvature[own] + 1e-4, wanted + 1e-4, tolerance)  # adding the prior rounds
