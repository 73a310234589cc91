"""An adapted posterior in a file, a module and a monitor, and all that `adapt` refuses."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import subnetlap as sl
from tests.helpers.problems.exporting import exported
from tests.helpers.problems.gaussian_classes import best_model, calibrated, draw
from tests.helpers.problems.labelled import dense
from tests.helpers.saved_files import checksum, contents
from tests.helpers.second_device.comparing import assert_same_on_devices
from tests.helpers.state import unchanged

X = draw(150, seed=3)[0] + torch.tensor([1.5, 0, 0, 3, 3, 3])


def resaved(path, change):
    """Write the file again with a right checksum, and the tensors that `change` gives."""
    tensors, metadata = contents(path)
    tensors = change(tensors)
    other = path.with_suffix(".changed")
    save_file(tensors, other, metadata | {"sha256": checksum(metadata["header"], tensors)})
    return other


@pytest.mark.parametrize(
    ("options", "bias"),
    [
        ({}, False),
        ({"subnet": sl.select.LastLayer()}, True),
        ({"structure": "kron"}, True),
        ({"structure": "kron", "clip": 5.0}, False),  # which keeps no activations
    ],
    ids=["default", "last layer", "all layers", "clipped"],
)
def test_it_is_saved_and_served(options, bias, tmp_path):
    model = best_model()
    laplace = sl.fit(model, [draw(60, seed=1)], "classification", **options)
    laplace = laplace.calibrate([draw(150, seed=2)], bias=bias)
    with unchanged(model):
        adapted = laplace.adapt(X, "same")
    expected = adapted.predict(X)
    assert laplace.predict(X).probs[:, 0].mean() > expected.probs[:, 0].mean() + 0.005
    # The inputs are now the reference, so their p-values are their ranks, but for rounding.
    ranks = torch.arange(2, 152) / 151
    torch.testing.assert_close(expected.novelty_p_value.sort().values, ranks, atol=0.01, rtol=0)

    adapted.save(tmp_path / "adapted")
    loaded = sl.load(tmp_path / "adapted", model)
    assert str(loaded.shift) == str(adapted.shift)
    torch.testing.assert_close(loaded.predict(X).probs, expected.probs)
    torch.testing.assert_close(loaded.adapt(X).predict(X).probs, laplace.adapt(X).predict(X).probs)
    torch.testing.assert_close(loaded.to_module()(X)["probs"], expected.probs)
    answer = loaded.to_module(backward=False)(X)
    assert (answer["probs"] - expected.probs).abs().mean() < 0.04
    torch.testing.assert_close(answer["novelty_p_value"].sort().values, ranks, atol=0.01, rtol=0)


def test_it_is_exported_and_watched_for_a_further_shift():
    adapted = calibrated().adapt(X, "same")
    program = exported(adapted.to_module(backward=False), (X[:4],)).module()
    torch.testing.assert_close(program(X)["probs"], adapted.predict(X).probs)
    more = draw(150, seed=5)[0] + torch.tensor([1.5, 0, 0, 3, 3, 3])
    assert calibrated().monitor().update(calibrated().predict(more))
    monitor = adapted.monitor()
    assert not monitor.update(program(more))
    assert monitor.update(program(3 * more))


def test_sets_and_abstention_are_refused_until_it_is_calibrated_again():
    adapted = calibrated().adapt(X, "same")
    prediction = adapted.predict(X)
    calls = [
        lambda: prediction.prediction_set(0.9),
        lambda: prediction.accepted(0.1),
        lambda: adapted.to_module(level=0.9),
        lambda: adapted.to_module(risk=0.1),
    ]
    for call in calls:
        with pytest.raises(sl.SubnetlapError, match=r"adapted posterior .* laplace\.calibrate"):
            call()
    assert "no guarantees" in str(adapted.evaluate([draw(40)]))
    again = adapted.calibrate([draw(60, seed=2)])
    assert again.shift is None and again.predict(X).prediction_set(0.9).any()


@pytest.mark.parametrize(
    ("inputs", "shares", "message"),
    [
        (X[:49], None, "at least 50 inputs"),
        (X.index_fill(0, torch.tensor(7), math.nan), None, "NaN"),
        (X, "equal", 'must be "same"'),
        (X, [0.5, 0.5], "each of the 3 classes"),
        (X, {"cat": 1}, "by their numbers"),
        (X, [0.6, 0.6, -0.2], "none below 0"),
        (X, [0.2, 0.2, 0.2], "add up to 1"),
    ],
)
def test_bad_arguments(inputs, shares, message):
    with pytest.raises(sl.SubnetlapError, match=message):
        calibrated().adapt(inputs, shares)


def test_other_posteriors_are_refused():
    x, y = draw(20)
    tokens = x.view(10, 2, 6), y.view(10, 2)
    plain = sl.fit(best_model(), [(x, y)], "classification")
    refusals = {
        "calibrate.* first": (plain, X),
        "at least 30 labelled": (plain.calibrate([draw(20, seed=1)]), X),
        "For this likelihood": (sl.fit(best_model(), [(x, x[:, :3])], "regression"), X),
        "several labels": (sl.fit(best_model(), [(x, (x[:, :3] > 0).float())], "bernoulli"), X),
        "For tokens": (sl.fit(best_model(), [tokens], "classification", class_dim=2), tokens[0]),
        "preferences": (sl.fit(nn.Linear(6, 1), [((x, -x), y % 2)], "preference"), X),
    }
    for message, (laplace, inputs) in refusals.items():
        with pytest.raises(sl.SubnetlapError, match=message):
            laplace.adapt(inputs)


def test_a_file_without_the_baseline_opens_but_cannot_adapt(tmp_path):
    def without_baseline(tensors):
        return {name: tensor for name, tensor in tensors.items() if "baseline." not in name}

    calibrated().save(tmp_path / "file")
    older = sl.load(resaved(tmp_path / "file", without_baseline), best_model())
    with pytest.raises(sl.SubnetlapError, match="earlier release.*calibrate"):
        older.adapt(X)


def test_damaged_entries_are_noticed(tmp_path):
    path = tmp_path / "file"
    calibrated().adapt(X, "same").save(path)
    tensors, metadata = contents(path)
    names = [name for name in tensors if name.startswith(("baseline.", "shift_report."))]
    assert len(names) == 8 and "adapted_from" in json.loads(metadata["header"])
    for name in names:
        for changed in tensors[name] * math.nan, tensors[name][:2].clone():
            other = resaved(path, lambda tensors: tensors | {name: changed})  # noqa: B023
            with pytest.raises(sl.CheckpointError, match="is damaged"):
                sl.load(other, best_model())


@pytest.mark.second_device
def test_on_another_device():
    def compute(p):
        laplace = p.fit(p.batches()[:1], structure="kron").calibrate(p.batches()[1:], bias=True)
        adapted = laplace.adapt(p.x + 1, [0.2, 0.3, 0.5])
        return adapted.predict(p.x).probs, adapted.shift.class_shares

    assert_same_on_devices(compute, dense(size=None, examples=60))
