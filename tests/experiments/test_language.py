"""The two scripts for distilgpt2, with a tiny random GPT-2 and made-up reviews in its place."""

import re
from types import SimpleNamespace

import pytest
import torch

transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from experiments import laplace_lora, next_token  # noqa: E402

WORDS = ["end", "unknown", "negative", "positive", "dull", "fine", "a", "film"]


def tokeniser(_name):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "unknown"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", model_input_names=inputs
    )


def gpt2(_name):
    sizes = {"vocab_size": 520, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 16}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, initializer_range=0.7, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def run(tmp_path, monkeypatch):
    for shift, name in enumerate(laplace_lora.SIZES):
        lines = (f"{n % 2} a {WORDS[4 + (n % 5 > shift)]} {WORDS[n % 7 + 1]}" for n in range(24))
        (tmp_path / name).write_text("\n".join(lines))

    def run(script):
        for name, load in ("AutoTokenizer", tokeniser), ("AutoModelForCausalLM", gpt2):
            monkeypatch.setattr(script, name, SimpleNamespace(from_pretrained=load))
        monkeypatch.setattr("subnetlap.evaluation.Report.plot", lambda _: no_figure)
        threads = str(torch.get_num_threads())
        with torch.random.fork_rng([]):
            script.main(
                [f"--data={tmp_path}", f"--out={tmp_path}", f"--threads={threads}", "--quick"]
            )
        return (tmp_path / f"{script.__name__.split('.')[-1]}-quick.md").read_text("utf-8")

    no_figure = SimpleNamespace(savefig=lambda *_, **__: None)  # drawing would double the time
    return run


def test_laplace_lora_takes_all_of_the_adapter(run):
    assert f"classification, {8 * (4 + 12)} weights, 24 examples, kron" in run(laplace_lora)


@pytest.mark.filterwarnings("ignore:.*edge of the range")
def test_next_token_scores_a_batch_at_a_time_as_the_report_does(run):
    text = run(next_token)
    reported = re.search(r"NLL ↓\s+([\d.]+)", text)[1]
    own = re.search(r"`predict` is (\d+\.\d+)", text)[1]
    assert float(own) == pytest.approx(float(reported), abs=0.01)
