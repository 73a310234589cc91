"""The sweep of stock architectures, on a few of them."""

import json

import pytest

import subnetlap as sl
from experiments import architectures


def sweep(folder, *arguments):
    architectures.main([*arguments, "--out", str(folder)])
    results = json.loads((folder / "architectures.json").read_text())
    return {name: result["outcome"] for name, result in results.items()}


def test_it_tells_the_outcomes_apart_and_resumes(tmp_path, monkeypatch):
    names = "timm/test_vit_relpos", "transformers/t5", "transformers/mixtral"
    outcomes = dict(zip(names, ["wholly layer-wise", "wholly layer-wise", "partly"], strict=True))
    assert sweep(tmp_path, *names) == outcomes

    def jacobian(*arguments, right=sl.jacobian):
        J, f = right(*arguments)
        J[..., 0] = J[..., 0].flip(0)  # one weight's column, credited to the wrong examples
        return J, f

    monkeypatch.setattr(sl, "jacobian", jacobian)
    assert sweep(tmp_path, *names) == outcomes
    with pytest.raises(SystemExit, match="Wrong or failed: timm/test_vit_relpos"):
        sweep(tmp_path, names[0], "--again")
