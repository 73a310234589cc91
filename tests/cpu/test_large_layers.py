"""What a CPU does differently for the wide layers and large tables of a pretrained model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import subnetlap as sl
from subnetlap import cpu
from subnetlap.cpu import products
from subnetlap.jacobians.differentiator import Differentiator
from subnetlap.jacobians.engines.rules import embedding
from subnetlap.jacobians.front import one_batch
from subnetlap.jacobians.planning.sizes import RowRequest
from subnetlap.model.calling import ModelCall
from tests.helpers import oracle
from tests.helpers.checks import count_calls
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.zoo.case import Net


@pytest.mark.parametrize("checkpointed", [False, True])
def test_positions_with_no_cotangent_cost_no_product(checkpointed):
    def run(self, x):
        h = self.first(x)
        h = checkpoint(self.wide, h, use_reentrant=False) if checkpointed else self.wide(h).relu_()
        return (h * (x[..., :1] > 1)).sum(dim=1)[:, 1:3]

    model = seeded(Net(run, first=nn.Linear(2, 256), wide=nn.Linear(256, 512)), 0.1)
    x, indices = normal(4, 20, 2), torch.arange(0, 512, 50)
    plan = sl.plan(model, indices, x)
    sl.jacobian(model, indices, x, plan)
    (J, _), operations = recorded(sl.jacobian, model, indices, x, plan)
    assert_matches(J, oracle.jacobian(model, x, indices)[0])
    backward = [each.inputs[0].shape for each in operations.named("mm")]
    assert backward and all(rows <= (x[..., 0] > 1).sum() for rows, _ in backward)


def test_the_trial_forms_no_whole_gradient_of_a_large_table():
    model = nn.Sequential(nn.Embedding(2**14, 64, padding_idx=0), nn.Tanh(), nn.Flatten())
    tokens, indices = torch.tensor([[0, 7, 7], [9, 7, 2**14 - 1]]), [3, 70, 7 * 64 + 1, 2**20 - 1]
    model.append(nn.Linear(192, 2))
    plan, operations = recorded(sl.plan, model, indices, tokens)
    assert plan.engines == {"0.weight": "layerwise"} and operations.largest < 2**20
    assert not plan.findings.trials.unproven


@pytest.mark.parametrize("tied", [False, True])
def test_a_whole_large_table_passes_its_trial_and_a_wrong_rule_does_not(tied, monkeypatch):
    def run(self, tokens):
        h = self.table(tokens).tanh().sum(dim=1)
        return (F.linear(h, self.table.weight) if tied else h)[:, 6:8]

    def engines():
        subnet = sl.Subnet.whole(model)
        differentiator = Differentiator(ModelCall(model), subnet, "auto", 2**30, by_layer=True)
        with differentiator.open() as session:
            session.chunk_examples(one_batch(tokens), RowRequest(1))
        return differentiator.plan.engines

    model = seeded(Net(run, table=nn.Embedding(2**14, 64, padding_idx=0)), 0.3).float()
    tokens = torch.tensor([[0, 7, 7], [9, 7, 2**14 - 1]])
    chosen, operations = recorded(engines)
    assert chosen == {"table.weight": "layerwise"}
    passes = [op for name in ("nan_to_num", "sub", "dist") for op in operations.named(name)]
    assert passes and all(op.inputs[0].numel() < 2**20 for op in passes), "the table was copied"
    right = embedding.lookup_layer

    def wrong(call):  # in the table's last row alone
        call.arguments["input"] = call.arguments["input"].clamp(max=2**14 - 2)
        return right(call)

    monkeypatch.setattr(embedding, "lookup_layer", wrong)
    assert engines() != {"table.weight": "layerwise"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="built without oneDNN")
@pytest.mark.parametrize("layout", ["plain", "time first", "checkpointed, time first"])
def test_products_through_onednn_are_right_and_have_few_shapes(layout, monkeypatch):
    def run(self, x):
        h = self.first(x).tanh()
        h = h if layout == "plain" else h.transpose(0, 1)
        h = checkpoint(self.wide, h, use_reentrant=False) if "check" in layout else self.wide(h)
        return h.tanh().mean(dim=int(layout == "plain"))[:, :2]

    shapes, real = set(), products.onednn_linear
    monkeypatch.setattr(products, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(products, "onednn_linear", lambda x, *a: shapes.add(len(x)) or real(x, *a))
    model = seeded(Net(run, first=nn.Linear(2, 256), wide=nn.Linear(256, 512)), 0.1)
    x, indices = normal(3, 37, 2), torch.arange(0, 132_000, 50)[[0, 3, 12, 500, 2639]]
    wanted = oracle.jacobian(model, x, indices)
    J, f = sl.jacobian(model.float(), indices, x.float(), "layerwise")
    assert_matches(J, wanted[0], 1e-4)
    assert_matches(f, wanted[1], 1e-4)
    assert shapes == ({32, 64} if layout == "plain" else {32})  # one example has no other order


@pytest.mark.parametrize("switch", ["torch's", "ours"])
def test_onednn_is_left_alone_if_it_is_turned_off(switch, monkeypatch):
    monkeypatch.setattr(products, "onednn_is_quicker", lambda: True)
    if switch == "ours":
        monkeypatch.setattr(cpu, "tuning_applies", lambda device: False)
    else:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    calls = count_calls(monkeypatch, products, "onednn_linear")
    assert products.linear(torch.ones(64, 3), torch.ones(2, 3)).eq(3).all() and not calls
