"""Files whose checksum is right but whose contents no fit writes, and saves that meet a limit."""

import errno
import json
import math
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import subnetlap as sl
from subnetlap.likelihoods import Bernoulli, Categorical
from tests.helpers.problems.labelled import dense
from tests.helpers.saved_files import checksum, contents

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


def resign(path, tensors, metadata, header):
    save_file(tensors, path, metadata | {"header": header, "sha256": checksum(header, tensors)})


def places(value, place=()):
    """Of everything in the header, but the witness's inputs, which may be any JSON."""
    yield place
    if isinstance(value, dict | list) and place[-1:] != ("arguments",):
        keys = value if isinstance(value, dict) else range(min(len(value), 2))
        for key in keys:
            yield from places(value[key], (*place, key))


def with_value(header, place, value):
    if not place:
        return value
    changed = type(header)(header)
    changed[place[0]] = with_value(header[place[0]], place[1:], value)
    return changed


FITS = {
    "gram": ("regression", {"noise_std": [0.5, 1, 2], "clip": 9.0}),
    "kron": ("classification", {"likelihood": Categorical([1, 2, 3])}),
}


@pytest.mark.parametrize("structure", FITS)
def test_every_field_of_the_header_is_checked(structure, path):
    likelihood, options = FITS[structure]
    p = dense(likelihood, size=None, examples=60)
    laplace = p.fit(structure=structure, **options)
    (laplace.calibrate([(p.x, p.y)]) if structure == "kron" else laplace).save(path)
    tensors, metadata = contents(path)
    header = json.loads(metadata["header"])
    for place in places(header):
        for value in math.nan, [math.inf]:
            if place[-1:] != ("arguments",):
                resign(path, tensors, metadata, json.dumps(with_value(header, place, value)))
                with pytest.raises(sl.CheckpointError, match="is damaged"):
                    sl.load(path, p.model)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (["noise"], 0),
        (["temperature"], -1.0),
        (["temperature"], 10**400),
        (["curvature"], "hessian"),
        (["structure"], "banded"),
        (["likelihood", "name"], "poisson"),
        (["mc_samples"], 0),
        (["seed"], 1.5),
        (["clip"], "1"),
        (["totals"], {}),
        (["totals", "squares"], -1.0),
        (["witness", "arguments"], {"shape": [1], "dtype": "nn", "fill": "ones"}),
        (["layers"], []),
        (["layers", 0, "tensors"], []),
        (["layers", 0, "tensors"], [1, 0]),
        (["layers", 0, "tensors"], [0, 0]),
        (["layers", 0, "tensors"], [0, 9]),
        (["layers", 0, "form"], None),
        (["layers", 0, "form", "groups"], 7),
        (["layers", 0, "left", "kind"], "sparse"),
        (["layers", 0, "left", "columns"], 10**12),
        (["layers", 0, "tied"], True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_that_no_fit_writes(place, value, path):
    p = dense("regression", size=None, examples=2)
    p.fit(structure="kron").save(path)
    tensors, metadata = contents(path)
    header = with_value(json.loads(metadata["header"]), place, value)
    resign(path, tensors, metadata, json.dumps(header))
    with pytest.raises(sl.CheckpointError, match="is damaged"):
        sl.load(path, p.model)


@pytest.mark.parametrize("depth", [400, 100_000])
def test_very_deep_json(depth, path):
    p = dense("regression", examples=2)
    p.fit().save(path)
    tensors, metadata = contents(path)
    header = json.loads(metadata["header"])
    for place, opening, closing in [
        ((), "[", "]"),
        (("likelihood", "options", "pattern"), "[", "]"),
        (("witness", "arguments"), '{"list": [', "]}"),
    ]:
        text = json.dumps(with_value(header, place, "HERE"))
        deep = text.replace('"HERE"', opening * depth + "1" + closing * depth)
        resign(path, tensors, metadata, deep)
        with pytest.raises(sl.CheckpointError, match="is damaged"):
            sl.load(path, p.model)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_every_tensor_is_checked(structure, path):
    p = dense("regression", size=None, examples=2)
    p.fit(structure=structure).save(path)
    tensors, metadata = contents(path)
    for name, tensor in tensors.items():
        changes = [tensor * math.nan]
        changes += (
            [] if name.startswith("prior") or not tensor.is_floating_point() else [tensor.long()]
        )
        changes += [-tensor] if name.endswith(("positions", "squares", "precision")) else []
        for changed in changes:
            resign(path, tensors | {name: changed}, metadata, metadata["header"])
            with pytest.raises(sl.CheckpointError, match="is damaged"):
                sl.load(path, p.model)


@pytest.mark.parametrize("number", [np.int64, torch.tensor])
@pytest.mark.parametrize(
    ("name", "kind"), [("classification", Categorical), ("bernoulli", Bernoulli)]
)
def test_options_that_are_not_pythons_own_numbers(name, kind, number, path):
    p = dense(name)
    p.fit(likelihood=kind(ignore_index=number(1)), class_dim=np.int64(1)).save(path)
    wanted = p.fit(likelihood=kind(ignore_index=1)).update(p.batches())
    assert torch.allclose(
        sl.load(path, p.model).update(p.batches()).precision(), wanted.precision()
    )


@pytest.mark.parametrize("name", ["n" * 250, "𝜃" * 63], ids=["letters", "wide characters"])
def test_the_longest_file_names(name, tmp_path):
    p = dense()
    p.fit().save(tmp_path / name)
    p.assert_fitted(sl.load(tmp_path / name, p.model))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_a_write_that_fails_is_an_os_error(path):
    """A limit on the size of files fails the same write that a full disk does."""
    import resource

    laplace, limits = dense().fit(structure="full"), resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"the old file")
    with pytest.raises(OSError, match=path.name) as failure:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            laplace.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"the old file")
