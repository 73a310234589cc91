"""docs/guides/downloaded.md, as `python -m experiments.guides.downloaded --data FOLDER`."""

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
    """A film-review model on product reviews, without its training data (a 270 MB download)."""
    folder: Path = options.data
    size = 60 if options.quick else 300

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenise = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)

    def batches(pairs, labelled):
        pairs = sorted(pairs, key=lambda pair: len(pair[0]))
        for start in range(0, len(pairs), 16):
            texts, labels = zip(*pairs[start : start + 16], strict=True)
            tokens = tokenise(list(texts), padding=True, truncation=True, return_tensors="pt")
            yield {**tokens, "labels": torch.tensor(labels)} if labelled else tokens

    reviews = datasets.sentences(folder / "custrev.all")
    laplace = sl.fit(model, batches(reviews[: 2 * size], labelled=False), "classification")

    laplace = laplace.calibrate(batches(reviews[2 * size : 3 * size], labelled=True))
    test = batches(reviews[3 * size : 4 * size], labelled=True)
    report = laplace.evaluate(test)
    print(report)

    for file in "custrev.all", "TREC.test.all", "stsa.binary.test":
        texts = batches(datasets.sentences(folder / file)[-size // 3 :], labelled=False)
        flagged = laplace.predict(texts).novelty_p_value <= 0.05
        print(f"{file:17} {flagged.float().mean():.0%} flagged as unfamiliar")
    return report.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-downloaded", follow, SENTENCES, arguments)


if __name__ == "__main__":
    main()
