"""The posteriors behind this folder's posterior-*.safetensors, which commit 7e236eb wrote.

Every release must open those files as they are, so `python -m tests.pinned.kept` replaces none.
"""

from functools import partial
from pathlib import Path

import subnetlap as sl
from tests.pinned import problems

# For each file: its problem, its structure, and its subnet unless that is the whole model.
KEPT = {
    "kron": (problems.mlp, "kron", None),
    "regression": (partial(problems.mlp, "regression"), "full", sl.select.LastLayer()),
    "vocabulary": (problems.language, "full", sl.select.Named("mix")),
}


def path_of(name):
    return Path(__file__).with_name(f"posterior-calibrated-{name}.safetensors")


def write_missing():
    for name, (build, structure, subnet) in KEPT.items():
        if not path_of(name).exists():
            problem = build()
            problem.fit(structure, subnet).calibrate(problem.validation).save(path_of(name))


if __name__ == "__main__":
    write_missing()
