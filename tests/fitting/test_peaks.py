"""No call's real peak passes 1.5 times `memory_limit`, beside the posterior and the results."""

import functools
from itertools import product

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.tuning import search as tuning_search
from subnetlap.tuning import validation as tuning_validation
from tests.helpers.oracle import assert_matches
from tests.helpers.peak import peak_of
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
LIMIT = 2**23


@functools.cache
def images():
    """At once, the activations and the rows of these would each take several times the limit."""
    with seeded(0):
        body = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AvgPool2d(7)
        model, x = nn.Sequential(*body, nn.Flatten(), nn.Linear(128, 4)), torch.randn(72, 1, 32, 32)
        return model, x, torch.randint(4, (72,))


def fit(structure, limit=LIMIT):
    model, x, y = images()
    subnet = sl.select.Random(200) if structure == "full" else sl.Subnet.whole(model)
    options = {"structure": structure, "memory_limit": limit, "progress": False}
    return sl.fit(model, [(x, y)], "classification", subnet, **options)


@functools.cache
def fitted(structure):
    """With its decompositions, which belong to the posterior."""
    laplace = fit(structure).tune()
    laplace.predict(images()[1][:1])
    return laplace


CALLS = {
    "fit": lambda laplace, x, y: fit(laplace.structure),
    "predict": lambda laplace, x, y: laplace.predict(x),
    "tune": lambda laplace, x, y: laplace.tune([(x, y)]),
    "tune separately": lambda laplace, x, y: laplace.tune([(x, y)], separately=True),
    "calibrate": lambda laplace, x, y: laplace.calibrate([(x, y)]),
    "sampled link": lambda laplace, x, y: laplace.predict(x, "sampled", samples=60),
    "sample_targets": lambda laplace, x, y: laplace.sample_targets(x, 60),
}


@pytest.mark.parametrize(
    "call, structure",
    [
        *product(["fit", "predict", "tune", "tune separately", "calibrate"], ["full", "kron"]),
        ("sampled link", "full"),
        ("sample_targets", "kron"),
        ("fit", "gram"),
        ("tune", "gram"),
    ],
)
def test_each_call_stays_near_the_limit(call, structure, monkeypatch):
    monkeypatch.setattr(tuning_search, "_MOST_STEPS", 1)  # each step takes the same
    monkeypatch.setattr(tuning_validation, "_OFFSETS", {})
    laplace = fitted(structure)
    assert peak_of(lambda: CALLS[call](laplace, *images()[1:]))[1] < 1.5 * LIMIT


def test_the_measurement_sees_a_call_that_ignores_the_limit():
    assert peak_of(lambda: fit("full", limit=2**30))[1] > 1.5 * LIMIT


def test_tuning_on_an_example_of_a_thousand_classes():
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1000)), torch.randn(3, 6)
    data, limit = [(x, torch.tensor([1, 2, 3]))], 2**27
    options = {"curvature": "mc", "memory_limit": limit}
    laplace = sl.fit(model, data, "classification", range(56), **options)
    # The seven ridges of these bounds would take more than the limit at once.
    tuned, peak = peak_of(lambda: laplace.tune([(x[:1], data[0][1][:1])], bounds=(0.1, 10)))
    assert peak < limit
    assert 0.1 <= tuned.prior_precision <= 10.001


def test_ridges_one_at_a_time_give_the_same_optimum():
    with seeded(0):
        model, x = nn.Linear(6, 30).double(), torch.randn(12, 6).double()
        y = (3 * model(x) + 2 * torch.randn(12, 30)).argmax(dim=1)
    found = [
        sl.fit(model, [(x[:6], y[:6])], "classification", range(90), memory_limit=limit)
        .tune([(x[6:], y[6:].roll(1).where(torch.arange(6) < 2, y[6:]))])
        .prior_precision
        for limit in (1, 2**30)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-6)


SAMPLERS = {
    "link": lambda laplace, x, n: laplace.predict(x, "sampled", samples=n).probs,
    "sample": lambda laplace, x, n: laplace.sample(n, seed=0),
    "outputs": lambda laplace, x, n: laplace.sample_outputs(x, n, seed=0),
    "network": lambda laplace, x, n: laplace.sample_outputs(x, n, linearised=False, seed=0),
    "targets": lambda laplace, x, n: laplace.sample_targets(x, n, seed=0),
}


@pytest.mark.parametrize(
    "call, structure", [*((call, "diag") for call in SAMPLERS), ("link", "gram"), ("link", "kron")]
)
def test_samples_that_together_would_pass_the_limit(call, structure):
    """80 samples of 55,000 weights take 18 MB."""
    with seeded(0):
        model = nn.Sequential(nn.Linear(500, 108), nn.Tanh(), nn.Linear(108, 10))
        x, y = torch.randn(8, 500), torch.randint(10, (8,))
    small, large = (
        sl.fit(model, [(x, y)], "classification", sl.Subnet.whole(model), **options).tune()
        for options in ({"structure": structure, "memory_limit": n} for n in (LIMIT, 2**30))
    )
    result, peak = peak_of(lambda: SAMPLERS[call](small, x, 80), with_numpy=True)
    assert peak < 1.5 * LIMIT + result.nbytes
    assert_matches(result, SAMPLERS[call](large, x, 80), 1e-4)
