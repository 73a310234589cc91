"""Files that an earlier commit wrote answer as their posteriors did before they were saved."""

import json

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.data.make_v2_parts import ANSWERS, FOLDER, NAMES, answers, network


@pytest.mark.parametrize("has_spare", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_version_2_file_gives_the_same_answers(name, has_spare):
    model = network(name)
    if has_spare:  # an idle parameter, which moves all others
        model.spare = nn.Parameter(torch.ones(5, dtype=torch.float64))
    wanted = json.loads(ANSWERS.read_text("utf-8"))[name]
    found = answers(name, sl.load(FOLDER / f"posterior-v2-{name}.safetensors", model))
    assert found == {key: pytest.approx(values, rel=1e-6) for key, values in wanted.items()}
