"""Readers for the public data that the experiments use. A fault in a file names its place."""

import codecs
import gzip
import io
import math
import re
import struct
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Inputs = Tensor | Mapping[str, Tensor]
Batches = list[tuple[Inputs, Tensor]]
Sentences = list[tuple[str, int]]  # each with its label


class DataError(Exception):
    """A data file is missing or cannot be understood."""


class Examples(NamedTuple):
    """Inputs and their targets, with the examples on axis 0."""

    x: Tensor
    y: Tensor

    def rows(self, which: slice | Tensor) -> "Examples":
        """Return the examples at these places."""
        return Examples(self.x[which], self.y[which])

    def batches(self, size: int = 500) -> Batches:
        """Cut the examples into batches, in order."""
        return list(zip(self.x.split(size), self.y.split(size), strict=True))


class Splits(NamedTuple):
    """The three parts of a data set."""

    train: Examples
    validation: Examples
    test: Examples


def labels(data: Batches) -> Tensor:
    """Return the labels of all batches."""
    return torch.cat([y for _, y in data])


def read_table(path: Path, columns: int | None = None) -> Tensor:
    """Read (rows, columns) numbers in float64, parted by blanks, tabs, semicolons or commas.

    Blank lines, `#` comments, and lines of words above the first row are passed over.
    """
    rows: list[list[float]] = []
    for number, line in enumerate(_read_text(path).splitlines(), start=1):
        cells = _cells(line.partition("#")[0])
        values = [_number(cell) for cell in cells]
        if not cells or (not rows and _is_heading(cells)):
            continue
        if None in values:
            raise DataError(
                f"{path}, line {number}: {cells[values.index(None)]!r} is not a finite number. "
                "Write numbers with a decimal point and no grouping."
            )
        columns = columns or len(values)
        if len(values) != columns:
            raise DataError(
                f"{path}, line {number}: expected {columns} numbers, but {line.strip()!r} has "
                f"{len(values)}. Write numbers with a decimal point and no grouping."
            )
        rows.append(values)
    if not rows:
        raise DataError(f"{path} holds no numbers.")
    return torch.tensor(rows, dtype=torch.float64)


def read_indices(path: Path, limit: int) -> Tensor:
    """Read (n,) whole numbers below `limit`, one a line."""
    values = read_table(path, columns=1)[:, 0]
    wrong = (values != values.round()) | (values < 0) | (values >= limit)
    if wrong.any():
        raise DataError(f"{path}: {float(values[wrong][0]):g} is not an index in 0..{limit - 1}.")
    return values.long()


def fashion_mnist(folder: Path) -> tuple[Examples, Examples]:
    """Read the training and test sets, (n, 1, 28, 28) in [0, 1], from IDX files, gzipped or not."""

    def read(prefix: str) -> Examples:
        images = _read_idx(folder / f"{prefix}-images-idx3-ubyte", axes=3)
        y = _read_idx(folder / f"{prefix}-labels-idx1-ubyte", axes=1)
        if images.shape != (len(y), 28, 28):
            raise DataError(
                f"{folder}: {len(y)} {prefix} labels need as many images of 28 × 28, "
                f"but the images have the shape {tuple(images.shape)}."
            )
        return Examples(images.unsqueeze(1) / 255, y.long())

    return read("train"), read("t10k")


def fashion_splits(folder: Path, train: int, held_out: int) -> Splits:
    """Take the first `train` training images, the last `held_out`, and as many test images."""
    training, test = fashion_mnist(folder)
    if train + held_out > len(training.y):
        raise DataError(
            f"{folder} has {len(training.y)} training images, but {train + held_out} are needed."
        )
    return Splits(
        training.rows(slice(train)),
        training.rows(slice(-held_out, None)),
        test.rows(slice(held_out)),
    )


def digits(side: int = 8) -> Examples:
    """Load scikit-learn's 1,797 digits, (n, 1, side, side) in [0, 1], in a fixed random order."""
    from sklearn.datasets import load_digits

    images, y = load_digits(return_X_y=True)
    x = torch.from_numpy(images).float().view(-1, 1, 8, 8) / 16
    order = _fixed_order(len(x))
    return Examples(F.interpolate(x, side, mode="bilinear"), torch.from_numpy(y)).rows(order)


def framed_digits() -> Tensor:
    """Return those digits as MNIST frames its own: 20 pixels wide, in (n, 1, 28, 28)."""
    return F.pad(digits(side=20).x, (4, 4, 4, 4))


def cifar10(archive: Path) -> tuple[Examples, Examples]:
    """Read the training and test sets, shuffled, from a tar of `{train,test}/CLASS/NAME.jpg`."""
    images = _read_images(archive)
    return _labelled_by_folder(images, "train/", archive), _labelled_by_folder(
        images, "test/", archive
    )


def images_by_class(archive: Path) -> Examples:
    """Read images of one size, shuffled, from a tar of `CLASS/NAME.jpg`."""
    return _labelled_by_folder(_read_images(archive), "", archive)


def sentences(path: Path, shuffled: bool = True) -> Sentences:
    """Read lines of a label, a space and a text. Lines with no text are passed over."""
    pairs = []
    for number, line in enumerate(_read_text(path).split("\n"), start=1):
        label, _, text = line.partition(" ")
        if not text.strip():
            continue
        if not label.isdigit():
            raise DataError(f"{path}, line {number}: {label!r} is not a label.")
        pairs.append((text, int(label)))
    return [pairs[place] for place in _fixed_order(len(pairs))] if shuffled else pairs


def tagged_words(path: Path) -> list[list[tuple[str, str]]]:
    """Read and shuffle CoNLL's texts: a word and its tag on each line, and then a blank line."""
    texts: list[list[tuple[str, str]]] = [[]]
    for number, line in enumerate(_read_text(path).split("\n"), start=1):
        cells = line.split()
        if not cells:
            texts.append([])
        elif len(cells) > 1 and re.fullmatch(r"O|[BI]-\S+", cells[-1]):
            texts[-1].append((cells[0], cells[-1]))
        else:
            raise DataError(f"{path}, line {number}: expected a word and a tag such as B-person.")
    texts = [text for text in texts if text]
    return [texts[place] for place in _fixed_order(len(texts))]


def _fixed_order(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _read_images(archive: Path) -> dict[str, Tensor]:
    """Give each image's bytes (h, w, 3), by its name in the archive."""
    from PIL import Image

    images = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(_read_bytes(archive))) as files:
            for member in files:
                file = files.extractfile(member)
                if file:
                    images[member.name] = torch.tensor(np.array(Image.open(file).convert("RGB")))
    except (OSError, tarfile.TarError) as error:
        raise DataError(f"{archive} is not a tar file of images: {error}.") from error
    return images


def _labelled_by_folder(images: dict[str, Tensor], prefix: str, archive: Path) -> Examples:
    names = sorted(name for name in images if name.startswith(prefix))
    if not names:
        raise DataError(f"{archive} has no images under {prefix or 'any folder'}.")
    folders = [name.removeprefix(prefix).split("/")[0] for name in names]
    classes = sorted(set(folders))
    x = torch.stack([images[name] for name in names]).permute(0, 3, 1, 2).contiguous() / 255
    y = torch.tensor([classes.index(folder) for folder in folders])
    return Examples(x, y).rows(_fixed_order(len(y)))


def _read_bytes(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {reason}. Check the folder in --data.") from error


def _read_text(path: Path) -> str:
    raw = _read_bytes(path)
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if wide else "utf-8-sig", errors="replace").replace("\x1a", "")


def _cells(line: str) -> list[str]:
    """A comma parts cells only where nothing else does, so a decimal comma is never one."""
    line = re.sub(r",\s+", ",", line.replace('"', "").replace("−", "-")).strip().rstrip(";,")
    if not line:
        return []
    if ";" in line:
        return [cell.strip() for cell in line.split(";")]
    return line.split() if len(line.split()) > 1 else line.split(",")


def _is_heading(cells: list[str]) -> bool:
    """A first row with one bad cell must be an error, and not vanish as a heading."""
    words = [bool(re.search(r"[^\W\d_]", cell)) and not _looks_numeric(cell) for cell in cells]
    return 2 * sum(words) > len(cells)


def _looks_numeric(cell: str) -> bool:
    return bool(re.match(r"[-+]?(\.?\d|(nan|na|n/a|inf|null)$)", cell, re.IGNORECASE))


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _read_idx(path: Path, axes: int) -> Tensor:
    if not path.exists():
        path = path.with_name(path.name + ".gz")
    raw = _read_bytes(path)
    header = 4 + 4 * axes
    if len(raw) < header or raw[:4] != bytes([0, 0, 8, axes]):
        raise DataError(f"{path} is not an IDX file of bytes with {axes} axes.")
    shape = struct.unpack(f">{axes}I", raw[4:header])
    if len(raw) - header != math.prod(shape):
        raise DataError(f"{path} is cut short or too long for its shape {shape}.")
    return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).reshape(shape).copy())
