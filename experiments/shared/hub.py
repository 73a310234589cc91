"""The pretrained models that experiments download from Hugging Face, and batches of their text."""

from typing import TYPE_CHECKING

import torch

from experiments.shared.datasets import Batches, Sentences

if TYPE_CHECKING:  # It takes seconds to import, and most experiments have no text.
    from transformers import PreTrainedTokenizerBase as Tokeniser

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "distilbert/distilgpt2"
TAGGER = "dslim/bert-base-NER"
RESNET18 = "timm/resnet18.a1_in1k"


def tokeniser(model_name: str) -> "Tokeniser":
    """Load a model's tokeniser. One with no token for padding pads with its end of text."""
    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(model_name)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def by_length(tokenise: "Tokeniser", pairs: Sentences) -> Sentences:
    """Sort sentences by their number of tokens, so that their batches need little padding."""
    return sorted(pairs, key=lambda pair: len(tokenise(pair[0]).input_ids))


def text_batches(tokenise: "Tokeniser", pairs: Sentences, size: int, **options: object) -> Batches:
    """Cut labelled sentences into padded batches, in order. The tokeniser gets `options`."""
    batches = []
    for start in range(0, len(pairs), size):
        texts, labels = zip(*pairs[start : start + size], strict=True)
        encoded = tokenise(list(texts), padding=True, return_tensors="pt", **options)
        x = {key: encoded[key] for key in ("input_ids", "attention_mask")}
        batches.append((x, torch.tensor(labels)))
    return batches
