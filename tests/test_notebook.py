"""What a notebook shows of a posterior and its reports, and the reports as DataFrames."""

import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import subnetlap as sl


def table_of(thing):
    """The rows of what a notebook shows, as lists of their cells' text."""
    root = ElementTree.fromstring(thing._repr_html_())
    return [[cell.text or "" for cell in row] for row in root.iter("tr")]


def paragraphs_of(thing):
    return ["".join(p.itertext()) for p in ElementTree.fromstring(thing._repr_html_()).iter("p")]


def classifier(classes):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("<b>&", nn.Linear(4, classes))
    x = torch.randn(900, 4)
    y = torch.distributions.Categorical(logits=model(x)).sample()
    train, validation, test = zip(x.split(300), y.split(300), strict=True)
    return sl.fit(model, train, "classification", structure="kron").calibrate(validation), test


@pytest.fixture(scope="module")
def laplace_and_test():
    return classifier(3)


def test_a_posterior_shows_its_settings_and_escapes_its_layers_names(laplace_and_test):
    laplace, _ = laplace_and_test
    rows = dict(row for row in table_of(laplace) if row)
    assert (rows["weights"], rows["examples"], rows["structure"]) == ("15", "300", "kron")
    assert float(rows["prior_precision"]) == pytest.approx(laplace.prior_precision, rel=1e-3)
    assert rows["calibration"].startswith("calibrated")
    assert rows["<b>&.weight, bias"] == "Kronecker 3 × 5"


def test_a_report_shows_what_it_prints(laplace_and_test):
    laplace, test = laplace_and_test
    report = laplace.evaluate(test)
    title, *notes = paragraphs_of(report)
    shown = [title, *map(" ".join, table_of(report)), *notes]
    assert [line.split() for line in shown] == [line.split() for line in str(report).splitlines()]


def test_a_reports_frame_holds_every_estimate(laplace_and_test):
    laplace, (x, y) = laplace_and_test
    report = laplace.evaluate((x, y), unfamiliar=5 * x)
    frame = report.to_frame()
    assert list(frame.index) == list(report.scores)
    plain = nn.functional.cross_entropy(laplace.predict(x).mean, y)
    assert frame.at["nll", "plain"] == pytest.approx(float(plain))
    assert frame.at["accuracy", "laplace_error"] == report.scores["accuracy"]["laplace"][1]
    gap = frame.loc["nll", ["laplace - temperature", "laplace - temperature_error"]]
    assert tuple(gap) == report.differences["nll"]["temperature"]
    estimates = sum(map(len, [*report.scores.values(), *report.differences.values()]))
    assert frame.notna().sum().sum() == 2 * estimates


def test_a_shift_report_shows_some_classes_and_its_frame_all():
    laplace, (x, _) = classifier(15)
    shift = laplace.adapt(x).shift
    frame = shift.to_frame()
    assert frame["now"].tolist() == [shift.accuracy, *shift.class_shares.tolist()]
    assert frame.at["share of class 14", "calibration"] == shift.calibration_shares[14]
    assert frame.at["accuracy", "now_error"] == shift.accuracy_error
    _, accuracy, *shares = table_of(shift)
    assert accuracy[2] == f"{shift.accuracy:.3f} ± {shift.accuracy_error:.3f}"
    assert len(shares) == 12
    assert {"and 3 more classes, which moved less", shift.action} < set(paragraphs_of(shift))


def test_a_frame_without_pandas_names_the_cure(laplace_and_test, monkeypatch):
    laplace, test = laplace_and_test
    report = laplace.evaluate(test)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        report.to_frame()
