"""`output=` as a key, an index or a function."""

import warnings
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import (
    Detector,
    Wrapped,
    assert_predicted,
    curvature,
    every_structure,
    everything,
    quiet,
    with_prior,
)
from tests.helpers.problems.posterior import normal

pytestmark = quiet

X, Y = normal(7, 4), torch.arange(7) % 3
LABELS = Wrapped(Detector(), lambda result: result["label"])
Both = namedtuple("Both", "label box")


def fit(model, output, subnet=None, **options):
    subnet = everything(model) if subnet is None else subnet
    return sl.fit(model, [(X, Y)], "classification", subnet, output=output, **options)


def mixed(result):
    return result["label"] * result["box"][:, :1].exp()


@every_structure
def test_a_function_matches_and_is_asked_for_again(structure, tmp_path):
    model = Detector()
    laplace, wrapped = fit(model, mixed, structure=structure), Wrapped(model, mixed)
    wanted = with_prior(curvature(wrapped, X, "classification", structure))
    assert_matches(laplace.precision(), wanted)
    laplace.save(path := tmp_path / "posterior")
    assert_predicted(sl.load(path, model, output=mixed).predict(-X), wrapped, -X, laplace)
    with pytest.raises(sl.CheckpointError, match=r"load\(..., output=\)"):
        sl.load(path, model)
    for other in "label", "box", lambda result: 1.01 * mixed(result), lambda result: result.missing:
        with pytest.raises(sl.CheckpointError, match="does not give the tensor"):
            sl.load(path, model, output=other)


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (lambda label, box: {"logits": box, "label": label}, "label"),
        (lambda label, box: [box, label, None], 1),
        (lambda label, box: (box, label), -1),
        (Both, "label"),
        (Both, 0),
        (lambda label, box: SimpleNamespace(label=label, logits=box), "label"),
    ],
)
def test_keys_and_indices_are_saved(pack, output, tmp_path):
    model = Detector(pack)
    fit(model, output).save(path := tmp_path / "posterior")
    laplace = sl.load(path, model)
    assert_matches(laplace.precision(), with_prior(curvature(LABELS, X, "classification", "full")))
    assert_predicted(laplace.predict(X[:2]), LABELS, X[:2], laplace)
    with pytest.raises(sl.CheckpointError, match="pass none"):
        sl.load(path, model, output=lambda result: torch.ones(1, 3))


def test_a_function_that_cannot_be_compared_warns(tmp_path):
    def refusing(label, box):
        assert (label != its_logits).any()
        return label, box

    model = Detector(refusing)
    made_up = torch.arange(1, 5, dtype=torch.float64)[None] * (5**0.5 - 1) / 2 % 1
    its_logits = LABELS(made_up).detach()

    def scaled(factor):
        return lambda result: factor * result[0]

    fit(model, scaled(2)).save(path := tmp_path / "posterior")
    with warnings.catch_warnings(action="error"):
        sl.load(path, model, output=scaled(2))
    for other in scaled(3), scaled(torch.tensor(2)), lambda result: -result[0]:
        with pytest.warns(sl.SubnetlapWarning, match="may not be the fit's"):
            sl.load(path, model, output=other)


def test_jacobians_and_plans_take_it():
    model = Detector()
    subnet, (J, _) = sl.Subnet.whole(model), oracle.jacobian(LABELS, X, everything(model))
    plan = sl.plan(model, subnet, X, output="label")
    assert_matches(sl.jacobian(model, subnet, X, plan, output="label")[0], J)
    assert_matches(sl.gramian(model, subnet, X, output="label"), torch.tensordot(J, J, ([2], [2])))
    with pytest.raises(sl.SubnetlapError, match="another output"):
        sl.jacobian(model, subnet, X, plan, output="box")


@pytest.mark.parametrize(
    "selector", [sl.select.Greedy(6), sl.select.Swag(6, snapshots=2, steps_between=2)]
)
def test_selectors_choose_as_for_a_wrapper(selector):
    wanted = selector(LABELS, [(X, Y)], "classification").indices
    assert selector(Detector(), [(X, Y)], "classification", output="label").indices.equal(wanted)
    assert fit(Detector(), "label", selector).subnet.indices.equal(wanted)


def test_the_last_layer_is_that_of_the_output():
    subnet = fit(Detector(), "label", sl.select.LastLayer()).subnet
    assert list(subnet.counts) == ["label.weight", "label.bias"]


@pytest.mark.parametrize(
    ("model", "output", "words"),
    [
        (Detector(), None, r"dict with \['label', 'box'\].*output="),
        (Detector(), "boxes", r"no 'boxes'.*\['label', 'box'\]"),
        (Detector(lambda *both: both), 2, "a tuple of 2"),
        (LABELS, 0, r"f\[:, 0\]"),
        (Detector(), lambda result: result["label"].argmax(1), "output= gave one torch.int64"),
        (Detector(), lambda result: result["label"] - result["label"].mean(0), "mixes examples"),
        (Detector(), lambda result: result["label"].softmax(1), "already probabilities"),
        (Detector(), 1.5, "a key, an index or a function"),
    ],
)
def test_mistakes(model, output, words):
    with pytest.raises(sl.SubnetlapError, match=words):
        fit(model, output)
