"""What a fit of Kronecker factors costs on real models, and how large a LoRA posterior is.

    python -m experiments.benchmark.whole_layers --sentences FILE

FILE has a label, a space and a sentence on each line, as SST-2's `stsa.binary.train` does in
github.com/harvardnlp/sent-conv-torch. The models come from the Hugging Face hub (about 700 MB).
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import nn

import subnetlap as sl
from experiments.benchmark.measure import Meter, Options
from experiments.shared import datasets, hub, models
from experiments.shared.datasets import Batches


def distilbert(path: Path, options: Options) -> str:
    """Describe the cost of a fit on 1,000 sentences."""
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub.DISTILBERT)
    return _cost(model, _sentences(hub.DISTILBERT, path, options.size(1000, 8)), options)


def resnet50(_: Path, options: Options) -> str:
    """Describe the cost of a fit on 256 images of noise."""
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    torch.manual_seed(0)
    count = options.size(256, 2)
    side = options.size(224, 32)
    x = torch.randn(count, 3, side, side)
    data = datasets.Examples(x, torch.randint(model.num_classes, (count,)))
    return _cost(model, data.batches(8), options)


def lora(path: Path, options: Options) -> str:
    """Give the size of an adapter's posterior, after few examples and after many."""
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(hub.GPT2, num_labels=2)
    base.config.pad_token_id = base.config.eos_token_id
    # The size does not depend on the adapter's values, so they are random and not trained.
    config = peft.LoraConfig(r=8, task_type="SEQ_CLS", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    lines = []
    for count in options.size((100, 1000), (4, 12)):
        laplace = sl.fit(model, _sentences(hub.GPT2, path, count), "classification", progress=False)
        lines.append(f"{count:,} examples: a file of {_file_bytes(laplace):,} bytes")
    return "\n".join([repr(laplace), *lines])


def _sentences(model_name: str, path: Path, count: int) -> Batches:
    pairs = datasets.sentences(path, shuffled=False)[:count]
    return hub.text_batches(hub.tokeniser(model_name), pairs, size=32)


def _cost(model: nn.Module, data: Batches, options: Options) -> str:
    loaded = psutil.Process().memory_info().rss / 1e6
    meter = Meter(options)
    models.outputs(model.eval(), data[:1])
    plain, _ = meter.once(lambda: models.outputs(model, data))
    settings = {"structure": "kron", "progress": False}
    fit, laplace = meter.once(lambda: sl.fit(model, data, "classification", **settings))
    decompose, _ = meter.once(laplace.log_evidence)
    return (
        f"{laplace}\nforward {plain:.1f} s; fit {fit:.1f} s ({fit / plain:.1f} forward passes); "
        f"decomposing {decompose:.1f} s ({(fit + decompose) / plain:.1f} with it); peak of the "
        f"process {loaded + meter.peak_mb():,.0f} MB; file {_file_bytes(laplace) / 1e6:,.0f} MB"
    )


def _file_bytes(laplace: sl.Laplace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "posterior.safetensors")
        laplace.save(path)
        return path.stat().st_size


def main(arguments: Sequence[str] | None = None) -> None:
    """Print each row, from a process of its own."""
    rows = {row.__name__: row for row in (distilbert, resnet50, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--quick", action="store_true", help="a few examples, to check the set-up")
    parser.add_argument("--in-process", action="store_true", help="the peaks then mean nothing")
    parsed = parser.parse_args(arguments)
    options = Options(quick=parsed.quick, in_process=parsed.in_process)
    for name in parsed.rows:
        print(f"## {name}\n{options.run(rows[name], parsed.sentences)}\n", flush=True)


if __name__ == "__main__":
    main()
