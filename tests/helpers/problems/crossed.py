"""Random problems, and random ways to present one that should not change its numbers."""

from dataclasses import dataclass
from functools import partial
from random import Random

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

import subnetlap as sl

FEATURES, VOCABULARY, LONGEST = 3, 7, 5
WIDTHS = {
    "classification": 3,
    "bernoulli": 2,
    "regression": 2,
    "heteroscedastic": 2,
    "next_token": VOCABULARY,
}
# What a network reads and answers: a table's rows, texts as a whole, or each token of texts.
LIKELIHOODS = {
    "table": ["classification", "bernoulli", "regression", "heteroscedastic"],
    "texts": ["classification", "bernoulli", "regression", "heteroscedastic"],
    "tokens": ["classification", "next_token"],
}
FORMS = ["pairs", "generator", "loader", "dataset", "adapter", "arrays"]
SUBNETS = {
    "default": None,
    "all": sl.select.Trainable(),
    "heads": sl.select.Named("heads.*"),
    "body": sl.select.Named("body"),
}


def deal(seed, feature, values):
    """One of the values, at random, but so that a few seeds in a row use them all."""
    turn, place = divmod(seed, len(values))
    return Random(f"{feature} {turn}").sample(list(values), len(values))[place]


@dataclass(frozen=True)
class Problem:
    """All that may change the numbers."""

    seed: int
    network: str
    likelihoods: tuple[str, ...]
    structure: str
    subnet: str
    update: str | None
    finish: str | None

    @classmethod
    def drawn(cls, seed):
        pick = partial(deal, seed)
        network = pick("network", LIKELIHOODS)
        heads = range(pick("head count", [1, 1, 2]))
        return cls(
            seed=seed,
            network=network,
            likelihoods=tuple(pick(f"likelihood {head}", LIKELIHOODS[network]) for head in heads),
            structure=pick("structure", ["auto", "full", "gram", "diag", "kron"]),
            subnet=pick("subnet", SUBNETS),
            update=pick("update", [None, "labelled", "inputs", "move_mean"]),
            finish=pick("finish", [None, None, "tune", "calibrate", "calibrate", "calibrate"]),
        )


@dataclass(frozen=True)
class Presentation:
    """All that may not. The defaults are the plainest choices."""

    heads: str = "plain"  # which is a tuple if there are several
    form: str = "pairs"
    batch_size: int = 1000
    side: str = "right"
    extra_padding: int = 0
    pad_token: int = 0
    fitted_at_once: bool = True
    saved_after: str | None = None
    asked: str = "predict"

    @classmethod
    def drawn(cls, seed):
        pick = partial(deal, seed)
        return cls(
            heads=pick("heads", ["plain", "tuple", "dict"]),
            form=pick("form", FORMS),
            batch_size=pick("batch_size", [4, 11, 1000]),
            side=pick("side", ["left", "right"]),
            extra_padding=pick("extra_padding", [0, 1, 6]),
            pad_token=pick("pad_token", range(VOCABULARY)),
            fitted_at_once=pick("fitted_at_once", [True, False]),
            saved_after=pick("saved_after", [None, "fit", "update", "finish"]),
            asked=pick("asked", ["predict", "module"]),
        )

    def pack(self, values):
        """One value for each head, in the form that the model and the library then use."""
        if self.heads == "dict":
            return {f"head {number}": value for number, value in enumerate(values)}
        if self.heads == "plain" and len(values) == 1:
            return values[0]
        return tuple(values)

    def unpack(self, packed, count):
        if self.heads == "dict":
            return [packed[f"head {number}"] for number in range(count)]
        if self.heads == "plain" and count == 1:
            return [packed]
        return list(packed)


class TableNetwork(nn.Module):
    def __init__(self, problem, presentation):
        super().__init__()
        self.body = nn.Linear(FEATURES, 4)
        self.heads = nn.ModuleList(nn.Linear(4, WIDTHS[name]) for name in problem.likelihoods)
        self.pack = presentation.pack

    def forward(self, x):
        return self.answer(self.body(x).tanh())

    def answer(self, features):
        return self.pack([head(2 * features) for head in self.heads])


class TextNetwork(TableNetwork):
    """A token sees itself and the real tokens before it, so padding changes no real output."""

    def __init__(self, problem, presentation):
        super().__init__(problem, presentation)
        self.embedding = nn.Embedding(VOCABULARY, FEATURES)
        self.pools = problem.network == "texts"

    def forward(self, input_ids, attention_mask):
        real = attention_mask[:, :, None]
        own = self.embedding(input_ids)
        features = self.body(own + (own * real).cumsum(dim=1) / 2).tanh()
        if self.pools:
            features = (features * real).sum(dim=1) / real.sum(dim=1)
        return self.answer(features)


class Presented:
    """A problem's model and data, in one presentation. Examples are named by a range."""

    def __init__(self, problem, presentation, count):
        self.problem = problem
        self.presentation = presentation
        network = TableNetwork if problem.network == "table" else TextNetwork
        with torch.random.fork_rng([]):
            torch.manual_seed(problem.seed)
            self.model = network(problem, presentation).double()
            self.inputs = [self._draw_input() for _ in range(count)]
            self.targets = [self._draw_targets(example) for example in self.inputs]

    def _draw_input(self):
        if self.problem.network == "table":
            return torch.randn(FEATURES, dtype=torch.float64)
        return torch.randint(VOCABULARY, (int(torch.randint(2, LONGEST + 1, ())),))

    @torch.no_grad()
    def _draw_targets(self, example):
        """They follow the model loosely, so that a calibration has something to find."""
        outputs = self.outputs_alone(example)
        pairs = zip(self.problem.likelihoods, outputs, strict=True)
        return [_draw_target(name, f, example) for name, f in pairs]

    def outputs_alone(self, example):
        """Each head's outputs for one example, in a batch of its own with no padding."""
        arguments = [example[None]]
        if self.problem.network != "table":
            arguments.append(torch.ones_like(example)[None])
        return [f[0] for f in self.unpack(self.model(*arguments))]

    def unpack(self, packed):
        return self.presentation.unpack(packed, len(self.problem.likelihoods))

    def arguments(self, examples):
        """The model's arguments for these examples as one batch, by name."""
        inputs = [self.inputs[number] for number in examples]
        if self.problem.network == "table":
            return {"x": torch.stack(inputs)}
        return {
            "input_ids": self._padded(inputs, self.presentation.pad_token),
            "attention_mask": self._padded([torch.ones_like(ids) for ids in inputs], 0),
        }

    def labels(self, examples):
        heads = zip(*(self.targets[number] for number in examples), strict=True)
        if self.problem.network == "tokens":
            return [self._padded(head, -100) for head in heads]
        return [torch.stack(head) for head in heads]

    def _padded(self, rows, value):
        length = max(map(len, rows)) + self.presentation.extra_padding
        padded = []
        for row in rows:
            missing = length - len(row)
            sides = (missing, 0) if self.presentation.side == "left" else (0, missing)
            padded.append(nn.functional.pad(row, sides, value=value))
        return torch.stack(padded)

    def cut(self, examples):
        size = self.presentation.batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def unlabelled(self, examples):
        """Batches of inputs. Each is padded to a length of its own."""
        batches = [self.arguments(part) for part in self.cut(examples)]
        if self.adapter:
            return [Record(batch, None) for batch in batches]
        if self.problem.network == "table":
            return [(batch["x"],) for batch in batches]
        return batches

    def labelled(self, examples):
        """The data in the presentation's form."""
        form = self.presentation.form
        if form == "dataset":
            return self._dataset(examples)
        if form == "loader":
            return DataLoader(examples, self.presentation.batch_size, collate_fn=self._batch)
        batches = (self._batch(part) for part in self.cut(examples))
        return batches if form == "generator" else list(batches)

    def _batch(self, examples):
        form, pack = self.presentation.form, self.presentation.pack
        arguments, labels = self.arguments(examples), self.labels(examples)
        if form == "adapter":
            return Record(arguments, pack(labels))
        if form == "arrays":
            labels = [head.numpy() for head in labels]
            arguments = {name: tensor.numpy() for name, tensor in arguments.items()}
        if "x" in arguments:
            x = pd.DataFrame(arguments["x"]) if form == "arrays" else arguments["x"]
            return x, pack(labels)
        if form == "loader":
            return {**arguments, "labels": pack(labels)}
        if form == "generator":
            return tuple(arguments.values()), pack(labels)
        return arguments, pack(labels)

    def _dataset(self, examples):
        """Single examples, which are all of one length."""
        arguments, labels = self.arguments(examples), self.labels(examples)
        items = []
        for row in range(len(examples)):
            inputs = {name: tensor[row] for name, tensor in arguments.items()}
            targets = self.presentation.pack([head[row] for head in labels])
            items.append((inputs.get("x", inputs), targets))
        return torch.utils.data.Subset(items, range(len(items)))

    @property
    def adapter(self):
        return Record.adapted if self.presentation.form == "adapter" else None


@dataclass
class Record:
    """A batch of the user's own kind."""

    arguments: dict
    labels: object

    def adapted(self):
        return self.arguments, self.labels


def _draw_target(likelihood, f, example):
    if likelihood == "next_token":
        return example
    if likelihood == "classification":
        return torch.distributions.Categorical(logits=2 * f).sample()
    if likelihood == "bernoulli":
        return torch.bernoulli(torch.sigmoid(2 * f))
    mean = f[:1] if likelihood == "heteroscedastic" else f
    return mean + torch.randn_like(mean) / 2
