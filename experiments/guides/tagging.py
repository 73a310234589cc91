"""docs/guides/tagging.md, as `python -m experiments.guides.tagging --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForTokenClassification, AutoTokenizer

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import datasets


def follow(options: argparse.Namespace) -> Figure:
    """Named entities in short posts, from a BERT tagger that it downloads once (430 MB)."""
    folder: Path = options.data

    name = "dslim/bert-base-NER"
    tokenise = AutoTokenizer.from_pretrained(name)
    model = AutoModelForTokenClassification.from_pretrained(name)
    kinds = {"person": "PER", "location": "LOC", "group": "ORG", "corporation": "ORG"}

    def label_of(tag):
        if tag != "O":
            tag = tag[:2] + kinds.get(tag[2:], "MISC")
        return model.config.label2id[tag]

    def batch_of(posts):
        words = [[word for word, _ in post] for post in posts]
        tokens = tokenise(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(tokens["input_ids"], -100)
        for row, post in enumerate(posts):
            for place, (_, tag) in enumerate(post):
                pieces = tokens.word_to_tokens(row, place)
                if pieces is not None:  # the tokeniser drops some symbols
                    labels[row, pieces.start] = label_of(tag)
        return {**tokens, "labels": labels}

    def batches(posts):
        posts = sorted(posts, key=len)  # so that they need little padding
        return [batch_of(posts[start : start + 16]) for start in range(0, len(posts), 16)]

    posts = datasets.tagged_words(folder / "emerging.dev.conll")
    fifth = len(posts) // 5
    known, validation, test = map(batches, [posts[:fifth], posts[fifth:-fifth], posts[-fifth:]])

    laplace = sl.fit(model, known, "classification", class_dim=-1).calibrate(validation)
    report = laplace.evaluate(test)
    print(report)

    prediction = laplace.predict(test)
    width = prediction.probs.shape[1]
    labels = [torch.nn.functional.pad(b["labels"], (0, width), value=-100)[:, :width] for b in test]
    labels = torch.cat(labels)
    is_entity = (labels >= 0) & (labels != label_of("O"))
    for by_class in False, True:
        sets = prediction.prediction_set(0.9, by_class=by_class, allow_empty=False)
        covered = sets[is_entity].gather(1, labels[is_entity].unsqueeze(1)).float().mean()
        size = sets[labels >= 0].sum(dim=1).float().mean()
        print(f"by_class={by_class}: {covered:.0%} of entities covered, {size:.1f} tags in a set")

    tagger = laplace.to_module(risk=0.05)
    request = tokenise("Ada Lovelace saw Hamilton in London", return_tensors="pt")
    answer = tagger(**request)
    tags = answer["probs"][0].argmax(dim=1).tolist()
    rows = list(zip(request.tokens(), tags, answer["accepted"][0], strict=True))
    for token, tag, accepted in rows[1:-1]:  # without [CLS] and [SEP]
        print(f"{token:10} {model.config.id2label[tag]:7} {'keep' if accepted else 'review'}")
    return report.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    data = "holds emerging.dev.conll, from github.com/leondz/emerging_entities_17"
    runner.run("guide-tagging", follow, data, arguments)


if __name__ == "__main__":
    main()
