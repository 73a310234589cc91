"""The monitor's promises on simulated novelties, and its answers from real posteriors."""

import math
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import kstest
from torch import nn

import subnetlap as sl
from experiments.quality import monitor as simulation
from subnetlap.monitoring import detector
from tests.helpers.problems.calibration import Problem

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")


def by_a_loop(usual, novelties, uniforms):
    """The p-values and the log sums, straight from their definitions."""
    seen, sums, p_values, log_sums = list(detector._bins(usual)), 0.0, [], []
    for value, uniform in zip(detector._bins(novelties), uniforms, strict=True):
        seen.append(value)
        p_values.append((sum(v > value for v in seen) + uniform * seen.count(value)) / len(seen))
        sums = (1 + sums) * np.exp(detector._log_bets(np.array(p_values[-1:]))[0])
        log_sums.append(math.log(sums @ detector._WEIGHTS))
    return p_values, log_sums


def test_the_sum_is_the_recursions_on_uniform_p_values_even_with_ties():
    rng = np.random.default_rng(0)
    usual, novelties, uniforms = rng.integers(4, size=5), rng.integers(4, size=300), rng.random(300)
    p_values, wanted = by_a_loop(usual, novelties, uniforms)
    test = detector.Detector.of(usual)
    pieces = [
        test.update(novelties[a:b], uniforms[a:b])[0] for a, b in [(0, 1), (1, 90), (90, 300)]
    ]
    np.testing.assert_allclose(np.concatenate(pieces), wanted, atol=1e-9)
    assert kstest(p_values, "uniform").pvalue > 0.05


def test_each_bet_is_a_density():
    p_values = (np.arange(200_000) + 0.5) / 200_000
    integrals = np.exp(detector._log_bets(p_values)).mean(axis=0)
    assert (integrals < 1 + 1e-9).all() and (integrals > 0.97).all()
    assert detector._WEIGHTS.sum() == pytest.approx(1)


def test_clean_streams_keep_the_rate_over_many_calibration_sets():
    rng = np.random.default_rng(0)
    lengths = [simulation.run(rng, examples=200, every=100, most=1500)[0] for _ in range(100)]
    assert 100 < np.mean(lengths) < 400


@pytest.mark.parametrize(("auroc", "most"), [(0.65, 300), (0.35, 300), (0.95, 30)])
@pytest.mark.parametrize("clean", [0, 500])
def test_a_shift_is_noticed_soon_and_dated(auroc, most, clean):
    rng = np.random.default_rng(1)
    runs = [simulation.run(rng, 200, 20_000, 1500, auroc, clean) for _ in range(15)]
    alarms, starts = np.array(runs).T
    assert 0 < np.median(alarms - clean) < most
    assert np.median(abs(starts - clean)) < most / 10


def calibrated(kind, **options):
    problem = Problem(kind)
    return problem, problem.fit(count=100, **options).calibrate([problem.draw(200)])


@pytest.mark.parametrize("kind", ["classification", "regression"])
def test_the_tuning_examples_novelties_are_like_new_ones(kind):
    problem = Problem(kind)
    laplace = problem.fit("full", 100)
    aurocs = []
    for _ in range(6):
        calibrated = laplace.calibrate([problem.draw(200)])
        usual = calibrated.monitor()._usual[0]
        assert len(usual) == 200
        new = calibrated.predict(problem.inputs(300)).novelty.numpy()
        aurocs.append((new[:, None] > usual).mean())
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.025)  # whose standard error is 0.011


@pytest.mark.parametrize(
    "kind", ["classification", "positions", "bernoulli", "regression", "heteroscedastic", "own"]
)
def test_it_reads_predictions_of_every_likelihood(kind):
    problem, laplace = calibrated(kind)
    monitor = laplace.monitor()
    assert not monitor.update(laplace.predict(problem.inputs(200)))
    assert (monitor.alarm_at, monitor.change_began) == (None, None)
    assert monitor.update(laplace.predict(problem.inputs(40, off_plane=1.0)))
    assert 190 <= monitor.change_began <= monitor.alarm_at < 220
    assert monitor.update(laplace.predict(problem.inputs(50)))  # it stays on
    monitor.reset()
    assert not monitor.update(laplace.predict(problem.inputs(50))) and monitor.requests == 50


def test_batches_saving_and_the_kind_of_answer_change_nothing(tmp_path):
    problem, laplace = calibrated("regression")
    x = torch.cat([problem.inputs(300), problem.inputs(30, off_plane=1.0)])
    answer = laplace.to_module(backward=False)(x)  # whose novelty is not `predict`'s
    whole = laplace.monitor()
    assert whole.update(answer)

    parts = laplace.monitor()
    for rows in torch.arange(330).split([1, 1, 200, 0, 128]):
        parts.update({name: values[rows].numpy() for name, values in answer.items()})
        save_file(parts.state_dict(), tmp_path / "state")
        parts = pickle.loads(pickle.dumps(laplace.monitor()))
        parts.load_state_dict(load_file(tmp_path / "state"))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())
    assert repr(parts) == repr(whole) and f"alarm at {whole.alarm_at}" in repr(whole)
    assert [line.get_label() for line in whole.plot().axes[1].lines][-1] == "alarm"

    with pytest.warns(sl.SubnetlapWarning, match="Make a monitor for each"):
        whole.update(laplace.predict(x))
    other = problem.fit().calibrate([problem.draw(200)]).monitor()
    with pytest.raises(sl.SubnetlapError, match="not the state of a monitor of this calibration"):
        other.load_state_dict(whole.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounded_answers_are_still_compared_with_their_own_modules_examples(dtype):
    problem, laplace = calibrated("regression")
    answer = laplace.to_module(backward=False)(problem.inputs(100))
    exact, rounded = laplace.monitor(), laplace.monitor()
    exact.update(answer)
    rounded.update({name: values.to(dtype) for name, values in answer.items()})
    assert rounded.state_dict().keys() == exact.state_dict().keys()


def test_uncalibrated_answers_get_a_warning():
    problem, laplace = calibrated("classification")
    plain, x = problem.fit(), problem.inputs(5)
    for answer in plain.predict(x), plain.to_module()(x):
        with pytest.warns(sl.SubnetlapWarning, match="have no novelty_p_value"):
            laplace.monitor().update(answer)


def test_its_memory_is_bounded_and_nan_is_unfamiliar():
    monitor = calibrated("classification")[1].monitor()
    monitor.update({"novelty": torch.zeros(1)})
    size = len(pickle.dumps(monitor))
    monitor.update({"novelty": torch.randn(20_000)})
    assert len(pickle.dumps(monitor)) < size + 100
    monitor.reset()
    assert monitor.update({"novelty": torch.full((20,), math.nan)})


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 6), nn.Linear(6, 3)
        self.table.weight.data[:2] *= 9  # padding, and a token that has no label

    def forward(self, input_ids, attention_mask):
        return self.head(self.table(input_ids))


def sentences(count, length):
    mask = torch.arange(length) < torch.randint(2, 6, (count, 1))
    tokens = torch.randint(2, 30, (count, length)) * mask
    tokens[:, 0] = 1
    labels = torch.randint(3, tokens.shape).masked_fill(tokens < 2, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def test_padding_and_tokens_without_labels_raise_no_alarm():
    laplace = sl.fit(Tagger(), [sentences(60, 5)], "classification").calibrate([sentences(200, 5)])
    batch = sentences(300, 20)
    answer = laplace.to_module(backward=False)(**batch)
    assert not laplace.monitor().update(laplace.predict(batch))
    assert not laplace.monitor().update(answer, mask=batch["attention_mask"])
    with pytest.warns(sl.SubnetlapWarning, match="mask=attention_mask"):
        assert laplace.monitor().update(answer)
    with pytest.raises(sl.SubnetlapError, match="mask has the shape"):
        laplace.monitor().update(answer, mask=torch.ones(300, 7))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        features = self.body(x).tanh()
        return {"kind": self.kind(features), "size": self.size(features)}


def test_heads_together_or_alone():
    def data(count):
        targets = {"kind": torch.randint(3, (count,)), "size": torch.randn(count, 1)}
        return [(torch.randn(count, 4), targets)]

    likelihood = {"kind": "classification", "size": "regression"}
    laplace = sl.fit(TwoHeads(), data(60), likelihood).calibrate(data(120))
    usual, strange = (laplace.predict(scale * torch.randn(60, 4)) for scale in (1, 9))
    for pick in lambda answer: answer, lambda answer: answer["size"]:
        monitor = laplace.monitor()
        assert not monitor.update(pick(usual)) and monitor.update(pick(strange))


def test_mistakes_name_the_cure():
    problem, laplace = calibrated("classification")
    with pytest.raises(sl.SubnetlapError, match="calibrate"):
        problem.fit().monitor()
    with pytest.raises(sl.SubnetlapError, match="number above 1"):
        laplace.monitor(false_alarm_every=0.01)
    with pytest.raises(sl.SubnetlapError, match="what predict or a served module returned"):
        laplace.monitor().update(torch.zeros(3))
