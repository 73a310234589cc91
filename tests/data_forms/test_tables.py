"""Frames, arrays, datasets and single pairs give the fit of the clean batches."""

import re
from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.datasets import Indexed
from tests.helpers.problems.labelled import dense, normal, problem
from tests.helpers.zoo.case import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*at the edge", "ignore:.*data of the fit")
NAMES = list("abcde")


@pytest.fixture(scope="module")
def p():
    return dense(dtype=torch.float32, size=None)


def tables(p):
    index = np.arange(len(p.x))[::-1] + 10
    frame = pd.DataFrame(p.x.double().numpy(), index, NAMES)
    return frame, pd.Series(p.y.numpy(), index, name="label")


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def examples(p):
    return list(zip(p.x.double().numpy(), p.y.tolist(), strict=True))


FORMS = {
    "a frame and a series": tables,
    "batches of them": lambda p: [[t.iloc[r] for t in tables(p)] for r in (slice(4), slice(4, 9))],
    "float64 arrays": lambda p: (p.x.double().numpy(), p.y.numpy()),
    "a pair": lambda p: (p.x, p.y),
    "a named pair": lambda p: namedtuple("Examples", "x y")(p.x, p.y),
    "a pair with a list of labels": lambda p: [(p.x,), p.y.tolist()],
    "one mapping": lambda p: {"input": tables(p)[0], "labels": tables(p)[1]},
    "a dataset": lambda p: TensorDataset(p.x, p.y),
    "a dataset of arrays": lambda p: Indexed(examples(p)),
    "an iterable dataset": lambda p: Streamed(examples(p)),
    "an iterable dataset of batches": lambda p: Streamed(p.batches()),
    "a list of examples": examples,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_oracles_fit(p, form):
    p.assert_fitted(p.fit(FORMS[form](p)), 1e-5)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_every_structure_before_and_after_saving(p, structure, tmp_path):
    clean, (frame, labels) = p.fit(structure=structure), tables(p)
    p.fit((frame, labels), structure=structure).save(tmp_path / "posterior")
    laplace = sl.load(tmp_path / "posterior", p.model)
    oracle.assert_matches(laplace.precision(), clean.precision(), 1e-6)
    for x in frame, frame[NAMES[::-1]], {"input": frame[NAMES[::-1]]}, frame.to_numpy():
        p.assert_predicted(laplace.predict(x), clean.precision(), 1e-5)


@pytest.mark.parametrize("form", ["a frame and a series", "an iterable dataset"])
def test_every_call_takes_them(p, form):
    results = []
    for data in FORMS[form](p), [(p.x, p.y)]:
        laplace = sl.fit(p.model, data, "classification", 6).update(data).tune(data)
        chosen = sl.select.LastLayer()(p.model, data).indices
        nll = laplace.evaluate(data).scores["nll"]["laplace"]
        results.append((chosen, nll, laplace.calibrate(data).predict(p.x).probs))
    torch.testing.assert_close(*results)


def test_columns_of_any_numeric_dtype(p):
    frame, labels = tables(p)
    frame = frame.assign(a=range(9), b=frame.b > 0, c=[1, 5, 7] * 3, d=frame.d > 0)
    clean = torch.tensor(frame.to_numpy(float), dtype=torch.float32).contiguous()
    typed = frame.astype({"a": "Int64", "c": "category", "d": "boolean", "e": "Float64"})
    wanted = p.fit((clean, p.y)).precision()
    for data in (frame, labels.astype("category")), (typed, labels.astype("Int8")):
        assert torch.equal(p.fit(data).precision(), wanted)
    laplace = p.fit((frame.astype(object), labels))
    assert torch.equal(laplace.precision(), wanted)
    assert torch.equal(laplace.predict(frame.astype(int)).mean, p.model(clean.trunc()))
    typed.loc[12, "a"] = pd.NA
    assert laplace.predict(typed).probs.isnan().all(dim=1).tolist() == list(typed.index == 12)
    with refused("missing", "column 'a'", "index 12"):
        p.fit((typed, labels))


@pytest.mark.parametrize(
    "column, kind",
    [
        (list("xyzxyzxyz"), "text"),
        (pd.Categorical(list("xyzxyzxyz")), "text"),
        (["1", 2] * 4 + [3], "mixed"),
        (pd.date_range("2020", periods=9), "dates"),
        (pd.to_timedelta(range(9), "s"), "dates"),
    ],
)
def test_a_column_that_holds_no_numbers_is_refused_by_name(p, column, kind):
    frame, labels = tables(p)
    with refused("column 'c'", kind):
        p.fit((frame.assign(c=column), labels))
    with refused("column 'kind' of the target", kind):
        p.fit((frame, pd.Series(column, frame.index, name="kind")))


def test_columns_are_known_by_name():
    p = dense("regression", outputs=2)
    frame, targets = (
        pd.DataFrame(p.x.numpy(), columns=NAMES),
        pd.DataFrame(p.y.numpy(), columns=["u", "v"]),
    )
    turned = frame[NAMES[::-1]].iloc[4:], targets[["v", "u"]].iloc[4:]
    laplace = p.fit([(frame.iloc[:4], targets.iloc[:4]), turned])
    p.assert_fitted(laplace)
    with refused(r"lacks \['e'\] and also has \['f'\]"):
        laplace.predict(frame.rename(columns={"e": "f"}))
    with refused("inputs alone"):
        laplace.predict((frame, targets))
    with refused("no targets", "drop"):
        p.fit(frame.join(targets))
    nameless = p.fit()  # which no earlier call can teach an order
    nameless.predict(frame)
    with pytest.warns(sl.SubnetlapWarning, match="another order than an earlier call"):
        flipped = nameless.predict(frame[NAMES[::-1]]).mean
    oracle.assert_matches(flipped, p.model(p.x.flip(1)))
    batches = [(frame.iloc[:4],), (turned[0],)]
    oracle.assert_matches(p.fit().predict(batches).mean, p.model(p.x))


@pytest.mark.parametrize("call", ["calibrate", "tune", "update"])
def test_a_new_posterior_knows_the_columns_of_the_frame_that_made_it(p, call, tmp_path):
    nameless, (frame, labels) = p.fit(), tables(p)
    laplace = getattr(nameless, call)((frame, labels))
    laplace.save(tmp_path / "posterior")
    for each in laplace, sl.load(tmp_path / "posterior", p.model):
        assert torch.equal(each.predict(frame[NAMES[::-1]]).probs, laplace.predict(p.x).probs)
    with pytest.warns(sl.SubnetlapWarning, match="by position"):
        assert torch.equal(nameless.predict(frame[NAMES[::-1]]).mean, p.model(p.x.flip(1)))


def test_a_row_of_a_frame_is_one_example(p):
    frame, labels = tables(p)
    row = frame[NAMES[::-1]].iloc[3]
    oracle.assert_matches(p.fit((frame, labels)).predict(row).mean, p.model(p.x[3:4]), 1e-6)


@pytest.mark.parametrize("with_heads", [False, True])
def test_a_series_of_noises_goes_by_the_targets_columns(with_heads):
    def as_heads(value):
        return (None, value) if with_heads else value

    def fit(noise_std):
        data, output = (p.x, as_heads(targets)), as_heads if with_heads else None
        options = {"noise_std": as_heads(noise_std), "output": output}
        return sl.fit(p.model, data, as_heads("regression"), 9, **options)

    p = dense("regression", outputs=2)
    targets, noise = pd.DataFrame(p.y.numpy(), columns=["u", "v"]), pd.Series({"v": 3.0, "u": 0.5})
    laplace = fit(noise)
    assert torch.equal(laplace.precision(), fit(np.array([0.5, 3.0])).precision())
    doubled = laplace.replace(noise_std=as_heads(2 * noise)).noise_std
    assert (doubled[1] if with_heads else doubled).tolist() == pytest.approx([1, 6])
    with refused(r"index \['v', 'w'\]", r"columns \['u', 'v'\]"):
        fit(noise.rename({"u": "w"}))
    gradients = partial(sl.gradients.per_example, p.model, p.x, targets, "regression")
    assert torch.equal(gradients(noise_std=noise), gradients(noise_std=[0.5, 3.0]))


def test_an_index_that_is_not_aligned(p):
    frame, labels = tables(p)
    counted = frame.reset_index(drop=True)
    p.assert_fitted(p.fit((counted, labels)), 1e-5)  # as after scikit-learn's split and scaler
    shuffled = labels.set_axis(range(8, -1, -1))
    for data in (
        (frame, labels.sort_index()),
        (frame, labels.rename(lambda i: -i)),
        (counted, shuffled),
    ):
        with refused("not aligned", r"y.loc\[x.index\]"):
            p.fit(data)


def test_an_array_that_the_model_takes_as_it_is_keeps_its_digits():
    model = Net(lambda self, t: self.layer((t - 1e9).float()), layer=nn.Linear(2, 1))
    times = 1e9 + normal(5, 2).numpy()
    laplace = sl.fit(model, (times, np.zeros(5)), "regression")
    assert torch.equal(laplace.predict(times).mean, model(torch.from_numpy(times)))


def test_indices_stay_whole_numbers_beside_floats_that_are_cast():
    def run(self, kinds, x):
        return self.layer(x) + self.table(kinds)

    model = Net(run, layer=nn.Linear(2, 1), table=nn.Embedding(3, 1))
    kinds, x = np.array([0, 2, 1, 1]), normal(4, 2).numpy()
    laplace = sl.fit(model, ((kinds, x), np.zeros(4)), "regression")
    wanted = model(torch.tensor(kinds), torch.tensor(x).float())
    assert torch.equal(laplace.predict((kinds, x)).mean, wanted)


def test_a_dataset_of_sequences_of_several_lengths():
    p = problem(lambda: Net(lambda m, x: m.a(x).mean(1), a=nn.Linear(2, 3)), (5, 2), "regression")
    items = [(x[: 4 + i // 5], y) for i, (x, y) in enumerate(zip(p.x, p.y, strict=True))]
    wanted = p.fit([(p.x[:5, :4], p.y[:5]), (p.x[5:], p.y[5:])]).precision()
    oracle.assert_matches(p.fit(Indexed(items)).precision(), wanted)


def test_reading_data_imports_neither_pandas_nor_pyg():
    paths = Path(sl.__file__).parent.rglob("*.py")
    sources = [path.read_text() for path in paths if path.name != "report.py"]  # for their types
    assert sources and not re.search(r"(?m)^ *(from|import) (pandas|torch_geo)", "".join(sources))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_category_codes_are_indices(dtype):
    model = Net(
        lambda self, kinds, x: self.layer(x) + self.table(kinds),
        layer=nn.Linear(2, 1),
        table=nn.Embedding(3, 1),
    )
    codes, x = pd.Series(list("acbb"), dtype="category").cat.codes, normal(4, 2).numpy()
    laplace = sl.fit(model, ((codes.astype(dtype), x), np.zeros(4)), "regression")
    wanted = model(torch.tensor([0, 2, 1, 1]), torch.tensor(x).float())
    assert torch.equal(laplace.predict((codes, x)).mean, wanted)


@pytest.mark.parametrize("shape", [(2, 2), (2, 1), (3, 3)])
def test_a_row_of_a_nameless_fit_lacks_its_batch_axis(shape):
    frame = pd.DataFrame(normal(6, shape[0]).numpy())
    laplace = sl.fit(nn.Linear(*shape), (frame.to_numpy(), np.zeros((6, shape[1]))), "regression")
    with refused("without a batch axis", r"iloc\[\[row\]\]"):
        laplace.predict(frame.iloc[0])


def test_columns_named_by_numbers(p):
    frame, labels = tables(p)
    years = frame.set_axis(range(2021, 2026), axis=1)
    counted = frame.set_axis(range(5), axis=1)
    for fitted in years, counted:
        laplace = p.fit((fitted, labels))
        for x in fitted.iloc[:, ::-1], counted:
            oracle.assert_matches(laplace.predict(x).mean, p.model(p.x), 1e-6)
    laplace = p.fit((years, labels))
    with pytest.warns(sl.SubnetlapWarning, match="2026.*by position"):
        later = laplace.predict(years.rename(columns=lambda year: year + 1))
    oracle.assert_matches(later.mean, p.model(p.x), 1e-6)
    with refused(r"lacks \['2021'\]"):
        laplace.predict(years.iloc[:, 1:])


@pytest.mark.parametrize(
    "text",
    ["a film", ["a", "film"], np.array(["a"]), pd.Series(["a"]), {"text": ["a"]}, [(["a"], [0])]],
)
def test_text_is_to_be_tokenised(p, text):
    with refused("text", "(?i:tokenise)"):
        p.fit().predict(text)


def test_a_folder_is_no_place_to_save(p, tmp_path):
    for folder in tmp_path, f"{tmp_path}/new/":
        with refused("is a folder", "Name a file", error=IsADirectoryError):
            p.fit().save(folder)
    assert not list(tmp_path.iterdir())
    with refused("is a folder", error=FileNotFoundError):
        sl.load(tmp_path, p.model)
