"""Sets, intervals, abstention and p-values in a module, its state dict, and its exports."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.decisions.held_back import held_back
from tests.helpers.problems.decisions import TASKS
from tests.helpers.problems.exporting import exported, under_onnxruntime
from tests.helpers.problems.fitted_heads import BOTH, MODEL, sample
from tests.helpers.problems.serving import fitted
from tests.pinned.kept import KEPT, path_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

FOR_CLASSES = {"level": 0.7, "risk": 0.2, "by_class": True, "allow_empty": False}


def options_for(name):
    return {"level": 0.7} if name in ("regression", "heteroscedastic") else FOR_CLASSES


@cache
def on_last_layer(name, examples=300):
    return TASKS[name].fit(subnet=sl.select.LastLayer()).calibrate([TASKS[name].draw(examples, 1)])


def assert_decided_as(answer, prediction, level, risk=None, **options):
    wanted = {"novelty_p_value": prediction.novelty_p_value}
    if hasattr(prediction, "probs"):
        wanted["prediction_set"] = prediction.prediction_set(level, **options)
        wanted["accepted"] = prediction.accepted(risk)
    else:
        wanted["low"], wanted["high"] = prediction.interval(level, conformal=True)
    assert list(answer)[-4:] == ["novelty", *wanted]
    for name, values in wanted.items():
        torch.testing.assert_close(answer[name], values, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["tags", "labels", "binary", "heteroscedastic"])
def test_a_module_decides_as_predict_does(name):
    task, options = TASKS[name], options_for(name)
    x = task.draw(40, 5)[0]
    x[:5] *= 30
    for laplace in task.calibrated, on_last_layer(name):
        module = copy.deepcopy(laplace.to_module(**options))
        assert module.exportable == (laplace is not task.calibrated)
        assert_decided_as(module(x), laplace.predict(x), **options)


def test_the_onnx_file_decides_as_predict_does(tmp_path):
    laplace, x = on_last_layer("tags"), TASKS["tags"].draw(60, 5)[0]
    x[:5] *= 30
    module = laplace.to_module(**FOR_CLASSES)
    onnx = under_onnxruntime(exported(module, (x[:3],)), list(module(x)), tmp_path)
    for inputs in x, x[:1, :3]:
        assert_decided_as(onnx(inputs), laplace.predict(inputs), **FOR_CLASSES)
    assert 0.3 < onnx(x)["accepted"].float().mean() < 0.9


def test_the_onnx_file_gives_intervals_at_any_length_and_without_any_variance(tmp_path):
    x = torch.randn(80, 3, 4)
    laplace = fitted(nn.Linear(4, 2, bias=False), x, "regression", calibrated=True)
    module = laplace.to_module(level=0.8)
    onnx = under_onnxruntime(exported(module, (x[:4],)), list(module(x)), tmp_path)
    x[0, 1] = 0
    for inputs in x, x[:1, :2]:
        prediction = laplace.predict(inputs)
        assert_decided_as(onnx(inputs), prediction, level=0.8)
        factors = (onnx(inputs)["high"] - prediction.mean) / prediction.total_variance.sqrt()
        assert (factors[0].std() > 0.01) == (inputs is x)  # each output's own only at that length


@pytest.mark.parametrize("name", ["classes", "regression"])
def test_without_a_backward_pass_the_promises_are_for_the_numbers_served(name, tmp_path):
    task = TASKS[name]
    x, y = task.draw(297, 3)
    task.fitted.calibrate([(x, y)]).save(tmp_path / "file")
    laplace = sl.load(tmp_path / "file", task.model)
    x, y = x[held_back(0, 297)], y[held_back(0, 297)]
    answer = laplace.to_module(level=0.9, backward=False)(x)
    own = "probs" if name == "classes" else "total_variance"
    assert not torch.allclose(answer[own], getattr(laplace.predict(x), own), rtol=1e-3)
    if name == "classes":
        inside = answer["prediction_set"].gather(1, y[:, None])
    else:
        inside = (answer["low"] <= y) & (y <= answer["high"])
    assert set(inside.sum(dim=0).tolist()) == {90}  # 0.9 · (99 + 1)
    ranks = (100 * answer["novelty_p_value"]).round().sort().values
    assert set((ranks - torch.arange(2, 101)).tolist()) <= {0, 1}  # 1 within rounding of a tie


def test_each_head_gets_the_decisions_that_suit_it():
    laplace = sl.fit(MODEL, [sample(30)], BOTH).calibrate([sample(90, seed=1)])
    x = sample(20, seed=2)[0]
    served, wanted = laplace.to_module(level=0.8, risk=0.85)(x), laplace.predict(x)
    for key in BOTH:
        assert_decided_as(served[key], wanted[key], level=0.8, risk=0.85)
    one_pass = laplace.to_module(level=0.8, risk=0.85, backward=False)
    assert one_pass.exportable
    assert [list(one_pass(x)[key])[-2:] for key in BOTH] == [list(served[key])[-2:] for key in BOTH]
    with pytest.raises(sl.SubnetlapError, match="'label'.* 297 calibration examples"):
        laplace.to_module(level=0.99)


@pytest.mark.parametrize("name", ["tags", "heteroscedastic"])
def test_the_state_dict_holds_the_thresholds(name):
    task, options = TASKS[name], options_for(name)
    laplace, x = on_last_layer(name), task.draw(40, 5)[0]
    module = on_last_layer(name, 450).to_module(**options | {"level": 0.5})
    module.load_state_dict(laplace.to_module(**options).state_dict())
    assert_decided_as(module(x), laplace.predict(x), **options)


def test_what_cannot_be_promised_is_refused_or_said_when_the_module_is_made():
    classes, real = TASKS["classes"].calibrated, TASKS["regression"].calibrated
    for laplace, options, message in [
        (TASKS["classes"].fitted, {"level": 0.9}, "need calibration examples"),
        (classes, {"level": 90}, "level must lie"),
        (classes, {"by_class": True}, "pass a level too"),
        (classes, {"risk": 0.001}, "needs at least 2302"),
        (real, {"risk": 0.1}, "are for classes"),
        (real, {"level": 0.9, "allow_empty": False}, "are for classes"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=message):
            laplace.to_module(**options)
    with pytest.warns(sl.SubnetlapWarning, match="Nothing can be accepted"):
        classes.to_module(risk=0.01)


def test_a_file_of_version_2_serves_the_decisions_that_it_has():
    problem = KEPT["kron"][0]()
    laplace, x = sl.load(path_of("kron"), problem.model), problem.validation[0][0]
    assert_decided_as(laplace.to_module(0.8, 0.7)(x), laplace.predict(x), 0.8, 0.7)
    assert "novelty_p_value" not in laplace.to_module(backward=False)(x)
    for options in {"backward": False}, {"by_class": True}:
        with pytest.raises(sl.SubnetlapError, match="calibrate.* again"):
            laplace.to_module(level=0.8, **options)
