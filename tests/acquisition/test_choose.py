"""`choose`, against a greedy search in weight space, and on pools that need a shortlist."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from subnetlap.structures.full import FullCovariance
from tests.helpers import oracle
from tests.helpers.choosing_oracle import gap_rows, greedy
from tests.helpers.peak import peak_of
from tests.helpers.problems.heads import Detector, every_structure, everything, quiet
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.problems.language import causal, text
from tests.helpers.problems.posterior import Poisson, mlp
from tests.helpers.problems.whole_batches import nodes
from tests.helpers.second_device.comparing import assert_same_on_devices

pytestmark = quiet


def class_picks(laplace, J, logits, n, real=None):
    """The oracle's picks. Outputs without positions get one."""
    if logits.ndim == 2:
        J, logits = J[:, None], logits[:, None]
    rows, targets = gap_rows(J, logits, laplace.precision(), real)
    return greedy(laplace.precision(), rows, n, targets)


def linear(features, outputs=1, **options):
    """A posterior that is all but its unit prior, whose rows are the inputs."""
    model = nn.Linear(features, outputs, bias=False).double()
    x = torch.zeros(2, features, dtype=torch.float64)
    return sl.fit(model, x, "regression", structure="full", noise_std=0.1, **options)


@every_structure
@pytest.mark.parametrize("outputs", [1, 3])
def test_real_targets_match_the_oracle(structure, outputs):
    p = dense("regression", outputs=outputs, size=None if structure == "kron" else 30, examples=30)
    noise = torch.tensor([0.4, 0.1, 0.8])[:outputs].double()
    laplace = p.fit((p.x[:5], p.y[:5]), structure=structure, noise_std=noise, temperature=2.0)
    rows = p.jacobian[0] / noise[:, None] / 2**0.5
    picks = laplace.choose(p.x, 30)
    assert picks.dtype == torch.int64
    assert picks.tolist() == greedy(laplace.precision(), rows, 30)
    aimed = laplace.choose(p.x[4:], 8, targets=p.x[:4])
    assert aimed.tolist() == greedy(laplace.precision(), rows[4:], 8, rows[:4])


@every_structure
def test_classes_match_the_oracle(structure):
    p = convolutional(size=None if structure == "kron" else 30, examples=24)
    laplace = p.fit((p.x[:6], p.y[:6]), structure=structure)
    assert laplace.choose(p.x, 12).tolist() == class_picks(laplace, *p.jacobian, 12)
    rows, targets = gap_rows(*(each[:, None] for each in p.jacobian), laplace.precision())
    aimed = laplace.choose(p.x[4:], 6, p.x[:4])
    assert aimed.tolist() == greedy(laplace.precision(), rows[4:], 6, targets[:4])


def test_each_yes_or_no_is_a_gap_and_class_weights_play_no_part():
    p = dense("bernoulli", examples=16)
    laplace = p.fit(likelihood=sl.likelihoods.Bernoulli(pos_weight=3.0))
    J, logits = (torch.stack([each, 0 * each], dim=2) for each in p.jacobian)
    assert laplace.choose(p.x, 8).tolist() == class_picks(laplace, J, logits, 8)


def test_a_predicted_noise_counts():
    p = dense("regression", outputs=2, examples=16)
    laplace = p.fit((p.x, p.y[:, :1]), likelihood="heteroscedastic")
    J, f = p.jacobian
    rows = torch.stack([J[:, 0] * (-f[:, 1:] / 2).exp(), J[:, 1] / 2**0.5], dim=1)
    assert laplace.choose(p.x, 8).tolist() == greedy(laplace.precision(), rows, 8)


def test_a_moved_mean_gives_the_margins_there():
    p = dense(examples=16)
    laplace = p.fit().update(p.batches(), move_mean=True)
    wanted = class_picks(laplace, p.jacobian[0], laplace.predict(p.x).mean, 8)
    assert laplace.choose(p.x, 8).tolist() == wanted != class_picks(laplace, *p.jacobian, 8)


def test_tokens_count_without_their_padding_and_in_batches_of_any_length():
    model, tokens = causal(7), text(12, 5, seed=0, vocabulary=7)
    laplace = sl.fit(model, [{"input_ids": tokens, "labels": tokens}], "next_token", range(30, 70))
    mask = (torch.arange(5) < torch.tensor([3, 2, 3, 3, 2, 3, 5, 4, 3, 5, 2, 4])[:, None]).long()
    x = {"input_ids": tokens, "attention_mask": mask}
    J, f = oracle.jacobian(model, x, range(30, 70))
    wanted = class_picks(laplace, J[:, :-1], f[:, :-1], 6, real=mask[:, 1:])
    ragged = [{name: x[name][at] for name in x} for at in ((slice(6), slice(3)), slice(6, None))]
    assert laplace.choose(x, 6).tolist() == laplace.choose(ragged, 6).tolist() == wanted


def test_many_outputs_are_folded_into_a_few_rows():
    # The outputs are independent, so a sum of k of them is one output with k times the variance.
    pool = normal(20, 4)
    sums = torch.tensor([3.0] * 4 + [2.0] * 4).sqrt().diag()
    rows = torch.einsum("ko,ni->nkoi", sums, pool / 0.1).flatten(2)
    assert linear(4, outputs=20).choose(pool, 6).tolist() == greedy(torch.eye(32), rows, 6)


def test_a_graph_offers_all_its_nodes():
    case = nodes()
    laplace = case.fit()
    assert laplace.choose(case.batch, 5).tolist() == class_picks(laplace, *case.jacobian, 5)


def test_preferences_choose_pairs():
    model, first, second = mlp(1), normal(12, 4), normal(12, 4, seed=2)
    laplace = sl.fit(model, [((first, second), torch.arange(12) % 2)], "preference")
    sides = [oracle.jacobian(model, x, everything(model)) for x in (first, second)]
    J, f = (torch.cat(pair, dim=1) for pair in zip(*sides, strict=True))
    assert laplace.choose([(first, second)], 6).tolist() == class_picks(laplace, J, f, 6)
    with pytest.raises(sl.SubnetlapError, match="batches of pairs"):
        laplace.choose(first, 6)


def test_a_large_pool_gives_the_same_picks_in_every_form():
    p = dense()
    laplace, pool = p.fit(), normal(1100, 5)
    dataset = TensorDataset(pool)
    wanted = laplace.choose(pool, 5)
    for form in pool.numpy(), pool.split(300), iter(pool.split(400)), DataLoader(dataset, 500):
        assert torch.equal(laplace.choose(form, 5), wanted)
    shuffled = DataLoader(TensorDataset(p.x), 4, shuffle=True)
    assert torch.equal(laplace.choose(pool[:50], 5, shuffled), laplace.choose(pool[:50], 5, p.x))


def test_thousands_of_copies_do_not_crowd_out_the_other_inputs():
    eye = torch.eye(6, dtype=torch.float64)
    pool = torch.cat([30 * eye[:1].expand(3000, -1), eye[1:]])
    picks = linear(6).replace(noise_std=1e-3).choose(pool, 6)
    assert sorted(pool[picks].argmax(dim=1).tolist()) == list(range(6))


@pytest.mark.parametrize("is_aimed", [False, True])
def test_the_shortlist_finds_the_few_inputs_that_matter(is_aimed):
    pool = torch.cat([normal(4000, 4), torch.zeros(4000, 3)], dim=1)
    needles = [17, 2100, 3999]
    pool[needles] = (1 if is_aimed else 50) * torch.eye(7, dtype=torch.float64)[4:]
    picks = linear(7).choose(pool, 3 if is_aimed else 7, pool[needles] if is_aimed else None)
    assert set(needles) <= set(picks.tolist())


def test_a_shortlist_removes_nearly_as_much_variance_as_the_whole_pool():
    pool = normal(1200, 12) * torch.linspace(0.1, 2, 12)
    laplace = linear(12)

    def variance_left(picks):
        return laplace.update(pool[picks]).predict(pool).variance.sum()

    best = greedy(laplace.precision(), pool[:, None] / 0.1, 24)
    assert variance_left(laplace.choose(pool, 24)) < 1.3 * variance_left(best)
    assert variance_left(list(range(24))) > 2 * variance_left(best)


def test_rows_that_do_not_fit_together_give_the_same_picks(monkeypatch):
    p = dense("regression", outputs=2, examples=20)
    laplace = p.fit(structure="full", memory_limit=2**16)
    sizes, between = [], FullCovariance.between

    def counting(self, rows, *others):
        sizes.append(sum(map(len, rows)))
        return between(self, rows, *others)

    monkeypatch.setattr(FullCovariance, "between", counting)
    assert laplace.choose(p.x, 8).tolist() == greedy(laplace.precision(), p.jacobian[0], 8)
    assert max(sizes) < 40


def test_many_picks_keep_to_the_memory_limit():
    limit = 2**24
    laplace, pool = linear(3, outputs=8, memory_limit=limit), normal(300, 3)
    picks, peak = peak_of(lambda: laplace.choose(pool, 70), with_numpy=True)
    assert len(picks.unique()) == 70 and peak < limit


def test_inputs_without_variance_come_last():
    pool = torch.zeros(8, 3, dtype=torch.float64)
    pool[5, 0] = 1
    picks = linear(3).choose(pool, 8)
    assert picks[0] == 5 and sorted(picks.tolist()) == list(range(8))


def test_a_pool_that_changes_is_noticed():
    class Changing:
        def __init__(self, *readings):
            self.readings = list(readings)

        def __iter__(self):
            yield self.readings.pop(0) if self.readings[1:] else self.readings[0]

    laplace, pool = linear(3), normal(8, 3)
    with pytest.raises(sl.SubnetlapError, match="read 8 inputs, and then 5"):
        laplace.choose(Changing(pool, pool[:5]), 2)
    with pytest.warns(sl.SubnetlapWarning, match="other inputs the second time"):
        laplace.choose(Changing(pool, pool.flip(0)), 2)


def test_mistakes_name_the_cure():
    p = dense()
    laplace = p.fit()
    broken = p.x.index_fill(0, torch.tensor([4]), torch.nan)
    heads = {"label": "classification", "box": "regression"}
    y = {"label": torch.arange(6) % 3, "box": normal(6, 2)}
    x, tokens = normal(6, 4), text(2, 3, seed=0)
    own = sl.fit(mlp(), [(x, torch.ones(6, 3))], Poisson(), range(9))
    language = sl.fit(causal(), [tokens], "next_token", range(9), curvature="mc")
    for cause, posterior, *arguments in [
        ("n must be", laplace, p.x, 0),
        ("only 9 inputs", laplace, p.x, 10),
        ("only 9 inputs", laplace, p.x, 10, p.x),
        ("empty", laplace, p.x[:0], 1),
        ("empty", laplace, p.x, 1, []),
        ("row 4", laplace, broken, 1),
        ("row 4", laplace, broken, 1, p.x),
        ("shuffle=False", laplace, DataLoader(TensorDataset(p.x), 4, shuffle=True), 1),
        ("output=", sl.fit(Detector(), [(x, y)], heads, range(9)), x, 1),
        ("built-in likelihood", own, x, 1),
        ("AnswerTokens", language, tokens, 1),
    ]:
        with pytest.raises(sl.SubnetlapError, match=cause):
            posterior.choose(*arguments)


@pytest.mark.second_device
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_on_other_devices(likelihood):
    def compute(p):
        laplace = p.fit()
        picks = torch.cat([laplace.choose(p.x, 2), laplace.choose(p.x, 2, p.x[:2])])
        assert picks.is_cpu
        return [picks.float().to(p.model[0].weight.device)]

    def make():
        return nn.Sequential(nn.Linear(5, 2))

    assert_same_on_devices(compute, problem(make, (5,), likelihood, examples=4))
