"""`sl.shared`: an input that is never cut, also by a posterior that has been saved."""

import json

import pytest
import torch
from safetensors import safe_open
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.datasets import Indexed
from tests.helpers.problems.labelled import normal
from tests.helpers.problems.whole_batches import Whole, built


class Capped(nn.Linear):
    """Its largest limit is the last, and so is any that the model's examiner would try alone."""

    def forward(self, x, limits):
        return super().forward(x / limits.max())


class Attending(nn.Linear):
    def forward(self, x):
        return (x @ x.T).softmax(dim=1) @ super().forward(x)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_a_mark_outlives_the_fit_and_its_file(structure, tmp_path):
    # No sample of these rows shows that the limits are shared, and the whole call may not be made.
    x, y, limits = normal(6, 3), torch.arange(6) % 3, torch.tensor([1.0, 1, 1, 9, 1, 1]).double()
    p, options = Whole(built(Capped, 3, 3), (x, limits), y), {"memory_limit": 1}
    laplace = p.fit(((x, sl.shared(limits)), y), structure=structure, **options)
    if structure in ("full", "gram"):
        oracle.assert_matches(laplace.precision(), p.precision())
    laplace.save(tmp_path / "posterior")
    for each in laplace, sl.load(tmp_path / "posterior", p.model, **options):
        p.assert_predicted(each)
        p.assert_predicted(each, {"limits": limits, "x": x})
    with safe_open(tmp_path / "posterior", "pt") as file:
        assert any(json.dumps({"shared": {"limits": 1}}) in v for v in file.metadata().values())
        assert file.metadata()["version"] == "2"  # which a release that would cut it refuses


@pytest.mark.parametrize("has_heads", [False, True])
def test_a_remembered_mark_keeps_several_arrays_of_targets_apart(has_heads):
    x, limits, targets = normal(6, 3), normal(3).abs(), (normal(6, 1), normal(6, 1).abs())
    marked, unmarked = [((x, sl.shared(limits)), targets)], [((x, limits), targets)]
    if has_heads:
        model, heads = built(Capped, 3, 2), ("regression", "regression")
        laplace = sl.fit(model, marked, heads, output=lambda f: f.split(1, dim=1))
    else:
        laplace = sl.fit(built(Capped, 3, 1), marked, "regression", noise_std="per_example")
    assert laplace.update(unmarked).log_evidence() == laplace.update(marked).log_evidence()


def test_a_shared_input_may_come_first_or_from_a_dataset_or_be_an_array():
    class Scaled(nn.Linear):
        def forward(self, scale, x):
            return super().forward(x * scale)

    x, y, scale = normal(3, 3), torch.arange(3), normal(3, seed=2)
    p = Whole(built(Scaled, 3, 3), (scale, x), y)
    examples = Indexed([((sl.shared(scale), row), label) for row, label in zip(x, y, strict=True)])
    for data in examples, ((sl.shared(scale.numpy()), x), y):
        laplace = p.fit(data)
        oracle.assert_matches(laplace.precision(), p.precision())
        oracle.assert_matches(laplace.predict((scale, x[:2])).mean, p.jacobian[1][:2])
    assert torch.equal(p.model(sl.shared(scale), x), p.model(scale, x)) and not vars(scale)
    with refused("tensor or a NumPy array", "list"):
        sl.shared([1, 2])


def test_rows_may_depend_on_each_other_if_every_input_is_shared(tmp_path):
    p = Whole(built(Attending, 3, 3), (normal(5, 3),), torch.arange(5) % 3)
    with pytest.raises(sl.UnsupportedModelError, match=r"mixes examples.*sl\.shared"):
        p.fit()
    laplace = p.fit((sl.shared(p.inputs[0]), p.y))
    oracle.assert_matches(laplace.precision(), p.precision())
    laplace.save(tmp_path / "posterior")
    p.assert_predicted(sl.load(tmp_path / "posterior", p.model))


@pytest.mark.filterwarnings("error")
def test_the_warning_of_an_ambiguous_input_names_it_and_the_mark():
    class Sliced(nn.Linear):
        def forward(self, x, sizes):
            return super().forward(x[:, : int(sizes[0])].mean(dim=1))

    p = Whole(built(Sliced, 3, 3), (normal(2, 5, 3), torch.tensor([2, 4])), torch.arange(2))
    with pytest.warns(sl.SubnetlapWarning, match=r"sl\.shared\(sizes\)"):
        p.fit()
    marked = p.inputs[0], sl.shared(p.inputs[1])
    oracle.assert_matches(sl.jacobian(p.model, range(12), marked)[0], p.jacobian[0])
