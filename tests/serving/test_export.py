"""Compiled, exported and under onnxruntime, at other sizes than were traced."""

import pytest
import torch
from torch.export import Dim

import subnetlap as sl
from tests.helpers.problems.exporting import exported, under_onnxruntime
from tests.helpers.problems.serving import (
    Net,
    Pooled,
    assert_same,
    fitted,
    head,
    log_softmax,
    padded,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def case(name):
    """A posterior, and inputs of three sizes."""
    torch.manual_seed(0)
    if name in ("calibrated", "forward only"):
        model = Pooled()
        subnet = head(model) if name == "calibrated" else None
        laplace = fitted(model, padded(60), "classification", subnet, True, structure="kron")
        return laplace, [padded(3, 4), padded(1, 2), padded(6, 7)]
    likelihood, structure, calibrated = name.split()
    model = Net(3, log_softmax) if likelihood == "classification" else Net(2)
    x = torch.randn(40, *[3] * (likelihood != "classification"), 4)
    laplace = fitted(model, x, likelihood, head(model), calibrated == "yes", structure=structure)
    return laplace, [(x[:5],), (x[:1],), (3 * torch.randn(7, *[6] * (x.ndim - 2), 4),)]


def wanted(laplace, module, args):
    return module(*args) if "no backward" in repr(module) else laplace.predict(args)


@pytest.mark.parametrize("name", ["classification full no", "forward only"])
def test_the_exported_program_and_the_onnx_file(name, tmp_path):
    laplace, inputs = case(name)
    module = laplace.to_module(backward=False)
    program = exported(module, inputs[0])
    onnx = under_onnxruntime(program, list(module(*inputs[0])), tmp_path)
    for args in inputs:
        assert_same(program.module()(*args), own := wanted(laplace, module, args))
        assert_same(onnx(*args), own)


@pytest.mark.parametrize(
    "name", ["regression diag yes", "bernoulli gram no", "heteroscedastic full no"]
)
def test_export_with_a_prediction_at_each_position(name):
    laplace, inputs = case(name)
    program = exported(laplace.to_module(), inputs[0]).module()
    for args in inputs:
        assert_same(program(*args), laplace.predict(args))


def test_a_transformers_classifier_is_exported_by_its_keywords():
    import transformers

    sizes = {"vocab_size": 20, "dim": 4, "hidden_dim": 4, "n_layers": 1, "n_heads": 1}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    first, second = (
        dict(zip(("input_ids", "attention_mask"), padded(*shape), strict=True))
        for shape in ((4, 5), (1, 7))
    )
    data = [first | {"labels": torch.arange(4) % 2}]
    laplace = sl.fit(model.eval(), data, "classification", sl.select.LastLayer())
    shapes = dict.fromkeys(first, {0: Dim("batch"), 1: Dim("length", max=512)})
    program = torch.export.export(laplace.to_module(), (), first, dynamic_shapes=shapes)
    assert_same(program.module()(**second), laplace.predict(second))


def test_compile_takes_one_graph():
    laplace, inputs = case("calibrated")
    compiled = torch.compile(laplace.to_module(), fullgraph=True, backend="eager")
    assert_same(compiled(*inputs[0]), laplace.predict(inputs[0]))


def test_the_general_route_compiles_and_says_why_it_cannot_be_exported():
    laplace = fitted(Net(), x := torch.randn(10, 4))
    module = laplace.to_module()
    assert_same(torch.compile(module, backend="eager")(x), laplace.predict(x))
    with pytest.raises(sl.SubnetlapError, match="spans several layers"):
        torch.export.export(module, (x,))
