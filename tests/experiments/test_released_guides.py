"""The guides of release 7e236eb still run, on tiny stand-ins for their downloads.

They are here, and not with the other released pages in tests/test_docs.py, for these fixtures.
"""

import peft
import pytest
import torch
import transformers

import experiments
import subnetlap as sl
from experiments.shared import datasets
from tests.helpers.manuals import released_pages, run_blocks

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

PAGES = released_pages("7e236eb")


@pytest.mark.parametrize(
    ("guide", "settings", "size", "inputs"),
    [
        ("images", 'Path("CIFAR_FOLDER"), 1000', 40, 8),
        ("tabular", 'Path("UCI_FOLDER"), 2000', 5, 6),
        ("text", 'Path("SENTENCES_FOLDER"), 300', 100, 3),
    ],
    ids=["images", "tabular", "text"],
)
def test_a_guide_with_the_readers_own_settings(
    guide, settings, size, inputs, data, offline, monkeypatch
):
    monkeypatch.setattr(experiments, "datasets", datasets, raising=False)  # where it then was
    page = f"docs/guides/{guide}.md"
    assert settings in PAGES[page][0]
    blocks = [block.replace(settings, f"data, {size}") for block in PAGES[page]]
    prediction = run_blocks(blocks, page, data=data)["prediction"]
    assert prediction.novelty_p_value.shape == (inputs,)


def test_the_excerpts_of_the_lora_guide(offline):
    page = "docs/guides/laplace-lora.md"
    tokenising, *others = PAGES[page]
    names = run_blocks([tokenising], page, AutoTokenizer=transformers.AutoTokenizer, MODEL="gpt2")
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    config = peft.LoraConfig(
        r=1, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    texts = ["a fine film", "dull", "a dull film", "fine"]
    for first, part in enumerate(["train", "validation", "test", "products"]):
        batch = names["ask"]([f"{texts[first]} {text}" for text in texts * 3])
        names[part] = [{**batch, "labels": torch.arange(12) % 2}]
    model = peft.get_peft_model(base, config).eval()
    found = run_blocks(others, page, **names, sl=sl, model=model, texts=texts)
    assert found["p_values"].shape == (4,)
