"""Reward models: fitted on pairs, and asked about single inputs."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import (
    assert_predicted,
    curvature,
    every_structure,
    everything,
    quiet,
    with_prior,
)
from tests.helpers.problems.posterior import mlp, normal, seeded
from tests.helpers.zoo.case import Net

pytestmark = quiet


class Reward(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 1)
        seeded(self)

    def forward(self, tokens, scale=1.0):
        return self.head(self.body(tokens * scale).tanh().mean(dim=1))


MODEL = Reward()
GAP = Net(lambda net, first, second: net.model(second) - net.model(first), model=MODEL)
FIRST, SECOND, Y = normal(8, 2, 3), normal(8, 5, 3, seed=1), torch.arange(8) % 3 // 2


@every_structure
def test_pairs_of_different_lengths_match(structure, tmp_path):
    named = structure in ("gram", "kron")
    first, second = ({"tokens": each} if named else each for each in (FIRST, SECOND))
    data = [((first, second), Y.double() if named else Y)]
    fitted = sl.fit(MODEL, data, "preference", everything(MODEL), structure=structure)
    fitted.save(tmp_path / "posterior")
    laplace, pair = sl.load(tmp_path / "posterior", MODEL), (FIRST, SECOND)
    total = curvature(GAP, pair, "bernoulli", structure)
    assert_matches(laplace.precision(), with_prior(total))
    assert_matches(laplace.update(data).precision(), with_prior(2 * total))
    (J, f), theta = (
        oracle.jacobian(GAP, pair, everything(GAP)),
        oracle.weights(GAP, everything(GAP)),
    )
    complexity = theta @ theta + laplace.precision().logdet()
    assert_matches(
        laplace.log_evidence(), oracle.log_likelihood(f, Y, "bernoulli") - complexity / 2
    )
    assert_predicted(laplace.predict(second), MODEL, SECOND, laplace)

    deviation = oracle.output_covariance(J, laplace.precision())[:, 0].sqrt()
    points = torch.special.ndtri((torch.arange(2000.0).double() + 0.5) / 2000)
    chance = (f + deviation * points).sigmoid().mean(dim=1)
    assert_matches(laplace.compare(first, second).probs[:, 1], chance, 2e-3)
    assert_matches(laplace.compare(data).probs[:, 0], 1 - chance, 2e-3)


def test_tuning_calibration_and_evaluation_take_pairs(tmp_path):
    model = mlp(outputs=1)

    def pairs(count, seed):
        first, second = normal(count, 4, seed=seed), normal(count, 4, seed=seed + 50)
        chance = ((model(second) - model(first)).detach()[:, 0] / 3).sigmoid()
        return [((first, second), chance.bernoulli(generator=torch.Generator().manual_seed(seed)))]

    laplace, test = sl.fit(model, pairs(200, 0), "preference"), pairs(800, 2)
    laplace.calibrate(pairs(400, 1)).save(tmp_path / "posterior")
    tuned, calibrated = laplace.tune(pairs(400, 1)), sl.load(tmp_path / "posterior", model)
    before, *after = (each.evaluate(test).scores["nll"] for each in (laplace, tuned, calibrated))
    assert all(each["laplace"].value < before["laplace"].value for each in after)
    (first, second), y = test[0]
    sets = calibrated.compare(first, second).prediction_set(0.9)
    assert 0.85 < sets.gather(1, y.long()[:, None]).double().mean() < 0.96
    assert_predicted(calibrated.predict(first[:3]), model, first[:3], calibrated, 1e-7)
    assert 0.05 < (calibrated.predict(first).novelty_p_value <= 0.1).double().mean() < 0.16
    assert calibrated.sample_outputs(first[:3], 4).shape == (4, 3, 1)


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_a_calibrated_comparison_is_symmetric(structure):
    def pairs(seed):
        """The first is always the one preferred, as such data is usually stored."""
        return [((normal(60, 2, 3, seed=seed), normal(60, 5, 3, seed=seed + 1)), torch.zeros(60))]

    laplace = sl.fit(MODEL, pairs(2), "preference", structure=structure).calibrate(pairs(4))
    forwards, backwards = laplace.compare(FIRST, SECOND), laplace.compare(SECOND, FIRST)
    assert_matches(forwards.probs, backwards.probs.flip(1))
    assert_matches(forwards.novelty, backwards.novelty)
    with pytest.raises(sl.SubnetlapError, match="bias=True is for"):
        laplace.calibrate(pairs(4), bias=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fitted: fitted.predict((FIRST, FIRST)), r"call compare\(first"),
        (lambda fitted: fitted.predict([((FIRST, FIRST), Y)]), r"call compare\(first"),
        (lambda fitted: fitted.compare(FIRST), "two inputs"),
        (lambda fitted: fitted.compare(iter([FIRST]), iter([SECOND])), "batches of pairs"),
        (lambda fitted: fitted.compare(FIRST, SECOND[:3]), r"\[3, 8\] examples"),
        (lambda fitted: fitted.compare(FIRST, {"tokens": SECOND}), "the same form"),
        (lambda fitted: fitted.tune([(FIRST, Y)]), r"\(\(first, second\), y\)"),
        (lambda fitted: fitted.update([((FIRST, SECOND), 2 * Y - 1)]), "Label -1 in batch 0"),
        (lambda fitted: fitted.evaluate([((FIRST, SECOND), Y)], unfamiliar=FIRST), "only predict"),
        (lambda fitted: fitted.sample_targets(FIRST, 2), "no preference to draw"),
        (lambda _: sl.fit(mlp(inputs=3), [((FIRST, FIRST), Y)], "preference"), "one reward"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(sl.SubnetlapError, match=words):
        call(sl.fit(MODEL, [((FIRST, SECOND), Y)], "preference", [0, 1]))
