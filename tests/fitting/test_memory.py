"""Splitting the work, to stay within a limit or after running out, changes no result."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.labelled import dense, problem
from tests.helpers.zoo import ENGINES


def sequences(device, size=20):
    """Each example has 4 × 3 outputs, so there are many directions to split."""
    return problem(lambda: dense().model, (4, 5), "classification", device, examples=3, size=size)


class Cramped(nn.Module):
    """The identity on a device with room for `room` examples, in one of the two passes."""

    def __init__(self, room, phase):
        super().__init__()
        failures = []  # out of the module's reach, or the library would put it back as it was
        self.room, self.phase, self.failures = room, phase, lambda: failures

    def forward(self, x):
        if self.phase == "forward":
            self.allocate(x)
        elif x.requires_grad:
            x.register_hook(self.allocate)
        return x

    def allocate(self, x):
        if len(x) > self.room:
            self.failures().append(len(x))
            raise torch.OutOfMemoryError("injected")


@pytest.mark.covering(2)
@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("memory_limit", [1, 15_000])
@pytest.mark.parametrize("size", [20, None], ids=["some", "all"])
def test_a_small_limit_changes_nothing(device, structure, memory_limit, size):
    p = sequences(device, size)
    laplace = p.fit(structure=structure, memory_limit=memory_limit)
    prediction = laplace.predict(p.x, joint=True)
    p.assert_fitted(laplace)
    p.assert_predicted(prediction)
    rows = p.jacobian[0].flatten(0, 2)
    joint = rows @ torch.linalg.solve(p.precision(), rows.T)
    oracle.assert_matches(prediction.joint_covariance.reshape(joint.shape), joint)
    oracle.assert_matches(prediction.probs, p.fit().predict(p.x).probs, 1e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_can_take_one_direction_at_a_time(device, engine):
    p = sequences(device, size=6)
    p.assert_fitted(p.fit(engine=engine, memory_limit=1))
    J, _ = sl.jacobian(p.model, p.indices, p.x, engine, memory_limit=1)
    oracle.assert_matches(J, p.jacobian[0])


def test_the_limit_bounds_the_batch_that_the_model_sees(device):
    p, sizes = dense(device=device, examples=300), []
    p.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    p.fit(p.batches(300), memory_limit=100_000).predict(p.x)
    assert max(sizes) < 100


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("options", [{}, {"curvature": "mc"}, {"structure": "gram"}], ids=str)
def test_a_fit_retries_with_smaller_chunks(device, phase, options):
    p, cramped = dense(device=device), Cramped(2, phase)
    expected = p.fit(**options)
    p.model.insert(1, cramped)
    laplace = p.fit(**options)
    assert cramped.failures()
    assert laplace.examples == 9
    oracle.assert_matches(laplace.precision(), expected.precision())
    oracle.assert_matches(laplace.log_evidence(), expected.log_evidence())


CALLS = {
    "predict": lambda p, laplace: laplace.predict(p.x).probs,
    "sampled link": lambda p, laplace: laplace.predict(p.x, "sampled", samples=4).probs,
    "network link": lambda p, laplace: laplace.predict(p.x, "network", samples=4).probs,
    "sample_outputs": lambda p, laplace: laplace.sample_outputs(p.x, 2, seed=0),
    "jacobian": lambda p, _: sl.jacobian(p.model, p.indices, p.x)[0],
    "gramian": lambda p, _: sl.gramian(p.model, p.indices, p.x),
    "gradients": lambda p, _: sl.gradients.per_example(p.model, p.x, p.y, p.likelihood),
}


@pytest.mark.parametrize("call", CALLS)
def test_other_calls_retry_too(device, call):
    p, cramped = dense(device=device), Cramped(9, "forward")
    p.model.insert(1, cramped)
    laplace = p.fit()
    expected = CALLS[call](p, laplace)
    cramped.room = 2
    oracle.assert_matches(CALLS[call](p, laplace), expected)
    assert cramped.failures()


def test_the_error_is_raised_when_not_even_one_example_fits(device):
    p, cramped = dense(device=device), Cramped(9, "backward")
    p.model.insert(1, cramped)
    laplace = p.fit()
    cramped.room = 0
    with pytest.raises(torch.OutOfMemoryError, match="injected"):
        laplace.predict(p.x)
