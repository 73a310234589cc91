"""The CPU's shortcuts, which only large float32 batches reach: each runs, and changes nothing."""

import pytest

import subnetlap as sl
from subnetlap import cpu
from tests.helpers import oracle, state
from tests.helpers.operations import Operations
from tests.helpers.problems.wide import EXAMPLES, wide_problem

TRIAL_EXAMPLES = 4  # the guards' own passes take no more
CHECKED = [0, 301, EXAMPLES - 1]


def routes(operations):
    """How the second convolution and the BatchNorms ran in the last pass over the data."""
    large = [
        each
        for each in operations.ran
        if each.inputs and each.inputs[0].ndim and len(each.inputs[0]) > TRIAL_EXAMPLES
    ]
    convolutions = [each.inputs for each in large if each.name == "convolution"]
    second = [weight for x, weight, *_ in convolutions if x.shape[1] == 32]
    if not second:
        convolution = "matrix"
    else:
        convolution = "channels last" if second[-1].stride(1) == 1 else "torch's"
    return convolution, "torch's" if any("batch_norm" in e.name for e in large) else "multiply-add"


def checked_routes(model, subnet, x):
    with state.unchanged(model), Operations() as operations:
        J, f = sl.jacobian(model, subnet, x)
    rows = [row for row in CHECKED if row < len(x)]
    wanted = oracle.jacobian(model, x[rows], subnet.indices)
    oracle.assert_matches(J[rows], wanted[0], 1e-5)
    oracle.assert_matches(f[rows], wanted[1], 1e-5)
    return routes(operations)


@pytest.mark.parametrize(
    "middle, size, options, convolution",
    [
        ("plain", (5, 6), {"padding": 1}, "matrix"),
        ("in place", (5, 6), {"padding": 1}, "matrix"),
        ("two sizes", (5, 6), {"padding": 1}, "matrix"),
        ("plain", (5, 6), {"padding": (2, 1), "stride": (2, 1), "bias": False}, "matrix"),
        ("plain", (3, 7), {"padding": 2, "dilation": 2}, "matrix"),
        ("plain", (5, 6), {"padding": 1, "groups": 4}, "channels last"),
        ("plain", (8, 8), {"padding": 1, "stride": 2}, "channels last"),
        ("plain", (8, 8), {"padding": 1, "padding_mode": "reflect"}, "channels last"),
        ("plain", (5, 6), {"padding": "same"}, "torch's"),
    ],
)
def test_shortcuts_run_and_change_no_jacobian(middle, size, options, convolution):
    model, x = wide_problem(middle, size, **options)
    for selector in sl.select.LayerWise(400), sl.select.Named("first"):
        assert checked_routes(model, selector(model), x) == (convolution, "multiply-add")


@pytest.mark.parametrize("middle", ["view", "checkpoint"])
def test_a_model_that_does_not_survive_the_shortcuts_goes_without(middle):
    model, x = wide_problem(middle, padding=1)
    assert checked_routes(model, sl.select.LayerWise(400)(model), x) == ("torch's", "torch's")


def test_a_short_pass_does_not_pay_for_setting_them_up():
    model, x = wide_problem(padding=1)
    assert checked_routes(model, sl.select.LayerWise(400)(model), x[:20]) == ("torch's", "torch's")


def test_one_switch_turns_them_off(monkeypatch):
    monkeypatch.setattr(cpu, "tuning_applies", lambda device: False)
    model, x = wide_problem(padding=1)
    assert checked_routes(model, sl.select.LayerWise(400)(model), x) == ("torch's", "torch's")
