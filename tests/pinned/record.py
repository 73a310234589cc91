"""Write numbers.safetensors, with `python -m tests.pinned.record`.

Record the numbers again only for a deliberate change of the results, and then name the cases that
it is meant to change. A kept file's numbers must never change.
`python -m tests.pinned.record NAME ...` leaves all others as they are.
"""

import json
import re
import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

import subnetlap as sl
from tests.pinned.routes import ROUTES

NUMBERS = Path(__file__).with_name("numbers.safetensors")
MOST_ENTRIES = 12
MOST_INTEGERS = 120
WORDS_OF_A_WARNING = 5


@dataclass
class Record:
    """What is pinned of one case."""

    layout: dict[str, str]  # each tensor's dtype and shape
    values: dict[str, np.ndarray]  # each tensor's digest
    warnings: list[str]  # the opening words of each distinct SubnetlapWarning


def digest(tensor):
    """A small tensor's entries. Of a larger one, some entries and a weighted mean of all sizes."""
    entries = tensor.double().flatten().numpy()
    most = MOST_ENTRIES if tensor.is_floating_point() else MOST_INTEGERS
    if len(entries) <= most:
        return entries
    places = np.linspace(0, len(entries) - 1, most).astype(int)
    sizes = np.abs(np.where(np.isfinite(entries), entries, 0))
    weighted = np.average(sizes, weights=np.linspace(1, 2, len(entries)))
    return np.append(entries[places], weighted)


def opening(warning):
    """A warning's first words, without its numbers."""
    words = re.findall(r"[A-Za-z_]{2,}", str(warning.message))
    return " ".join(words[:WORDS_OF_A_WARNING])


def run(name):
    """The record of a case on the code as it is now."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tensors = ROUTES[name]()
    raised = {opening(each) for each in caught if issubclass(each.category, sl.SubnetlapWarning)}
    return Record(
        layout={key: f"{each.dtype} {list(each.shape)}" for key, each in tensors.items()},
        values={key: digest(each) for key, each in tensors.items()},
        warnings=sorted(raised),
    )


def write(records):
    """Store all digests as one vector, and beside it a compressed JSON index of where each lies."""
    index = {}
    digests = []
    for name, record in sorted(records.items()):
        lengths = {key: len(each) for key, each in record.values.items()}
        index[name] = {"layout": record.layout, "lengths": lengths, "warnings": record.warnings}
        digests.extend(record.values.values())
    packed = np.frombuffer(zlib.compress(json.dumps(index).encode()), dtype=np.uint8)
    save_file({"index": packed, "values": np.concatenate(digests)}, NUMBERS)


def read():
    """The stored records, by their cases' names."""
    stored = load_file(NUMBERS)
    index = json.loads(zlib.decompress(stored["index"].tobytes()))
    records = {}
    start = 0
    for name, entry in index.items():
        values = {}
        for key, length in entry["lengths"].items():
            values[key] = stored["values"][start : start + length]
            start += length
        records[name] = Record(entry["layout"], values, entry["warnings"])
    return records


def main(names):
    torch.set_num_threads(1)
    records = read() if names else {}
    for name in names or ROUTES:
        records[name] = run(name)
    write({name: record for name, record in records.items() if name in ROUTES})


if __name__ == "__main__":
    main(sys.argv[1:])
