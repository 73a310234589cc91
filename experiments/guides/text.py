"""docs/guides/text.md, as `python -m experiments.guides.text --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import datasets
from experiments.shared.command import SENTENCES


def follow(options: argparse.Namespace) -> Figure:
    """Calibrated sentiment from a fine-tuned DistilBERT, which it downloads once (270 MB)."""
    folder: Path = options.data
    size = 100 if options.quick else 300

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenise = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)

    def batches(file, count):
        pairs = sorted(datasets.sentences(folder / file)[:count], key=lambda pair: len(pair[0]))
        for start in range(0, len(pairs), 16):  # sorted by length, they need little padding
            texts, labels = zip(*pairs[start : start + 16], strict=True)
            tokens = tokenise(list(texts), padding=True, truncation=True, return_tensors="pt")
            yield {**tokens, "labels": torch.tensor(labels)}

    laplace = sl.fit(model, batches("stsa.binary.train", size), "classification")
    laplace = laplace.calibrate(batches("stsa.binary.dev", size))

    questions = batches("TREC.test.all", size // 3)
    report = laplace.evaluate(batches("stsa.binary.test", size), unfamiliar=questions)
    print(report)

    texts = ["An absolute delight.", "Not quite as bad as the first.", "When does the train leave?"]
    classifier = laplace.to_module(risk=0.05)
    answer = classifier(**tokenise(texts, padding=True, return_tensors="pt"))
    plain = answer["mean"].softmax(dim=1)
    for row, text in enumerate(texts):
        print(
            f"{text:31} positive {plain[row, 1]:.3f} -> {answer['probs'][row, 1]:.3f}, "
            f"p-value {answer['novelty_p_value'][row]:.2f}, answer: {answer['accepted'][row]}"
        )
    return report.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-text", follow, SENTENCES, arguments)


if __name__ == "__main__":
    main()
