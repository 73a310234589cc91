"""Laplace-LoRA: distilgpt2 with an adapter answers SST-2 prompts, and then product reviews.

Run `python -m experiments.guides.laplace_lora --data FOLDER`. The adapter is trained on the first
run, and kept under `--out`. docs/guides/laplace-lora.md quotes `follow`.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import command, datasets

MODEL = "distilbert/distilgpt2"
SIZES = {
    "stsa.binary.train": 600,
    "stsa.binary.dev": 300,
    "stsa.binary.test": 400,
    "custrev.all": 400,
}
EPOCHS = 5
_MOST_WORDS = 40

Batches = list[dict[str, Tensor]]


def with_adapter(base: nn.Module, train: Batches, answers: list[int], kept: Path) -> nn.Module:
    """Train an adapter on each block's attention to choose between the answers, or load `kept`."""
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(base, config).eval()
    if kept.exists():
        set_peft_model_state_dict(model, torch.load(kept, weights_only=True))
        return model
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for epoch in range(EPOCHS):
        total = 0.0
        for place in torch.randperm(len(train)).tolist():
            tokens, mask, labels = train[place].values()
            hidden = base.transformer(tokens, attention_mask=mask).last_hidden_state
            last = hidden[torch.arange(len(mask)), mask.sum(dim=1) - 1]
            loss = F.cross_entropy(last @ base.lm_head.weight[answers].T, labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() / len(train)
        command.note(f"epoch {epoch + 1}: training loss {total:.3f}")
    optimiser.zero_grad()
    torch.save(get_peft_model_state_dict(model), kept)
    return model


def follow(options: argparse.Namespace) -> Figure:
    """A posterior over a LoRA adapter of distilgpt2, which it downloads once (350 MB)."""
    sizes = [24] * len(SIZES) if options.quick else list(SIZES.values())
    kept = options.out / f"lora-{sizes[0]}-seed-{options.seed}.pt"

    tokeniser = AutoTokenizer.from_pretrained(MODEL)
    tokeniser.pad_token = tokeniser.eos_token
    answers = [tokeniser(word).input_ids[0] for word in (" negative", " positive")]

    def ask(texts):
        prompts = [f"Review: {text}\nSentiment:" for text in texts]
        return tokeniser(prompts, padding=True, return_tensors="pt")

    def batches(file, count):
        pairs = datasets.sentences(options.data / file)[:count]
        pairs = [(" ".join(text.split()[:_MOST_WORDS]), label) for text, label in pairs]
        pairs.sort(key=lambda pair: len(tokeniser(pair[0]).input_ids))  # to save on padding
        for start in range(0, len(pairs), 8):
            texts, labels = zip(*pairs[start : start + 8], strict=True)
            yield {**ask(texts), "labels": torch.tensor(labels)}

    train, validation, test, products = map(list, map(batches, SIZES, sizes))
    model = with_adapter(AutoModelForCausalLM.from_pretrained(MODEL), train, answers, kept)
    start = time.process_time()

    lora, output = sl.select.Named("*lora_*"), sl.AnswerTokens(answers)
    laplace = sl.fit(model, train, "classification", lora, structure="kron", output=output)
    laplace = laplace.calibrate(validation)
    on_films, on_products = laplace.evaluate(test), laplace.evaluate(products)
    print(laplace, on_films, on_products, sep="\n\n")

    print(f"\nThese five lines took {time.process_time() - start:.0f} CPU seconds.\n")
    texts = ["a warm and funny film .", "the battery lasts a day .", "wo ist der bahnhof ?"]
    prediction = laplace.predict(ask(texts))
    plain, p_values = prediction.mean.softmax(dim=1), prediction.novelty_p_value
    for text, before, after, p in zip(texts, plain, prediction.probs, p_values, strict=True):
        print(f"{text:25} positive {before[1]:.3f} -> {after[1]:.3f}, p-value {p:.2f}")
    return on_products.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("laplace_lora", follow, command.SENTENCES, arguments)


if __name__ == "__main__":
    main()
