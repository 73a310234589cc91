"""The posteriors behind this folder's posterior-*.safetensors.

Commit 7e236eb wrote those in `KEPT`, in format version 2, and those in `VERSION_3` came with that.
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

# For each file: its problem, the options of `fit`, and those of `calibrate`.
VERSION_3 = {
    "default": (problems.mlp, {}, {"bias": True}),
    "wide": (problems.wide, {}, {}),
    "real": (partial(problems.mlp, "regression"), {}, {}),
    "tagger": (problems.tagger, {}, {}),
    "conv": (problems.conv, {"structure": "kron"}, {}),
    "clipped": (problems.mlp, {"structure": "kron", "clip": 5.0}, {}),
}


def version_3_path(name):
    return Path(__file__).with_name(f"posterior-v3-{name}.safetensors")


def path_of(name):
    return Path(__file__).with_name(f"posterior-calibrated-{name}.safetensors")


def write_missing():
    for name, (build, structure, subnet) in KEPT.items():
        if not path_of(name).exists():
            problem = build()
            problem.fit(structure, subnet).calibrate(problem.validation).save(path_of(name))
    for name, (build, fitting, calibrating) in VERSION_3.items():
        if not version_3_path(name).exists():
            problem = build()
            laplace = sl.fit(problem.model, problem.train, problem.likelihood, **fitting)
            laplace.calibrate(problem.validation, **calibrating).save(version_3_path(name))
    if not version_3_path("adapted").exists():
        problem = problems.mlp()
        laplace = sl.load(version_3_path("default"), problem.model)
        laplace.adapt(problem.test[0][0] + 0.5, "same").save(version_3_path("adapted"))


if __name__ == "__main__":
    write_missing()
