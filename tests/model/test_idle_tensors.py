"""Tensors that a fit never read are no change of the model, and nor are caches that it sets."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.checks import refused
from tests.helpers.oracle import assert_matches
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")

IDS = torch.randint(1, 9, (6, 5), generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
LABELLED = [(TOKENS, IDS[:, 0] % 2)]
SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.5}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def assert_same(found, wanted):
    for name in "mean", "variance":
        assert_matches(getattr(found, name), getattr(wanted, name), 1e-5)


ROPES = {
    "dynamic": {"factor": 2.0},
    "longrope": {
        "factor": 2.0,
        "short_factor": [1.0, 1.0],
        "long_factor": [2.0, 4.0],
        "original_max_position_embeddings": 8,
    },
}


@pytest.mark.parametrize("kind", ROPES)
def test_rotary_frequencies_after_a_long_generation(kind, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": kind, "rope_theta": 10.0, **ROPES[kind]}
    config = LlamaConfig(**SIZES, max_position_embeddings=8, rope_parameters=rope)
    with seeded(0):
        model = LlamaForCausalLM(config).eval()
    laplace = sl.fit(model, [TOKENS], "next_token", sl.select.Named("model.norm.*"))
    wanted, before = laplace.predict(TOKENS), model.model.rotary_emb.inv_freq.clone()
    laplace.save(tmp_path / "posterior")
    model.generate(IDS[:1], min_new_tokens=6, max_new_tokens=6)
    assert not torch.equal(model.model.rotary_emb.inv_freq, before)
    assert_same(laplace.predict(TOKENS), wanted)
    model.model.rotary_emb.original_inv_freq.mul_(2)
    with refused("inv_freq", error=sl.StalePosteriorError):
        laplace.predict(TOKENS)


def bert(head_seed=0):
    """A pretrained body, under a head that is drawn anew on each loading."""
    from transformers import BertConfig, BertForSequenceClassification

    with seeded(0):
        model = BertForSequenceClassification(BertConfig(**SIZES))
    with seeded(head_seed):
        model.classifier.reset_parameters()
    return model


def lora(**options):
    from peft import LoraConfig

    sizes = {"r": 2, "target_modules": ["query", "value"], "init_lora_weights": False}
    return LoraConfig(task_type="SEQ_CLS", **sizes | options)


def adapted(config):
    from peft import get_peft_model

    with seeded(1):
        return get_peft_model(bert(), config).eval()


def test_a_request_for_another_adapter_warns():
    model = adapted(lora())
    model.add_adapter("other", lora())
    laplace = sl.fit(model.eval(), LABELLED, "classification", sl.select.Named("*lora_B.default*"))
    own = laplace.predict(TOKENS | {"adapter_names": ["default"] * 6})
    assert_same(own, laplace.predict(TOKENS))
    with pytest.warns(sl.SubnetlapWarning, match=r"\['other'\], but .* for \['default'\]"):
        laplace.predict(TOKENS | {"adapter_names": ["default", "other"] * 3})


def test_dora_warns_unless_only_its_magnitudes_are_selected():
    model = adapted(lora(use_dora=True))
    with pytest.warns(sl.SubnetlapWarning, match=r"detaches a function of .*lora_B.*DoRA"):
        sl.fit(model, LABELLED, "classification", sl.select.Named("*lora_B*"))
    sl.fit(model, LABELLED, "classification", sl.select.Named("*magnitude*"))


def prompt_tuning():
    from peft import PromptEncoderConfig

    return PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2, encoder_hidden_size=4)


@pytest.mark.filterwarnings("ignore:Could not find a config")
@pytest.mark.parametrize(("config", "trained"), [(lora, "lora_B"), (prompt_tuning, "mlp_head")])
def test_a_peft_classifier_reloaded_on_its_base(config, trained, tmp_path):
    from peft import PeftModel

    def reloaded():
        model.save_pretrained(tmp_path)
        return PeftModel.from_pretrained(bert(head_seed=5), tmp_path)

    model = adapted(config())
    laplace = sl.fit(model, LABELLED, "classification", sl.select.LastLayer())
    laplace.save(tmp_path / "posterior")
    loaded, wanted = sl.load(tmp_path / "posterior", other := reloaded()), laplace.predict(TOKENS)
    assert_same(loaded.predict(TOKENS), wanted)
    loaded.save(tmp_path / "again")
    assert_same(sl.load(tmp_path / "again", other).predict(TOKENS), wanted)
    [weight for name, weight in model.named_parameters() if trained in name][-1].data[0] += 0.3
    with refused("was fitted on", error=sl.CheckpointError):
        sl.load(tmp_path / "posterior", reloaded())


@pytest.mark.parametrize("targets", [["query", "value"], ["key", "value"]], ids="+".join)
def test_an_adapter_that_is_added_later_counts_once_it_is_active(targets, tmp_path):
    model = adapted(lora())
    laplace = sl.fit(model, LABELLED, "classification", sl.select.Named("*lora_B*"))
    wanted = laplace.predict(TOKENS)
    laplace.save(tmp_path / "posterior")
    model.add_adapter("other", lora(target_modules=targets))
    for each in laplace, sl.load(tmp_path / "posterior", model):
        assert_same(each.predict(TOKENS), wanted)
    model.set_adapter("other")
    with refused(r"\.other\.", error=sl.StalePosteriorError):
        laplace.predict(TOKENS)
    with refused(r"\.other\.", error=sl.CheckpointError):
        sl.load(tmp_path / "posterior", model)


class Routed(nn.Module):
    """Rows that begin above 2 go through `rare`, and those below -2 through `never`."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.never, self.rare, self.body = (nn.Linear(3, 3) for _ in range(3))
            self.head = nn.Linear(3, 2)
        self.double()

    def forward(self, x):
        if (x[:, 0].abs() > 2).any():
            x = self.rare(x) if (x[:, 0] > 2).any() else self.never(x)
        return self.head(self.body(x.to(self.never.weight.dtype)).tanh())


X = torch.rand(40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 1] > 0.5).long()


def test_a_tensor_that_any_example_reads_is_not_idle(tmp_path):
    model = Routed()
    laplace = sl.fit(model, [(X[:3], Y[:3])], "classification", sl.select.Named("head.*"))
    updated, wanted = laplace.update([(X[:1] + 3, Y[:1])]), laplace.predict(X[:3])
    updated.save(tmp_path / "posterior")
    model.never.weight.data += 1
    assert_same(laplace.predict(X[:3]), wanted)
    sl.load(tmp_path / "posterior", model)
    for call in laplace.predict, laplace.update:
        with refused(r"\(never.weight\)", error=sl.StalePosteriorError):
            call(X[:1] - 4)
    model.rare.weight.data += 1
    with refused(r"\(rare.weight\)", error=sl.StalePosteriorError):
        updated.predict(X[:3])
    with refused(r"\(rare.weight\)", error=sl.CheckpointError):
        sl.load(tmp_path / "posterior", model)


def test_a_request_that_bypasses_the_subnet_warns():
    laplace = sl.fit(Routed(), [(X[:3] + 3, Y[:3])], "classification", sl.select.Named("rare.*"))
    assert laplace.predict(X[:1] + 3).variance.min() > 0
    with pytest.warns(sl.SubnetlapWarning, match="do not pass through any of the subnet's"):
        assert not laplace.predict(X[:1]).variance.any()


def test_a_tensor_that_is_selected_or_read_through_a_stored_view_is_not_idle():
    model = nn.Linear(3, 2).double()
    model.unused, model.shift = (nn.Parameter(torch.zeros(2).double()) for _ in range(2))
    model.view = model.shift.data
    model.register_forward_hook(lambda self, _, f: f + self.view)
    with pytest.warns(sl.SubnetlapWarning, match="never depended on unused"):
        laplace = sl.fit(model, [(X, Y)], "classification", range(10))
    for name in "unused", "shift":
        model.get_parameter(name).data += 1e-9
        with refused(rf"\({name}\)", error=sl.StalePosteriorError):
            laplace.predict(X)
        model.get_parameter(name).data.zero_()


@pytest.mark.parametrize(("before", "after"), [(None, 5), (5, None), (5, 7)])
@pytest.mark.parametrize(
    ("subnet", "structure"),
    [(sl.select.Named("body.*", "head.*"), "kron"), (sl.select.LastLayer(), "full")],
)
def test_parameters_that_come_or_go_move_nothing(subnet, structure, before, after, tmp_path):
    parts = Routed()
    model = nn.Sequential(OrderedDict(first=nn.Identity(), body=parts.body, head=parts.head))
    model.first.spare = before and nn.Linear(before, 2)
    laplace = sl.fit(model, [(X, Y)], "classification", subnet, structure=structure)
    laplace = laplace.calibrate([(1 - X, 1 - Y)]) if structure == "kron" else laplace
    wanted, served = laplace.predict(X), laplace.to_module(backward=False)(X)
    names = laplace.subnet.counts
    laplace.save(tmp_path / "posterior")
    model.first.spare = after and nn.Linear(after, 2)
    for each in laplace, sl.load(tmp_path / "posterior", model):
        assert each.subnet.counts == names
        assert_same(each.predict(X), wanted)
        torch.testing.assert_close(each.to_module(backward=False)(X), served)
