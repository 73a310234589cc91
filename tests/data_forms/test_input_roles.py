"""What is cut with its batch and what is shared, and inputs that could be read in two ways."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.side_effects import assert_matches_own_call, fit_whole, net, own_call
from tests.helpers.zoo.case import Net


def mean_up_to(self, x, lengths):
    if x.abs().max() > 100:
        x = x / 100
    return self.b(torch.stack([self.a(s[:n]).tanh().mean(0) for s, n in zip(x, lengths)]))  # noqa: B905


def by_task(self, x, tasks):
    signs = x.new_tensor([1.0 if task == "up" else -2.0 for task in tasks])
    return self.b(self.a(x).tanh() * signs[:, None])


def with_own_tensors(self, x, extras):
    return self.b(self.a(x).tanh() + torch.stack([self.a(each).mean(0) for each in extras]))


LISTS = {
    "lengths": (mean_up_to, (normal(4, 5, 4), [1, 5, 3, 2])),
    "names": (by_task, (normal(4, 4), ("up", "up", "down", "up"))),
    "an array of names": (by_task, (normal(4, 4), np.array(["up", "up", "down", "up"]))),
    "tensors": (with_own_tensors, (normal(3, 4), [normal(n, 4, seed=n) for n in (3, 1, 2)])),
}


@pytest.mark.covering(2)
@pytest.mark.parametrize("options", [{}, {"engine": "loop"}, {"memory_limit": 1}], ids=str)
@pytest.mark.parametrize("name", LISTS)
def test_a_list_is_cut_with_its_batch(name, options):
    run, (x, items) = LISTS[name]
    assert_matches_own_call(net(run), [(x, items), (x[1:] + 1, items[1:])], **options)


def test_vmap_never_gives_all_examples_the_first_item():
    model, inputs = net(by_task), LISTS["names"][1]
    with pytest.raises(sl.UnsupportedModelError, match="list"):
        sl.jacobian(model, sl.Subnet.whole(model), inputs, "functional")


def test_a_selector_tells_examples_apart_by_their_lists():
    model, x = net(by_task), normal(1, 4).expand(2, 4)
    data = [((x, ["up", "down"]), torch.zeros(2, 2))]
    separate = [((x[:1], [task]), torch.zeros(1, 2)) for task in ("up", "down")]
    select = sl.select.LargestVariance(12)
    found, wanted = (select(model, each, "regression") for each in (data, separate))
    assert torch.equal(found.indices, wanted.indices)


def scaled(self, x, scale):
    return self.b(self.a(x * torch.as_tensor(scale, dtype=x.dtype)).tanh())


def scaled_by_the_sum(self, x, scale):
    return self.b(self.a(x * float(scale.sum())).tanh())


def along_edges(self, x, edges):
    hidden = self.a(x).tanh()
    return self.b(hidden.index_add(1, edges[1], hidden[:, edges[0]]))


def masked_attention(self, x, mask):
    return self.b((torch.einsum("st,btd->bsd", mask, self.a(x))).tanh().mean(1))


def named_first(self, x, names):
    return self.b(self.a(x).tanh()) * (2 if names[0] == "double" else 1)


SHARED = {
    "a vector": (scaled, (4,), normal(4, seed=2), 4),
    "a list": (scaled, (4,), [1.0, 2.0, 3.0, 4.0], 4),
    "read as a number": (scaled_by_the_sum, (4,), normal(4, seed=2), 4),
    "edges": (along_edges, (4,), torch.tensor([[0, 1, 2], [1, 2, 3]]), 2),
    "a mask": (masked_attention, (3, 4), torch.ones(3, 3).tril().double(), 3),
    "a list of settings": (named_first, (4,), ["double", "other"], 2),
}


@pytest.mark.parametrize("first", [False, True], ids=["later", "at first"])
@pytest.mark.parametrize("name", SHARED)
def test_a_shared_input_as_long_as_a_batch_stays_shared(name, first):
    run, shape, shared, size = SHARED[name]
    sizes = [size, 5] if first else [5, size]
    assert_matches_own_call(net(run), [(normal(n, *shape, seed=n), shared) for n in sizes])


def test_roles_are_found_without_a_fit_and_after_loading(tmp_path):
    model, inputs = net(scaled), (normal(4, 4), normal(4, seed=2))
    J, f = own_call(model, inputs)
    whole = sl.Subnet.whole(model)
    oracle.assert_matches(sl.jacobian(model, whole, inputs)[0], J)
    oracle.assert_matches(sl.gramian(model, whole, inputs), torch.tensordot(J, J, ([-1], [-1])))
    gradients = sl.gradients.per_example(model, inputs, f - 1, "regression")
    oracle.assert_matches(gradients, J.sum(dim=1))
    fit_whole(model, [(normal(5, 4), inputs[1])]).save(tmp_path / "posterior")
    oracle.assert_matches(sl.load(tmp_path / "posterior", model).predict(inputs).mean, f)


def test_an_input_may_be_shared_in_one_batch_and_not_in_the_next():
    batches = [(normal(5, 4), normal(1, 4)), (normal(3, 4), normal(3, 4, seed=2))]
    assert_matches_own_call(net(scaled), batches)


def test_the_model_is_asked_once():
    sizes = []
    model = net(lambda self, x, scale: sizes.append(len(x)) or scaled(self, x, scale))
    laplace = fit_whole(model, [(normal(7, 4), normal(7, 4, seed=2))])
    sizes.clear()
    laplace.predict((normal(6, 4), normal(6, 4, seed=2)))
    assert [size for size in sizes if size > 1] == [6]


class Optional(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_split_inputs_are_batches_though_forward_takes_two_arguments():
    p = problem(lambda: Optional(5, 2), (5,), "regression", examples=10)
    laplace = p.fit()
    for pieces in p.x.split(5), tuple(np.split(p.x.numpy().copy(), 2)):
        with pytest.warns(sl.SubnetlapWarning, match="2 batches.*read as batches"):
            p.assert_predicted(laplace.predict(pieces))
    with warnings.catch_warnings(action="error"):
        p.assert_predicted(laplace.predict(p.x.split(4)))
    with refused("2 batches", "list", "by name"):
        laplace.predict((p.x[:7].clone(), p.x[7:].clone()))
    oracle.assert_matches(laplace.predict({"x": p.x, "mask": p.x}).mean, p.model(p.x * p.x))


def test_a_tuple_that_could_be_batches_is_one_call_with_a_warning():
    p = problem(lambda: Optional(5, 2), (5,), "regression", examples=10)
    laplace, mask = p.fit(), normal(10, 5, seed=3)
    with pytest.warns(sl.SubnetlapWarning, match="2 batches.*list.*by name.*read as one call"):
        oracle.assert_matches(laplace.predict((p.x, mask)).mean, p.model(p.x, mask))
    with warnings.catch_warnings(action="error"):  # batches would have one shape
        mean = laplace.predict((p.x, mask[:, :1])).mean
    oracle.assert_matches(mean, p.model(p.x, mask[:, :1]))


def test_an_update_refuses_a_tuple_that_could_be_batches():
    class Sum(nn.Linear):
        def forward(self, *terms):
            return super().forward(sum(terms))

    p = problem(lambda: Sum(5, 2), (5,), "regression", examples=10)
    with refused("3 batches", "list", "by name"):
        p.fit().update((p.x, 2 * p.x, 3 * p.x))


@pytest.mark.parametrize("width", [1, 3])
def test_a_list_that_could_be_inputs_and_targets_is_two_batches_with_a_warning(width):
    p = problem(lambda: nn.Linear(width, width), (width,), "regression", examples=10)
    laplace = p.fit()
    with pytest.warns(sl.SubnetlapWarning, match="inputs alone.*read as two batches"):
        p.assert_predicted(laplace.predict([p.x[:5].clone(), p.x[5:].clone()]))


@pytest.mark.parametrize("kind", [list, tuple])
def test_inputs_and_targets_of_one_shape_are_not_two_batches(kind):
    p = problem(lambda: nn.Linear(1, 1), (1,), "regression", examples=10)
    laplace = p.fit()
    with refused("inputs alone"):
        laplace.predict((p.x, p.y))
    with refused("inputs alone"):
        laplace.predict(kind([p.x, p.y.flatten()]))
    p.assert_predicted(laplace.predict(kind(p.x.split(5))))
    p.assert_predicted(laplace.predict([(p.x[:5].clone(),), (p.x[5:].clone(),)]))


def test_a_mask_on_an_array_is_never_dropped():
    p = dense("regression")
    x, y = np.ma.array(p.x.numpy()), np.ma.array(p.y.numpy())
    p.assert_fitted(p.fit([(x, y)]))
    y[2, 1] = np.ma.masked
    with refused("target of batch 0", "masked", "Drop"):
        p.fit([(x, y)])
    x[0, 0] = np.ma.masked
    with refused("input of batch 0", "masked"):
        p.fit().predict(x)
    with refused("masked"):
        dense().fit([(p.x[:2], list(np.ma.array([0, 1], mask=[False, True])))])


@pytest.mark.parametrize("make", [dense, convolutional])
def test_one_row_without_its_batch_axis(make, tmp_path):
    p = make()
    p.fit().save(tmp_path / "posterior")
    for laplace in p.fit(), sl.load(tmp_path / "posterior", p.model):
        with refused("one example without a batch axis", r"x\[None\]"):
            laplace.predict(p.x[0])
    with refused(r"shape \(2,\)", f"{p.x.ndim} axes"):
        p.fit().predict(p.x.flatten()[:2])


def one_feature():
    return problem(lambda: nn.Linear(1, 1), (1,), "regression")


@pytest.mark.parametrize("make", [dense, convolutional, one_feature])
def test_a_dataset_of_examples_or_of_batches(make):
    p = make()
    batched = (each.unflatten(0, (3, 3)) for each in (p.x, p.y))
    for dataset in TensorDataset(p.x, p.y), TensorDataset(*batched):
        laplace = p.fit(dataset)
        p.assert_fitted(laplace)
        p.assert_predicted(laplace.predict(dataset))
        p.assert_predicted(laplace.predict(TensorDataset(dataset.tensors[0])))


def test_an_integer_input_that_may_be_shared_is_not_cut_in_silence():
    def run(self, x, sizes):
        return self.layer(x[:, : int(sizes[0])].mean(dim=1))

    model, inputs = Net(run, layer=nn.Linear(3, 2)), (torch.randn(2, 5, 3), torch.tensor([2, 4]))
    with pytest.warns(sl.SubnetlapWarning, match="integer input is as long as the batch"):
        sl.jacobian(model, range(8), inputs)
