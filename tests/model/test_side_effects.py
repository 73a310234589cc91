"""Models whose forward changes something, or differentiates: each matches, or is refused."""

import copy
import sys
from collections import Counter, OrderedDict, deque
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack

import subnetlap as sl
from subnetlap.model import isolation
from subnetlap.support.torch_internals import float32_precision, set_float32_precision
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.labelled import dense, normal
from tests.helpers.side_effects import assert_matches_own_call, fit_whole, net, own_call
from tests.helpers.state import unchanged
from tests.helpers.zoo.case import Net

MASK = (normal(4, 4) > -0.5).double()


def plain(self, x):
    return self.b(self.a(x).tanh())


def renormed(weight):
    weight.data = torch.renorm(weight.data, 2, 0, 0.3)


def masked(weight):
    weight.data *= MASK


def clamped_without_grad(weight):
    with torch.no_grad():
        weight.clamp_(-0.2, 0.2)


def assigned_again(layer):
    with torch.no_grad():
        layer.weight *= MASK


def through_numpy(weight):
    weight.detach().numpy()[0] = 0.5


def looked_up(weight):
    F.embedding(torch.arange(4), weight, max_norm=0.3)


CONSTRAINTS = {
    "renorm": renormed,
    "mask": masked,
    "clamp_": lambda weight: weight.data.clamp_(-0.2, 0.2),
    "clamp_ under no_grad": clamped_without_grad,
    "one row": lambda weight: weight.data[1].zero_(),
    "out=": lambda weight: torch.mul(weight.data, MASK, out=weight.data),
    "inplace=": lambda weight: F.relu(weight.data, inplace=True),
    "NumPy": through_numpy,
}


@pytest.mark.parametrize("engine", ["layerwise", "loop"])
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_on_the_weights_matches_and_leaves_them_alone(name, engine):
    def run(self, x):
        CONSTRAINTS[name](self.a.weight)
        return plain(self, x)

    model = net(run)
    pending = model.a.weight.square().sum()
    with unchanged(model):
        assert_matches_own_call(model, [normal(5, 4)], engine=engine)
    pending.backward()  # which fails if a weight's version has moved


@pytest.mark.parametrize("engine", ["functional", "forward"])
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_under_torch_func_matches_or_is_refused(name, engine):
    def run(self, x):
        CONSTRAINTS[name](self.a.weight)
        return plain(self, x)

    model, x = net(run), normal(3, 4)
    for indices in [0, 5, 20], [20, 21]:  # with the constrained weight, and without
        with unchanged(model), suppress(sl.UnsupportedModelError):
            J = sl.jacobian(model, indices, x, engine)[0]
            oracle.assert_matches(J, own_call(model, x)[0][..., indices])


@pytest.mark.parametrize("engine", ["layerwise", "loop"])
def test_an_in_place_operator_on_the_attribute(engine):
    with unchanged(model := net(lambda self, x: assigned_again(self.a) or plain(self, x))):
        laplace = assert_matches_own_call(model, [normal(5, 4)], engine=engine)
        assert laplace.predict(normal(2, 4), "network", samples=4).variance.min() > 0


def test_rows_that_a_lookup_rescales():
    model = net(lambda self, x: looked_up(self.a.weight) or plain(self, x))
    x, subnet = normal(5, 4), sl.Subnet.whole(model)
    with unchanged(model):
        oracle.assert_matches(sl.jacobian(model, subnet, x)[0], own_call(model, x)[0], 1e-5)


def test_weights_that_are_rounded_for_the_pass_and_put_back():
    def run(self, x):
        exact, self.b.weight.data = self.b.weight.data, self.b.weight.data.sign()
        outputs = plain(self, x)
        self.b.weight.data = exact
        return outputs

    with unchanged(model := net(run)):
        assert_matches_own_call(model, [normal(5, 4)])


def test_sampled_networks_obey_the_constraint():
    model = net(lambda self, x: self.b.weight.data.zero_().sum() + plain(self, x))
    laplace = sl.fit(model, [(normal(5, 4), normal(5, 2))], "regression", range(20, 28))
    with unchanged(model):
        draws = laplace.sample_outputs(normal(3, 4), 4, linearised=False, seed=0)
    oracle.assert_matches(draws, model.b.bias.expand(4, 3, 2))


def decaying(self, x):
    self.a.weight.data *= 0.9
    return plain(self, x)


def counting(self, x):
    self.calls += 1
    return plain(self, x) * self.calls


def initialised_from_data(self, x):
    if not self.calls:
        self.a.bias.data, self.calls = -x.mean(0), 1
    return plain(self, x)


def remembering_the_largest(self, x):
    """Its first two examples, and all that are checked alone, leave the weights as they are."""
    outputs = plain(self, x)
    self.b.bias.data.clamp_(min=float(x.max()) - 50)
    return outputs


@pytest.mark.parametrize("run", [decaying, counting, initialised_from_data])
def test_outputs_that_depend_on_earlier_calls_are_refused(run):
    with unchanged(model := net(run, calls=0)), refused("state between calls|mixes examples"):
        fit_whole(model, [normal(5, 4)])


def test_our_outputs_are_compared_with_a_plain_call():
    model, x = net(remembering_the_largest), normal(6, 4)
    x[3] = 100
    with unchanged(model), refused("plain call"):
        sl.jacobian(model, sl.Subnet.whole(model), x)


def positions(length):
    return torch.arange(length, dtype=torch.float64).cos()[:, None]


def cached_with_its_length(self, x):
    if x.shape[1] > self.cache.length:
        self.cache.length, self.cache.table = x.shape[1], positions(x.shape[1]) * self.a.bias
    return self.b((self.a(x) + self.cache.table[: x.shape[1]]).tanh().sum(1))


@pytest.mark.parametrize("holder", [nn.Module, SimpleNamespace])
def test_a_tensor_cached_with_its_length(holder):
    model = net(cached_with_its_length, cache=holder())
    model.cache.length, model.cache.table = 0, None
    assert_matches_own_call(model, [normal(3, 4, 4)], later=normal(3, 16, 4))
    assert (model.cache.length, model.cache.table) == (0, None)


def test_a_buffer_that_is_set_up_once_in_place():
    def run(self, x):
        if not self.ready:
            self.gain *= 2
            self.ready = True
        return plain(self, x) * self.gain

    model = net(run, ready=False)
    model.register_buffer("gain", torch.ones(2, dtype=torch.float64))
    with unchanged(model):
        assert_matches_own_call(model, [normal(5, 4)])


def test_no_trace_of_our_calls_is_left():
    def run(self, x):
        self.sizes.append(len(x))
        self.recent.append(x)
        self.by_name["a"].append(1)
        self.by_name.move_to_end("a")
        self.counts["calls"] += 1
        self.seen.add(len(x))
        self.count += 1
        self.nested[0][0].add_(1)
        self.array += 1
        self.a.register_forward_hook(lambda *_: None)
        return plain(self, x)

    def parts():
        return {
            "sizes": [3],
            "recent": deque(maxlen=2),
            "by_name": OrderedDict(a=[], b=[]),
            "counts": Counter(calls=2),
            "seen": set(),
            "count": torch.zeros(1),
            "nested": [(torch.zeros(1),)],
            "array": np.zeros(1),
        }

    given = parts()
    with unchanged(model := net(run, **given)):
        assert_matches_own_call(model, [normal(5, 4)])
    assert all(getattr(model, name) is part for name, part in given.items())
    assert repr(given) == repr(parts())


def test_tables_of_parameters_that_are_ordered_dicts():
    p = dense()
    for module in p.model.modules():
        vars(module).update({n: OrderedDict(vars(module)[n]) for n in ("_parameters", "_buffers")})
    with unchanged(p.model):
        p.assert_predicted(p.fit().predict(p.x))


def test_an_interrupt_anywhere_in_the_handling_of_a_function_mode():
    model = net(lambda self, x: self.b(F.relu(self.a(x))))  # F.relu is dispatched in Python
    x, steps, stop = normal(1, 4), [], None
    laplace, original = fit_whole(model, [normal(3, 4)]), copy.deepcopy(model)
    names = {"_pop_mode", "_push_mode", "_pop_mode_temporarily"}

    def trace(frame, event, _):
        caller = frame.f_back.f_code.co_name
        if frame.f_code.co_name not in names and caller not in (
            "handle_torch_function",
            "intercepting",
        ):
            return None
        if event != "return":  # where no signal is handled
            steps.append((frame.f_code.co_name, frame.f_lineno))
            if len(steps) == stop:
                raise KeyboardInterrupt
        return trace

    def predict():
        steps.clear()
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            laplace.predict(x)
        finally:
            sys.settrace(previous)

    predict(), predict()
    assert len(steps) > 30
    for stop in range(1, len(steps) + 1):  # noqa: B007
        with unchanged(model), pytest.raises(KeyboardInterrupt):
            predict()
        assert _get_current_function_mode_stack() == [], steps[-1]
    for each in model, original:
        each(x).sum().backward()
    oracle.assert_matches(model.a.weight.grad, original.a.weight.grad)


@pytest.fixture
def precisions():
    """Reads every flag."""
    operations = "all", "matmul", "conv", "rnn"
    yield lambda: [float32_precision(b, each) for b in ("cuda", "mkldnn") for each in operations]
    for flag in ("generic", "all"), ("mkldnn", "all"), ("mkldnn", "conv"):
        set_float32_precision(*flag, "none")


@pytest.mark.parametrize("flag", [("generic", "all"), ("mkldnn", "all"), ("mkldnn", "conv")])
def test_precision_flags_inherit_as_before(precisions, flag):
    def history(call):
        set_float32_precision(*flag, "tf32")
        call()
        seen = [precisions()]
        for later in "ieee", "tf32", "none":
            torch.backends.fp32_precision = later
            seen.append(precisions())
        set_float32_precision(*flag, "none")
        return seen

    def call():
        inside = []
        fit_whole(
            net(lambda self, x: inside.append(precisions()) or plain(self, x)), [normal(3, 4)]
        )
        assert not {"tf32"} & set(inside[-1][4:])
        with isolation.full_float32({"cuda"}):
            assert "tf32" not in precisions()[1:4]

    assert history(lambda: None) == history(call)


@pytest.mark.parametrize("backend", ["mkldnn", "cuda"], ids=["a CPU's flags", "a GPU's flags"])
def test_cudnn_flags_inside_forward(backend, monkeypatch):
    def run(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            hidden = self.a(x)
        seen.append(float32_precision(backend, "conv"))
        return self.b(hidden.tanh())

    monkeypatch.setitem(isolation._BACKENDS, "cpu", backend)
    model, x, seen = net(run), normal(3, 4), []
    wanted = own_call(model, x)[0]
    seen.clear()
    oracle.assert_matches(sl.jacobian(model, sl.Subnet.whole(model), x)[0], wanted)
    assert seen and "tf32" not in seen and torch.backends.cudnn.allow_tf32


def forces(create_graph):
    def run(self, x):
        x = x.requires_grad_()
        energy = plain(self, x)[:, :1]
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=create_graph(self))
        return torch.cat([energy, 1e-8 * slope], dim=1)

    return net(run)


def test_forces_without_a_graph_are_refused():
    model = forces(lambda self: self.training)
    with unchanged(model), refused("create_graph=True", error=sl.UnsupportedModelError):
        sl.jacobian(model, sl.Subnet.whole(model), normal(3, 4))


def test_forces_match_however_small_they_are():
    model, x = forces(lambda self: True), normal(3, 4)
    J = sl.jacobian(model, sl.Subnet.whole(model), x)[0]
    oracle.assert_matches(J[:, 1:], own_call(model, x)[0][:, 1:])


TRANSFORMS = {
    "grad": lambda self, x: torch.func.grad(lambda z: plain(self, z).sum())(x),
    "vmap of grad": lambda self, x: torch.vmap(torch.func.grad(lambda z: plain(self, z)[0]))(x),
    "vmap of jacrev": lambda self, x: torch.vmap(torch.func.jacrev(lambda z: plain(self, z)))(x)[
        :, 0
    ],
    "vmap": lambda self, x: self.b(torch.vmap(self.a)(x).tanh()),
}


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms_inside_forward(name):
    assert_matches_own_call(net(TRANSFORMS[name]), [normal(3, 4)])


KEYWORDS = {
    "mul": lambda w, h: torch.mul(w, other=h),
    "mul by names": lambda w, h: torch.mul(other=w, input=h),
    "method": lambda w, h: h.mul(other=w),
    "add": lambda w, h: torch.add(input=w, other=h).tanh(),
    "addmm": lambda w, h: torch.addmm(input=w, mat1=h, mat2=MASK).tanh(),
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_operands_passed_by_keyword_keep_their_rule(name):
    model = net(lambda self, x: self.b(KEYWORDS[name](self.a.bias, self.a(x))))
    assert_matches_own_call(model, [normal(3, 4)], engine="layerwise")


def test_views_of_one_tensor_may_be_read_through_numpy():
    model = Net(lambda self, x: self.layer(x) * float(self.high.numpy()), layer=nn.Linear(3, 2))
    (model.low, model.high), x = torch.tensor([1.0, 3.0]), torch.randn(4, 3)
    assert torch.allclose(sl.jacobian(model, range(8), x)[1], 3 * model.layer(x))
