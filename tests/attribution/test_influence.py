"""`influence`, against a loop of plain autograd and a dense inverse."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from subnetlap.structures import gram
from subnetlap.structures.kron.separable import separated
from tests.helpers import oracle
from tests.helpers.attribution_oracle import gradients
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.peak import peak_of
from tests.helpers.problems.heads import Detector, Wrapped, every_structure, everything
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.problems.language import causal, text
from tests.helpers.problems.posterior import mlp, seeded
from tests.helpers.problems.whole_batches import nodes
from tests.helpers.second_device.comparing import assert_same_on_devices


def assert_influence(laplace, data, g, queries, query_g, tolerance=1e-9):
    solved = torch.linalg.solve(laplace.precision(), g.T)
    assert_matches(laplace.influence(data), (g * solved.T).sum(dim=1), tolerance)
    assert_matches(laplace.influence(data, queries), query_g @ solved, tolerance)


def gradients_of(model, x, y, likelihood, indices=None, **noise):
    J, f = oracle.jacobian(model, x, everything(model) if indices is None else indices)
    return gradients(J, f, y, likelihood, **noise)


@every_structure
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_each_structure_matches_the_oracle(structure, likelihood):
    p = convolutional(likelihood, size=None if structure == "kron" else 30)
    noise = {"noise_std": 0.4} if likelihood == "regression" else {}
    laplace = p.fit((p.x[:6], p.y[:6]), structure=structure, temperature=2.0, **noise)
    g = gradients(*p.jacobian, p.y, likelihood, **noise)
    assert_influence(laplace, (p.x[:6], p.y[:6]), g[:6], p.batches(), g)


def test_a_positive_score_is_the_rise_in_loss_without_the_example():
    x = normal(403, 2)
    y = x.sum(dim=1, keepdim=True) + normal(403, 1, seed=2)

    def ridge(rows):
        return torch.linalg.solve(x[rows].T @ x[rows] + torch.eye(2), x[rows].T @ y[rows])

    def losses(weights):
        return (x[400:] @ weights - y[400:]).square()[:, 0] / 2

    model = nn.Linear(2, 1, bias=False)
    model.weight.data = ridge(slice(400)).T
    data = x[:400], y[:400]
    scores = sl.fit(model, data, "regression").influence(data, (x[400:], y[400:]))
    assert_matches(scores[:, 0], losses(ridge(slice(1, 400))) - losses(model.weight.T), 0.05)


def test_a_layer_with_kronecker_factors_forms_no_gradient():
    model, x, y = mlp(inputs=150, hidden=150), normal(40, 150) / 12, torch.arange(40) % 3
    laplace = sl.fit(model, (x, y), "classification", everything(model), structure="kron")
    g = sl.gradients.per_example(model, x, y, "classification")
    wanted = g @ laplace.covariance_times(g).T
    for queries, expected in ((x[:7], y[:7]), wanted[:7]), (None, wanted.diagonal()):
        scores, operations = recorded(laplace.influence, (x, y), queries)
        assert_matches(scores, expected)
        assert operations.largest < 2 * len(laplace.subnet)


@pytest.mark.parametrize("decades", [1, 6, 20])
def test_separated_variances_keep_their_digits_over_any_range(decades):
    left, right = 10 ** (decades * normal(2, 600).sin() / 2)
    left[:5] = right[:5] = 0
    for ridge in 1e-6, 1.0, 1e6:
        of_left, of_right = separated(left, right, ridge, 1e-13)
        assert (of_left.T @ of_right * (left.outer(right) + ridge) - 1).abs().max() < 1e-12
    assert len(separated(0 * left, right, 1.0, 1e-13)[0]) == 1
    assert separated(left[:9], right[:9], 1.0, 1e-13) is None


@every_structure
def test_many_queries_keep_to_the_memory_limit_and_read_the_data_once(structure):
    model, x, y = mlp(inputs=20, hidden=20), normal(300, 20), torch.arange(300) % 3
    limit = 2**21
    options = {"structure": structure, "memory_limit": limit}
    laplace = sl.fit(model, (x[:20], y[:20]), "classification", everything(model), **options)
    g = sl.gradients.per_example(model, x, y, "classification")
    wanted = g[:150] @ laplace.covariance_times(g).T
    scores, peak = peak_of(lambda: laplace.influence(iter([(x, y)]), iter([(x[:150], y[:150])])))
    assert_matches(scores, wanted)
    assert peak < 1.5 * limit


def test_many_layers_gradients_keep_to_the_memory_limit():
    layers = [nn.Conv1d(24, 24, 7, padding=3) for _ in range(20)]
    model = seeded(nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 2)), 0.15)
    x, y, limit = normal(24, 24, 2), torch.arange(24) % 2, 2**23
    options = {"structure": "diag", "memory_limit": limit}
    laplace = sl.fit(model, (x[:4], y[:4]), "classification", everything(model), **options)
    on_itself = laplace.influence((x[:2], y[:2]))
    scores, peak = peak_of(lambda: laplace.influence((x, y), (x[:2], y[:2])))
    assert_matches(scores.diagonal(), on_itself)
    assert peak < 0.8 * limit


def test_a_weak_prior_in_data_space_needs_few_gradients_at_once(monkeypatch):
    monkeypatch.setattr(gram, "_MOST_ROOTS", 0)
    monkeypatch.delattr(gram.GramCovariance, "_root")
    model, x, y = seeded(nn.Linear(20, 1, bias=False), 1e-3), 1000 * normal(5, 20), normal(5, 1)
    laplace = sl.fit(model, (x, y), "regression", structure="gram", prior_precision=1e-3)
    kernel, residuals = x @ x.T, model(x) - y
    wanted = residuals * torch.linalg.solve(kernel + 1e-3 * torch.eye(5), kernel) * residuals.T
    assert_matches(laplace.influence((x, y), (x, y)), wanted, 1e-7)


@pytest.mark.parametrize("structure", ["kron", "gram"])
def test_a_transformer_with_lora_at_any_padding(structure):
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 12}
    base = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    lora = peft.LoraConfig(r=2, target_modules=["q_lin", "v_lin"], modules_to_save=["classifier"])
    model = seeded(peft.get_peft_model(base, lora), 0.4)
    mask = (torch.arange(5) < torch.tensor([5, 3, 4, 2])[:, None]).long()
    x, y = {"input_ids": torch.randint(12, (4, 5)), "attention_mask": mask}, torch.arange(4) % 2
    data = [x | {"labels": y}]
    short = {name: value[1::2, :3] for name, value in x.items()} | {"labels": y[1::2]}
    laplace = sl.fit(model, data, "classification", structure=structure)
    assert sum("lora" in name for name in laplace.subnet.counts) == 4
    g = gradients_of(model, x, y, "classification", laplace.subnet.indices)
    assert_influence(laplace, data, g, [short, *data], torch.cat([g[1::2], g]), 1e-7)


def test_a_language_model_scores_whole_sequences():
    model, tokens = causal(7), text(4, 3, seed=0, vocabulary=7)
    laplace = sl.fit(model, [tokens], "next_token", structure="kron", curvature="mc")
    J, f = oracle.jacobian(model, tokens, laplace.subnet.indices)
    g = gradients(J[:, :-1], f[:, :-1], tokens[:, 1:], "classification")
    assert_influence(laplace, [tokens], g, [tokens[:2]], g[:2])


def test_heads_add_their_gradients():
    model, x = Detector(), normal(6, 4)
    y = {"label": torch.arange(6) % 3, "box": normal(6, 2, seed=2)}
    likelihood = {"label": "classification", "box": "regression"}
    laplace = sl.fit(model, [(x, y)], likelihood, everything(model), noise_std={"box": 0.5})
    label, box = (Wrapped(model, lambda out, key=key: out[key]) for key in y)
    g = gradients_of(label, x, y["label"], "classification")
    g += gradients_of(box, x, y["box"], "regression", noise_std=0.5)
    assert_influence(laplace, [(x, y)], g, [(x, y)], g)


def test_preferences_score_pairs():
    model, first, second, y = mlp(1), normal(6, 4), normal(6, 4, seed=2), torch.arange(6) % 2
    data = [((first, second), y)]
    sides = [oracle.jacobian(model, x, everything(model)) for x in (first, second)]
    g = gradients(
        *(torch.cat(pair, dim=1) for pair in zip(*sides, strict=True)), y, "classification"
    )
    assert_influence(sl.fit(model, data, "preference"), data, g, data, g)


def test_a_graph_scores_its_training_nodes_for_its_test_nodes():
    case = nodes()
    case.batch.train_mask = torch.arange(9) % 2 == 0
    case.batch.test_mask = ~case.batch.train_mask
    g = gradients(*case.jacobian, case.y, "classification")
    assert_influence(case.fit(), [case.batch], g[::2], [case.batch], g[1::2])


def test_a_moved_mean_gives_the_gradients_there():
    p = dense("regression")
    laplace = p.fit().update(p.batches(), move_mean=True)
    g = gradients(p.jacobian[0], laplace.predict(p.x).mean, p.y, "regression")
    assert_influence(laplace, p.batches(), g, p.batches(), g)


def test_mistakes_name_the_cure():
    p = dense()
    laplace = p.fit()
    for data, queries in (p.x, None), (p.batches(), p.x), (p.batches(), [p.x]):
        with pytest.raises(sl.SubnetlapError, match="targets"):
            laplace.influence(data, queries)
    with pytest.raises(sl.SubnetlapError, match="empty"):
        laplace.influence(p.batches(), [])
    with pytest.warns(sl.SubnetlapWarning, match="shuffle=False"):
        laplace.influence(DataLoader(TensorDataset(p.x, p.y), 4, shuffle=True))


@pytest.mark.second_device
@pytest.mark.parametrize("structure", ["kron", "gram"])
def test_on_other_devices(structure):
    def compute(p):
        laplace = p.fit(structure=structure, prior_precision=30.0)
        data = p.x, p.y
        v = p.model[0].weight.new_ones(len(p.indices))
        results = [laplace.influence(data), laplace.influence(data, data)]
        if structure == "gram":
            results.append(laplace.leave_one_out(data).probs)
        with torch.no_grad():
            p.model[2].bias[0] += 1
        return [*results, laplace.covariance_times(v), laplace.penalty(p.model)]

    def make():
        return nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 3))

    wide = problem(make, (70,), "classification", examples=4)  # enough for separated variances
    assert_same_on_devices(compute, wide if structure == "kron" else dense(examples=4))


def test_examples_that_lack_their_own_noise_get_a_warning():
    p = dense("regression")
    sigma = torch.linspace(0.5, 2, len(p.x), dtype=torch.float64)
    laplace = p.fit((p.x, p.y, sigma), noise_std="per_example")
    at_unit_noise = gradients(*p.jacobian, p.y, "regression")
    scores = at_unit_noise @ laplace.precision().inverse() @ at_unit_noise.T
    found = laplace.influence((p.x, p.y, sigma), queries=(p.x, p.y))
    assert_matches(found, scores / (sigma * laplace.noise_std) ** 2)
    for queries in None, (p.x, p.y):
        with pytest.warns(sl.SubnetlapWarning, match="typical one"):
            laplace.influence((p.x, p.y), queries)
