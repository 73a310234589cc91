"""The experiments in quick mode, on synthetic files in the real formats."""

import gzip
import math
import re
import struct
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from experiments import (
    datasets,
    fashion,
    forward_only,
    shift,
    shift_methods,
    snelson,
    training,
    uci,
    variance,
)
from experiments.guides import tabular


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for prefix, count in ("train", 150), ("t10k", 30):
        labels = rng.integers(10, size=count)
        images = rng.integers(100, size=(count, 28, 28))
        images[np.arange(count), 2 * labels + 4] = 255
        for name, values in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            packed = gzip.compress(header + values.astype(np.uint8).tobytes())
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(packed)

    x = rng.uniform(0, 6, 60)
    np.savetxt(folder / "snelson_train_inputs.dat", x)
    np.savetxt(folder / "snelson_train_outputs.dat", np.sin(x) + 0.1 * rng.normal(size=60))

    x = rng.normal(size=(80, 3))
    homes = [folder / kind / "yacht" / "data" for kind in ("standard", "gap")]
    for home in homes:
        home.mkdir(parents=True)
        for number in range(2):
            order = rng.permutation(80) if home is homes[0] else x[:, number].argsort()
            np.savetxt(home / f"index_test_{number}.txt", order[30:50], "%d")
            np.savetxt(home / f"index_train_{number}.txt", np.r_[order[:30], order[50:]], "%d")
    np.savetxt(homes[0] / "data.txt", np.c_[x, 100 * x.sum(axis=1) + 50 * rng.normal(size=80)])
    np.savetxt(homes[0] / "index_features.txt", [0, 1, 2], "%d")
    np.savetxt(homes[0] / "index_target.txt", [3], "%d")
    return folder


def run(experiment, name, data, out, *flags):
    """The first number in each cell of each table row, by the row's name. Later rows win."""
    experiment.main(["--data", str(data), "--out", str(out), "--quick", *flags])
    assert (out / f"{name}-quick.png").read_bytes().startswith(b"\x89PNG")
    text = (out / f"{name}-quick.md").read_text(encoding="utf-8")
    assert not re.search(r"\b(nan|inf)\b", text)
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    numbers = [[re.match(r" (-?\d+\.?\d*)", c.replace(",", "")) for c in line] for line in lines]
    return {
        line[0].strip(): [float(each[1]) if each else None for each in found[1:]]
        for line, found in zip(lines, numbers, strict=True)
    }


def test_snelson(data, tmp_path):
    rows = run(snelson, "snelson", data, tmp_path)
    for name in "Greedy", "last layer", "LargestVariance":
        assert all(0 <= rows[name][column] <= rows["full"][column] for column in (1, 2, 3))
    assert run(snelson, "snelson", data, tmp_path) == rows  # now from the cache


def test_uci_reports_in_the_targets_own_units(data, tmp_path):
    plain, default, *_, rmse, _ = run(uci, "uci", data, tmp_path)["yacht"]
    assert 25 < rmse < 200
    at_best_noise = -math.log(2 * math.pi * math.e * rmse**2) / 2
    assert plain == pytest.approx(at_best_noise, abs=1)
    assert default == pytest.approx(at_best_noise, abs=1)


def test_the_tabular_guide(tmp_path):
    x = np.random.default_rng(0).uniform(100, 200, (700, 8))
    home = tmp_path / "standard" / "concrete" / "data"
    home.mkdir(parents=True)
    np.savetxt(home / "data.txt", np.c_[x, x[:, 0] / 5 + np.sin(1e3 * x[:, 1])])
    tabular.main(["--data", str(tmp_path), "--out", str(tmp_path), "--quick"])
    text = (tmp_path / "guide-tabular-quick.md").read_text(encoding="utf-8")
    assert float(re.search(r"conformal coverage +(\S+)", text)[1]) == pytest.approx(0.9, abs=0.08)
    *_, low, high, p = np.loadtxt(text.splitlines()[-8:-2]).T
    assert (high - low)[2:].min() > (high - low)[:2].max() and p[2:].max() < 0.05


def trained_properly(monkeypatch, known, epochs):
    """Quick mode takes one step, after which no method could be told from guessing."""
    train, networks = training.classifier, []

    def classifier(build, _examples, _epochs, seed, folder):
        networks.append(train(build, known, epochs, seed, folder))
        return networks[-1]

    monkeypatch.setattr(training, "classifier", classifier)
    monkeypatch.setattr(training, "BATCH", 15)
    return networks


def test_fashion(data, tmp_path, monkeypatch):
    known, test = datasets.fashion_mnist(data)
    networks = trained_properly(monkeypatch, known, 10)
    rows = run(fashion, "fashion", data, tmp_path)
    x, y = test.rows(slice(4))
    with torch.no_grad():
        right = torch.stack([network(x).softmax(dim=1)[range(4), y] for network, _ in networks])
    assert rows[fashion.PLAIN][1] == pytest.approx(-right[0].log().mean().item(), abs=1e-3)
    assert rows["Ensemble of 5"][1] == pytest.approx(-right.mean(0).log().mean().item(), abs=1e-3)
    others = "Temperature scaling", "laplace-torch default", "laplace-torch subnetwork"
    for name in fashion.PLAIN, fashion.DEFAULT, "LastLayer", *others:
        accuracy, clean_nll, _, rotated_nll, *_ = rows[name]
        assert accuracy == 1
        assert clean_nll < 0.1 < 1 < rotated_nll  # guessing has log 10 = 2.3 on both


def test_shift(data, tmp_path, monkeypatch):
    known, test = datasets.fashion_mnist(data)
    networks = trained_properly(monkeypatch, known, 4)
    run(shift, "shift", data, tmp_path, "--networks", "conv")
    blocks = (tmp_path / "shift-quick.md").read_text(encoding="utf-8").split("\n\n")
    accuracy, clean, shifted, _, auroc = (
        {name: float(value) for name, value in re.findall(r"\| (.+) \| ([\d.]+) \|", block)}
        for block in blocks[:5]
    )
    ours, plain = shift_methods.OURS, shift_methods.PLAIN
    expected = torch.nn.functional.cross_entropy(networks[0][0](test.x), test.y).item()
    assert clean[plain] == pytest.approx(expected, abs=1e-3)
    assert accuracy[ours] == accuracy[plain] > 0.7
    assert shifted[ours] < shifted[shift_methods.SCALED]
    assert auroc[ours] > 0.9 and len(auroc) == 7


def test_the_hottest_temperature_costs_the_tolerance():
    torch.manual_seed(0)
    logits = 3 * torch.randn(1, 4000, 5).double()
    y = torch.distributions.Categorical(logits=logits[0] / 2).sample()
    best, hottest = shift_methods.temperatures(logits, y)
    low, high = (torch.nn.functional.cross_entropy(logits[0] / t, y) for t in (best, hottest))
    assert best == pytest.approx(2, rel=0.05) and hottest > best
    assert float(high - low) == pytest.approx(shift_methods.TOLERANCE)


def test_cifar_images_keep_their_labels(tmp_path):
    with tarfile.open(tmp_path / "images.tar.gz", "w:gz") as archive:
        for number, name in enumerate(["train/cat", "train/bird", "test/cat", "test/bird"]):
            Image.new("RGB", (32, 32), (255 * (1 - number % 2), 0, 0)).save(tmp_path / "a.png")
            archive.add(tmp_path / "a.png", f"{name}/0.png")
    for x, y in datasets.cifar10(tmp_path / "images.tar.gz"):
        assert x.shape == (2, 3, 32, 32)
        assert x[:, 0, 0, 0].tolist() == y.tolist()


def test_sentences_with_no_text_are_passed_over(tmp_path):
    (tmp_path / "text").write_text("1 a fine film\n0 \n0 dull\n")
    assert sorted(datasets.sentences(tmp_path / "text")) == [("a fine film", 1), ("dull", 0)]


def test_variance(data, tmp_path):
    rows = run(variance, "variance", data, tmp_path)
    assert 0 < rows[variance.DEFAULT][0] < rows[variance.DEFAULT][1] < 1
    assert min(rows["default / best of laplace-torch"]) >= 1
    assert rows["tiny MLP, Fashion-MNIST"][1] < 0.02


def test_selection_time(data, tmp_path):
    rows = run(variance, "selection-time", data, tmp_path, "--timing")
    assert rows["conv net"][:2] == [5206, 5]


def test_a_quarter_turn_is_exact():
    x = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fashion.rotated(x, 90), x.rot90(1, (2, 3)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("experiment", [snelson, uci, fashion, shift, forward_only, variance])
def test_a_missing_file_is_named(experiment, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read .*nowhere.*--data"):
        experiment.main(["--data", str(tmp_path / "nowhere"), "--out", str(tmp_path), "--quick"])


@pytest.mark.parametrize(
    "raw",
    [
        b"1.5 -2\n3 4e1\n",
        b"\xef\xbb\xbf1.5\t-2 \r\n\r\n3\t40\r\n \r\n",
        b"1.5,-2\r3, 40",
        b'# made by hand\nYachts\n"x 1";"y"\n"1.5";-2;\n;\n3;40;\n',
        "1.5 −2\n3 40\n".encode("utf-16"),
    ],
)
def test_tables_as_people_save_them(raw, tmp_path):
    (tmp_path / "table").write_bytes(raw)
    assert datasets.read_table(tmp_path / "table").tolist() == [[1.5, -2], [3, 40]]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("1 2\n3\n", None, "line 2: expected 2 numbers"),
        ("1,5 2\n", None, "line 1: '1,5'.*decimal point"),
        ("1,5\n", 1, "line 1.*decimal point"),
        ("nan\n1\n", 1, "line 1: 'nan'"),
        ("1 x\n1 2\n", None, "line 1: 'x'"),
        ("\n\n", None, "no numbers"),
    ],
)
def test_a_faulty_table_names_the_place(text, columns, message, tmp_path):
    (tmp_path / "table").write_text(text)
    with pytest.raises(datasets.DataError, match=message):
        datasets.read_table(tmp_path / "table", columns)


def test_a_truncated_idx_file_is_named(data, tmp_path):
    raw = gzip.decompress((data / "train-images-idx3-ubyte.gz").read_bytes())
    (tmp_path / "train-images-idx3-ubyte").write_bytes(raw[:-1])
    with pytest.raises(datasets.DataError, match="train-images-idx3-ubyte is cut short"):
        datasets.fashion_mnist(tmp_path)
