"""What cannot be guaranteed, bad input, and the file."""

import re

import pytest
import torch
from safetensors import safe_open

import subnetlap as sl
from subnetlap.storage.container import read_file, write_file
from tests.helpers.problems.decisions import TASKS

DECISIONS = {
    "set": ("classes", lambda prediction: prediction.prediction_set(0.95)),
    "accepted": ("classes", lambda prediction: prediction.accepted(0.2)),
    "p-value": ("classes", lambda prediction: prediction.novelty_p_value),
    "interval": ("regression", lambda p: torch.stack(p.interval(0.95, conformal=True), dim=1)),
}
X = TASKS["classes"].draw(50, 5)[0]


@pytest.mark.parametrize("decision", DECISIONS)
def test_without_calibration_the_error_names_calibrate(decision):
    name, decide = DECISIONS[decision]
    with pytest.raises(sl.SubnetlapError, match="calibrate"):
        decide(TASKS[name].fitted.predict(X))
    with pytest.warns(sl.SubnetlapWarning):
        changed = TASKS[name].calibrated.replace(prior_precision=2.0).predict(X)
    with pytest.raises(sl.SubnetlapError, match="calibrate"):
        decide(changed)
    assert not hasattr(changed, "novelty_p_value")


@pytest.mark.filterwarnings("ignore:Nothing can be accepted")
@pytest.mark.parametrize("decision", ["set", "accepted", "interval"])
def test_the_error_says_just_how_many_examples_are_needed(decision):
    name, decide = DECISIONS[decision]

    def with_examples(count):
        return decide(TASKS[name].fitted.calibrate([TASKS[name].draw(count, 0)]).predict(X))

    with pytest.raises(sl.SubnetlapError, match="needs at least") as error:
        with_examples(9)
    needed = int(re.search(r"(\d+) calibration examples", str(error.value))[1])
    assert len(with_examples(needed)) == len(X)
    with pytest.raises(sl.SubnetlapError, match=f"at least {needed} "):
        with_examples(needed - 3)


def test_where_nothing_can_be_accepted_a_warning_says_why():
    prediction = TASKS["classes"].calibrated.predict(X)
    with pytest.warns(sl.SubnetlapWarning, match="risk=0.01 .* of 300 examples, with .* wrong"):
        assert not prediction.accepted(0.01).any()


@pytest.mark.parametrize("options", [{"link": "probit"}, {"link": "sampled"}])
def test_another_prediction_than_the_scored_one_is_refused(options):
    prediction = TASKS["classes"].calibrated.predict(X, **options)
    for decision in "set", "accepted":
        with pytest.raises(sl.SubnetlapError, match="without link"):
            DECISIONS[decision][1](prediction)


@pytest.mark.parametrize("name", ["classes", "tags"])
def test_top_k_gives_the_same_decisions_unless_a_set_may_outgrow_it(name):
    laplace, x = TASKS[name].calibrated, TASKS[name].draw(200, 5)[0]
    whole, one, three, four = (laplace.predict(x, top_k=k) for k in (None, 1, 3, 4))
    for part in one, three:
        assert torch.equal(part.accepted(0.2), whole.accepted(0.2))
        torch.testing.assert_close(part.novelty_p_value, whole.novelty_p_value)
    assert whole.prediction_set(0.9).sum(dim=-1).max() > 1
    assert 0 < whole.accepted(0.2).float().mean() < 1
    for part, *options in (three, 0.9), (four, 0.6, True), (three, 0.5, False, False):
        sets = whole.prediction_set(*options)
        scattered = torch.zeros_like(sets).scatter(-1, part.classes, part.prediction_set(*options))
        assert torch.equal(scattered, sets)
    with pytest.raises(sl.SubnetlapError, match="larger top_k"):
        one.prediction_set(0.9)
    with pytest.raises(sl.SubnetlapError, match="larger top_k"), pytest.warns(sl.SubnetlapWarning):
        three.prediction_set(0.98, by_class=True)  # which every rare class is in


def test_the_wrong_decision_or_argument_is_refused_with_the_cure():
    classes, real = (TASKS[name].calibrated.predict(X) for name in ("classes", "regression"))
    for call, message in [
        (lambda: classes.interval(0.9, conformal=True), "use prediction_set"),
        (lambda: real.prediction_set(0.9), "use interval"),
        (lambda: real.accepted(0.1), "use interval"),
        (lambda: real.interval(0.9, noise=False, conformal=True), "leave out noise"),
        (lambda: classes.prediction_set(90), "level must lie"),
        (lambda: classes.prediction_set("high"), "level must lie"),
        (lambda: classes.accepted(0), "risk must lie"),
        (lambda: classes.accepted(0.1, float("nan")), "confidence must lie"),
        (lambda: classes.prediction_set(1 - 1e-6), "No more than"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=message):
            call()


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_row_of_nan_claims_nothing_and_spoils_no_other(decision):
    name, decide = DECISIONS[decision]
    spoilt = X.clone()
    spoilt[3, 0] = torch.nan
    usual, found = (decide(TASKS[name].calibrated.predict(x)) for x in (X, spoilt))
    claims_nothing = {"set": lambda row: row, "accepted": torch.logical_not}
    assert claims_nothing.get(decision, torch.isnan)(found[3]).all()
    torch.testing.assert_close(found[4:], usual[4:])


@pytest.mark.parametrize("name", TASKS)
def test_decisions_and_the_rival_are_saved(name, tmp_path):
    task, path = TASKS[name], tmp_path / "posterior.safetensors"
    task.calibrated.save(path)
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "3"
    loaded, (x, y) = sl.load(path, task.model), task.draw(50, 5)
    before, after = task.calibrated.predict(x), loaded.predict(x)
    for decision in [
        "p-value",
        *(["set", "accepted"] if hasattr(after, "probs") else ["interval"]),
    ]:
        torch.testing.assert_close(DECISIONS[decision][1](after), DECISIONS[decision][1](before))
    assert str(loaded.evaluate([(x, y)])) == str(task.calibrated.evaluate([(x, y)]))


def entry(**values):
    return lambda header, tensors: header["held_back"].update(values)


def table(name, change):
    return lambda header, tensors: tensors.update({name: change(tensors[name])})


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("classes", lambda header, tensors: tensors.pop("held_back.misfit")),
        ("classes", lambda header, tensors: header["held_back"]["tables"].remove("novelty")),
        ("classes", lambda header, tensors: header["calibration"].update(rival_scale=-1)),
        ("classes", lambda header, tensors: header.pop("calibration")),
        ("regression", lambda header, tensors: header["calibration"].pop("full_share")),
        ("classes", table("held_back.wrong", lambda wrong: wrong[:3])),
        ("classes", table("held_back.wrong", lambda wrong: wrong / 2)),
        ("classes", table("held_back.class", lambda classes: classes - 1)),
        ("classes", entry(axis="last")),
        ("classes", entry(axis=None)),
        ("tags", entry(axis=1)),
        ("labels", entry(axis=1)),
        ("classes", entry(classes=None)),
        ("classes", entry(classes=3)),
        ("classes", entry(shape=[1])),
        ("regression", entry(shape=[7])),
        ("regression", entry(shape=None)),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(name, damage, tmp_path):
    task, path = TASKS[name], tmp_path / "posterior.safetensors"
    task.calibrated.save(path)
    header, tensors = read_file(path)
    damage(header, tensors)
    write_file(path, 3, header, tensors)
    with pytest.raises(sl.CheckpointError, match="damaged"):
        sl.load(path, task.model)
