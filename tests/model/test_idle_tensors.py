"""Tensors that a fit never read are no change of the model, and nor are caches that it sets."""

import pytest
import torch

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
    return LoraConfig(task_type="SEQ_CLS", **sizes, **options)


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
