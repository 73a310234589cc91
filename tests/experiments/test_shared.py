"""What the experiments share: reading files, shifting images and scaling by a temperature."""

import gzip
import tarfile

import pytest
import torch
from PIL import Image

from experiments.shared import corruptions, datasets, temperature


def test_the_hottest_temperature_costs_the_tolerance():
    torch.manual_seed(0)
    logits = 3 * torch.randn(1, 4000, 5).double()
    y = torch.distributions.Categorical(logits=logits[0] / 2).sample()
    best = temperature.best_temperature(logits, y)
    hottest = temperature.hottest_temperature(logits, y)
    low, high = (torch.nn.functional.cross_entropy(logits[0] / t, y) for t in (best, hottest))
    assert best == pytest.approx(2, rel=0.05) and hottest > best
    assert float(high - low) == pytest.approx(temperature.TOLERANCE)


def test_the_highest_floor_costs_the_tolerance_beyond_the_share_of_random_labels():
    torch.manual_seed(0)
    logits = 8 * torch.randn(1, 2000, 5).double()
    y = torch.distributions.Categorical(0.9 * logits[0].softmax(dim=1) + 0.02).sample()
    floor = temperature.highest_floor(logits, y)
    scaled = (logits[0] / temperature.best_temperature(logits, y, floor)).softmax(dim=1)
    nll = -((1 - floor) * scaled + floor / 5)[range(2000), y].log().mean()
    best = torch.nn.functional.cross_entropy(logits[0] / temperature.best_temperature(logits, y), y)
    assert floor > 0.1
    assert float(nll - best) == pytest.approx(temperature.TOLERANCE, abs=1e-3)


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


def test_a_quarter_turn_is_exact():
    x = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(corruptions.rotated(x, 90), x.rot90(1, (2, 3)), atol=1e-5, rtol=0)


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
