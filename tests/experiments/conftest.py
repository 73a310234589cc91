"""Tiny files in the real formats, and tiny random models in the place of those on the hub."""

import gzip
import io
import struct
import tarfile

import numpy as np
import pytest
import timm
import torch
import transformers
from matplotlib.figure import Figure
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

WORDS = ["end", "unknown", "negative", "positive", "dull", "fine", "a", "film"]


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """One folder with every data set."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for write in write_fashion, write_snelson, write_yacht, write_concrete, write_cifar:
        write(folder, rng)
    write_sentences(folder)
    write_kin8nm(folder)
    return folder


def write_fashion(folder, rng):
    for prefix, count in ("train", 150), ("t10k", 30):
        labels = rng.integers(10, size=count)
        images = rng.integers(100, size=(count, 28, 28))
        images[np.arange(count), 2 * labels + 4] = 255
        for name, values in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            packed = gzip.compress(header + values.astype(np.uint8).tobytes())
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(packed)


def write_snelson(folder, rng):
    x = rng.uniform(0, 6, 60)
    np.savetxt(folder / "snelson_train_inputs.dat", x)
    np.savetxt(folder / "snelson_train_outputs.dat", np.sin(x) + 0.1 * rng.normal(size=60))


def write_yacht(folder, rng):
    x = rng.normal(size=(80, 3))
    homes = [folder / kind / "yacht" / "data" for kind in ("standard", "gap")]
    for home in homes:
        home.mkdir(parents=True)
        for number in range(1 if home is homes[0] else 2):
            order = rng.permutation(80) if home is homes[0] else x[:, number].argsort()
            np.savetxt(home / f"index_test_{number}.txt", order[30:50], "%d")
            np.savetxt(home / f"index_train_{number}.txt", np.r_[order[:30], order[50:]], "%d")
    np.savetxt(homes[0] / "data.txt", np.c_[x, 100 * x.sum(axis=1) + 50 * rng.normal(size=80)])
    np.savetxt(homes[0] / "index_features.txt", [0, 1, 2], "%d")
    np.savetxt(homes[0] / "index_target.txt", [3], "%d")


def write_concrete(folder, _rng):
    x = np.random.default_rng(0).uniform(100, 200, (700, 8))
    home = folder / "standard" / "concrete" / "data"
    home.mkdir(parents=True)
    np.savetxt(home / "data.txt", np.c_[x, x[:, 0] / 5 + np.sin(1e3 * x[:, 1])])


def write_kin8nm(folder):
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (200, 8))
    home = folder / "standard" / "kin8nm" / "data"
    home.mkdir(parents=True)
    np.savetxt(home / "data.txt", np.c_[x, np.sin(x[:, :3].sum(axis=1))])


def write_cifar(folder, rng):
    """Red birds and green cats, which stand for the new classes too."""
    with tarfile.open(folder / "images.tar.gz", "w:gz") as archive:
        for number in range(140):
            part, label = "train" if number < 40 else "test", number % 2
            pixels = rng.integers(60, size=(32, 32, 3), dtype=np.uint8)
            pixels[..., label] += 190
            image = io.BytesIO()
            Image.fromarray(pixels).save(image, "jpeg")
            member = tarfile.TarInfo(f"{part}/{('bird', 'cat')[label]}/{number}.jpg")
            member.size = image.tell()
            archive.addfile(member, io.BytesIO(image.getvalue()))
    (folder / "other_classes.tar.gz").write_bytes((folder / "images.tar.gz").read_bytes())


def write_sentences(folder):
    names = "stsa.binary.train", "stsa.binary.dev", "stsa.binary.test", "custrev.all"
    for shift, name in enumerate([*names, "TREC.test.all"]):
        lines = (f"{n % 2} a {WORDS[4 + (n % 5 > shift)]} {WORDS[n % 7 + 1]}" for n in range(620))
        (folder / name).write_text("\n".join(lines))
    posts = (f"a\tO\n{WORDS[n % 7 + 1]}\t{'B-person' if n % 3 else 'O'}\n" for n in range(200))
    (folder / "emerging.dev.conll").write_text("\n".join(posts))


def tokeniser(name):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "unknown"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inputs = ["input_ids", "attention_mask"]
    padding = {} if "gpt2" in name else {"pad_token": "end"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", model_input_names=inputs, **padding
    )


def text_model(auto_class, name, **settings):
    torch.manual_seed(0)
    if "gpt2" in name:
        settings |= {"vocab_size": 520, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 16}
        config = transformers.GPT2Config(
            **settings, initializer_range=0.7, bos_token_id=0, eos_token_id=0
        )
    else:
        if "NER" in name:
            settings |= {"id2label": {0: "O", 1: "B-PER"}, "label2id": {"O": 0, "B-PER": 1}}
        settings |= {"vocab_size": 8, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
        config = transformers.DistilBertConfig(
            **settings, initializer_range=0.7, max_position_embeddings=16
        )
    return auto_class.from_config(config).eval()


def image_model(_name, pretrained, num_classes=6):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 8, stride=8), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten())
    if num_classes:
        model.append(nn.Linear(8, num_classes))
    model.num_features, model.num_classes = 8, num_classes
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    return model


@pytest.fixture
def offline(monkeypatch):
    """Every model that would be downloaded is a tiny random one of its kind."""
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", tokeniser)
    for task in "CausalLM", "SequenceClassification", "TokenClassification":
        auto_class = getattr(transformers, f"AutoModelFor{task}")
        monkeypatch.setattr(auto_class, "from_pretrained", classmethod(text_model))

    def create_model(name, create=timm.create_model, **options):
        return (image_model if options.get("pretrained") else create)(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model)


@pytest.fixture
def cheap_figures(monkeypatch):
    """Figures are saved without their layout and ticks, which take most of a quick run's time."""

    def savefig(figure, path, dpi, save=Figure.savefig):
        figure.set_layout_engine(None)
        figure.legends.clear()
        for ax in figure.axes:
            ax.set_axis_off()
            ax.set_title("", y=1)
        save(figure, path, dpi=10)

    monkeypatch.setattr(Figure, "savefig", savefig)
