"""Which rows are summed: the empirical Fisher, the Monte Carlo estimate, and clipping."""

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import oracle
from tests.helpers.problems.labelled import convolutional, dense, problem
from tests.helpers.zoo import ENGINES

STRUCTURES = ["full", "gram", "diag"]


def stored(G, structure):
    return G.diag().diag() if structure == "diag" else G


def terms(p, curvature):
    """Each example's share of the curvature, (examples, S, S)."""
    J, f = p.jacobian
    if curvature == "ggn":
        return torch.stack([p.precision([row]) - p.eye for row in range(len(f))])
    slopes = f.softmax(dim=1) - F.one_hot(p.y.cpu(), f.shape[1])
    gradients = torch.einsum("bc,bcs->bs", slopes, J)
    return gradients[:, :, None] * gradients[:, None]


@pytest.mark.parametrize(
    ("engine", "structure"),
    [
        *(("auto", each) for each in STRUCTURES),
        *zip(ENGINES, ["full", "gram", "diag", "full"], strict=True),
    ],
)
@pytest.mark.parametrize("curvature", ["ggn", "ef"])
def test_any_engine_with_any_directions_and_storage(device, curvature, engine, structure):
    p = convolutional(device=device)
    laplace = p.fit(curvature=curvature, engine=engine, structure=structure)
    precision = stored(terms(p, curvature).sum(dim=0), structure) + p.eye
    oracle.assert_matches(laplace.precision(), precision)
    p.assert_predicted(laplace.predict(p.x), precision)


def test_the_monte_carlo_estimate_is_unbiased(device):
    p = dense(device=device, size=8)
    exact, copies = p.precision() - p.eye, 100
    data = [(p.x.repeat(copies, 1), p.y.repeat(copies))]
    fits = [p.fit(data, curvature="mc", seed=seed) for seed in range(30)]
    estimates = torch.stack([fit.precision().cpu() - p.eye for fit in fits]) / copies
    error = estimates.std(dim=0) / len(fits) ** 0.5
    assert ((estimates.mean(dim=0) - exact).abs() < 5 * error).all()
    # Independent draws for the copies of an example give 1% here; shared ones would give 10%.
    assert error.norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("shape", "mc_samples"), [((5,), 1), ((2, 5), 3)], ids=["flat", "sequence"]
)
def test_the_monte_carlo_draws_depend_on_the_seed_alone(device, shape, mc_samples):
    p = problem(lambda: dense().model, shape, "classification", device, size=20)
    options = {"curvature": "mc", "mc_samples": mc_samples, "seed": 7}
    expected = p.fit(p.batches(9), **options).precision()
    for laplace in (
        p.fit(p.batches(1), **options),
        p.fit(memory_limit=1, **options),
        p.fit(memory_limit=8000, **options),
        p.fit(structure="gram", engine="loop", **options),
        p.fit(p.batches(2)[:2], **options).update(p.batches(2)[2:]),
    ):
        oracle.assert_matches(laplace.precision(), expected)
    assert not torch.allclose(p.fit(**options | {"seed": 8}).precision(), expected)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("curvature", ["ggn", "ef"])
@pytest.mark.parametrize(("size", "memory_limit"), [(20, 2**30), (None, 2**30), (None, 1)])
def test_clip_bounds_each_examples_rows(device, structure, curvature, size, memory_limit):
    p = dense(device=device, size=size)
    each = terms(p, curvature)
    squares = each.diagonal(dim1=1, dim2=2).sum(dim=1)
    bound = squares.median().sqrt()
    G = torch.einsum("b,bst->st", (bound**2 / squares).clamp(max=1), each)
    laplace = p.fit(structure=structure, curvature=curvature, clip=bound, memory_limit=memory_limit)
    oracle.assert_matches(laplace.precision(), stored(G, structure) + p.eye)


def test_clip_comes_before_the_noise_and_stays_for_updates(device):
    p = dense("regression", device)
    laplace = p.fit(p.batches()[:1], clip=0.01, noise_std=0.5).update(p.batches()[1:])
    oracle.assert_matches((laplace.precision().cpu() - p.eye).trace(), 9 * 0.01**2 / 0.5**2)
