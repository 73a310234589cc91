"""Results that cannot fit are refused before the work, under a `ulimit` too."""

import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.support import memory
from tests.helpers.zoo import seeded


@contextmanager
def address_space(megabytes):
    """As under `ulimit -v`, with this much left."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the limit")
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def fitted(outputs, likelihood, **options):
    """A posterior, and the sizes of the batches that its model then sees."""
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, outputs))
        x = torch.randn(8, 4)
    y = model(x).detach()
    y = y.argmax(dim=1) if likelihood == "classification" else y
    laplace = sl.fit(model, [(x, y)], likelihood, **options)
    sizes = []
    model.register_forward_hook(lambda module, inputs, result: sizes.append(len(result)))
    return laplace, sizes


def test_too_many_examples_for_a_joint_covariance_get_no_rows(monkeypatch):
    laplace, sizes = fitted(2, "regression")
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**9)
    batches = iter(torch.randn(100_000, 4).split(500))
    with pytest.raises(sl.TooLargeError, match="joint covariance of 8,192 or more outputs"):
        laplace.predict(batches, joint=True)
    assert sum(sizes) < 20
    assert len(list(batches)) > 150


def test_a_joint_covariance_is_of_what_a_refilled_buffer_held():
    laplace, _ = fitted(2, "regression", memory_limit=2**12)  # in groups of two
    x = torch.randn(6, 4)
    buffer = torch.empty(2, 4)
    found = laplace.predict((buffer.copy_(part) for part in x.split(2)), joint=True)
    wanted = laplace.predict(x, joint=True)
    torch.testing.assert_close(found.joint_covariance, wanted.joint_covariance)


def test_results_that_will_not_fit_are_refused_from_the_first_chunk(monkeypatch):
    laplace, sizes = fitted(40, "regression")
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**9)
    monkeypatch.setattr("subnetlap.data.grouping._GROUP_EXAMPLES", 16)
    with pytest.raises(sl.TooLargeError, match="prediction for 100,000 examples"):
        laplace.predict(torch.randn(100_000, 4), covariance=True)
    assert sum(sizes) < 100


def test_a_ulimit_refuses_the_covariance_of_many_classes():
    laplace, sizes = fitted(10_000, "classification", subnet=sl.select.LastLayer(), curvature="mc")
    with address_space(500), pytest.raises(sl.TooLargeError, match=r"only 0\.\d GB.*top_k"):
        laplace.predict(torch.randn(30, 4), covariance=True)
    assert max(sizes) < 30


def test_a_ulimit_refuses_a_sequence_whose_own_pass_does_not_fit():
    class Attends(nn.Linear):
        def forward(self, x):
            return super().forward((x @ x.mT).softmax(dim=2) @ x)

    x = torch.randn(4, 6, 2)
    laplace = sl.fit(Attends(2, 1), [(x, x[..., :1])], "regression")
    long = torch.randn(1, 30_000, 2)
    with address_space(500), pytest.raises(sl.TooLargeError, match="predict ran out.*shorter"):
        laplace.predict(long)


def test_the_default_limit_gives_way_to_a_ulimit():
    devices = [torch.device("cpu")]
    with address_space(400):
        assert memory.limit_for_chunks(memory.DEFAULT_MEMORY_LIMIT, devices) == 2**27
        assert memory.limit_for_chunks(2**30, devices) == 2**30


def test_no_advice_to_pass_what_was_passed(monkeypatch):
    x = torch.randn(4, 6, 2)
    laplace = sl.fit(nn.Linear(2, 2), [(x, x)], "regression")
    with pytest.raises(AttributeError, match="only for flat outputs") as caught:
        _ = laplace.predict(x, covariance=True).covariance
    assert "covariance=True" not in str(caught.value)

    laplace, _ = fitted(1000, "classification")
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**6)
    with pytest.raises(sl.TooLargeError, match="Lower top_k"):
        laplace.predict(torch.randn(2, 4), top_k=999)
