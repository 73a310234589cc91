"""Every model of the zoo against the oracle, through the public interface."""

import functools
from collections.abc import Mapping

import pytest
import torch

import subnetlap as sl
from tests.helpers import oracle, state
from tests.helpers.zoo import CASES, ENGINES, REFUSED

every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
every_refusal = pytest.mark.parametrize("case", REFUSED.values(), ids=list(REFUSED))
_references = {}


def reference(case, model, x):
    """The oracle's (J, f), computed once per case: every build gives the same model."""
    if case.name not in _references:
        _references[case.name] = oracle.jacobian(model, x, case.indices(model))
    return _references[case.name]


def subnet_of(case, model):
    return sl.Subnet.from_indices(model, case.indices(model))


def batch(x, y):
    return {**x, "labels": y} if isinstance(x, Mapping) else (x, y)


def assert_matches_or_refuses(case, model, x, engine):
    J, f = reference(case, model, x)
    with state.unchanged(model):
        try:
            actual_J, actual_f = sl.jacobian(model, subnet_of(case, model), x, engine=engine)
        except sl.UnsupportedModelError:
            if engine not in ENGINES or engine in case.engines:
                raise
        else:
            oracle.assert_matches(actual_f, f, case.tolerance)
            oracle.assert_matches(actual_J, J, case.tolerance)


@every_case
def test_jacobian_and_gramian_match(case, device):
    """They share a plan, as the guards cost more than the rows do."""
    with case.build(device) as (model, x):
        (J, f), subnet = reference(case, model, x), subnet_of(case, model)
        assert len(f) != f[0].numel(), "equal sizes would hide swapped axes"
        with state.unchanged(model):
            plan = sl.plan(model, subnet, x)
            assert_matches_or_refuses(case, model, x, plan)
            gramian = sl.gramian(model, subnet, x, engine=plan)
        oracle.assert_matches(gramian, torch.tensordot(J, J, dims=([-1], [-1])), case.tolerance)
        if set(plan.findings.engines.values()) != {"layerwise"}:  # else it just ran
            assert_matches_or_refuses(case, model, x, "layerwise")


@every_case
@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "layerwise"])
def test_a_forced_engine_matches_or_refuses(case, engine, device):
    with case.build(device) as (model, x):
        assert_matches_or_refuses(case, model, x, engine)


@every_case
def test_fitted_precision_matches(case, device):
    with case.build(device) as (model, x):
        J, f = reference(case, model, x)
        y = case.targets(f).to(device)
        # The last batch, of one example, meets a plan that was made for a larger one.
        data = [batch(x, y), batch(oracle.take(x, slice(-1, None)), y[-1:])]
        options = {"class_dim": -1} if case.likelihood == "classification" and f.ndim > 2 else {}
        with state.unchanged(model):
            laplace = sl.fit(
                model,
                data,
                case.likelihood,
                subnet_of(case, model),
                structure="full",
                prior_precision=0.5,
                **options,
            )
            precision = laplace.precision()
    curvature = oracle.ggn(J, f, case.likelihood) + oracle.ggn(J[-1:], f[-1:], case.likelihood)
    oracle.assert_matches(precision, curvature + 0.5 * torch.eye(J.shape[-1]), case.tolerance)


@pytest.mark.parametrize(
    "name",
    ["float64", "image_output", "module_called_twice", "gru", "bert_with_attention_mask"],
)
def test_gramian_of_two_batches_matches(name, device):
    case = CASES[name]
    with case.build(device) as (model, x):
        J, _ = reference(case, model, x)
        with state.unchanged(model):
            gramian = sl.gramian(model, subnet_of(case, model), x, oracle.take(x, [2, 0]))
    oracle.assert_matches(gramian, torch.tensordot(J, J[[2, 0]], dims=([-1], [-1])))


@every_refusal
@pytest.mark.parametrize("function", ["jacobian", "gramian", "fit"])
def test_refusal_names_the_cause(case, function, device):
    with case.build(device) as (model, x):
        data = [batch(x, torch.zeros(oracle.count(x), dtype=torch.long, device=device))]
        run = {
            "jacobian": functools.partial(sl.jacobian, model, x=x),
            "gramian": functools.partial(sl.gramian, model, x=x),
            "fit": functools.partial(sl.fit, model, data, "classification"),
        }[function]
        with state.unchanged(model), pytest.raises(sl.UnsupportedModelError, match=case.cause):
            run(subnet_of(case, model))


def test_a_module_never_called_gives_zero_columns_and_a_warning(device):
    with CASES["module_never_called"].build(device) as (model, x):
        unused = torch.cat(
            [torch.full((p.numel(),), "unused" in name) for name, p in model.named_parameters()]
        )
        with pytest.warns(sl.SubnetlapWarning, match="unused"):
            J, _ = sl.jacobian(model, sl.Subnet.whole(model), x)
    assert torch.equal(J.cpu().abs().sum((0, 1)) == 0, unused)


def test_one_odd_layer_does_not_take_the_others_off_the_layerwise_engine(device):
    case = CASES["gru"]
    with case.build(device) as (model, x), state.unchanged(model):
        plan = sl.plan(model, subnet_of(case, model), x)
    assert {engine == "layerwise" for engine in plan.engines.values()} == {True, False}
    for name, engine in plan.engines.items():
        assert (engine == "layerwise") == name.startswith("head.")
        assert engine == "layerwise" or "no rule covers" in plan.reasons[name]


def test_many_outputs_and_few_weights_take_the_forward_engine(device):
    case = CASES["image_output"]
    with case.build(device) as (model, x), state.unchanged(model):
        plan = sl.plan(model, subnet_of(case, model), x)
    assert set(plan.engines.values()) == {"forward"}
