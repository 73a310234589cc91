"""The user's data code runs as in their own loop: in their modes, on their model, with no lock."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from operator import is_

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.global_flags import PATIENCE, global_flags
from tests.helpers.problems.labelled import convolutional, dense
from tests.helpers.state import assert_unchanged, snapshot, unchanged

MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.float16),
    "a default device": partial(torch.device, "meta"),
}


def modes():
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    functions = list(map(type, _get_current_function_mode_stack()))
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, functions


def yielding_inside(mode, batches):
    with mode():
        own = modes()
        for x, y in batches:
            yield x.clone(), y.clone()
            assert modes() == own


@pytest.mark.parametrize("mode", MODES)
def test_a_generator_that_yields_inside_a_mode(mode):
    p, before = dense("regression", examples=1500, dtype=torch.float32), modes()
    data = partial(yielding_inside, MODES[mode], p.batches(100))
    laplace, wanted = p.fit(data()), p.fit(p.batches(100))
    oracle.assert_matches(laplace.precision(), wanted.precision())
    oracle.assert_matches(laplace.predict(data()).variance, wanted.predict(p.x).variance)
    oracle.assert_matches(laplace.update(data()).precision(), 2 * wanted.precision() - p.eye)
    assert modes() == before


@pytest.mark.parametrize("mode", MODES)
def test_an_error_leaves_no_mode_of_the_generators_behind(mode):
    p, before = dense(), modes()
    p.y[0] = 7
    data = yielding_inside(MODES[mode], p.batches(2))
    with pytest.raises(sl.SubnetlapError, match="Label 7"):
        p.fit(data, memory_limit=1)
    assert modes() == before
    with torch.no_grad():
        del data
        assert not torch.is_grad_enabled()


CALLS = {
    "fit": lambda p, _, data: p.fit(data, memory_limit=1),
    "fit with no subnet": lambda p, _, data: p.fit(data, subnet=None),
    "fit with a size": lambda p, _, data: p.fit(data, subnet=5),
    "fit with LastLayer": lambda p, _, data: p.fit(data, subnet=sl.select.LastLayer()),
    "predict": lambda p, laplace, data: laplace.predict(data),
    "tune": lambda p, laplace, data: laplace.tune(data, bounds=(1, 10)),
    "update": lambda p, laplace, data: laplace.update(data),
    "influence": lambda p, laplace, data: laplace.influence(data, data),
    "choose": lambda p, laplace, data: laplace.choose(data, 2),
}


@pytest.mark.covering(1)
@pytest.mark.usefixtures("tf32")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("callers", [nullcontext, torch.inference_mode, MODES["autocast"]])
@pytest.mark.parametrize("name", CALLS)
def test_data_code_finds_everything_as_the_caller_had_it(name, callers):
    p = convolutional(examples=4)
    laplace, seen = p.fit(), []
    state = snapshot(p.model.train())

    class Data:
        def __iter__(self):
            for batch in p.batches(2):
                seen.append((modes(), global_flags()))
                with torch.enable_grad():
                    assert_unchanged(p.model, state)
                yield batch

    with callers():
        wanted = modes(), global_flags()
        CALLS[name](p, laplace, Data())
    assert seen and all(each == wanted for each in seen)


def test_an_adapter_is_data_code_too():
    p, seen = dense(), []
    with torch.no_grad():
        laplace = p.fit(adapter=lambda batch: seen.append(torch.is_grad_enabled()) or batch)
    p.assert_fitted(laplace)
    assert seen == [False] * 3


def test_what_data_code_does_to_the_model_stays():
    p = dense()
    p.model.read = []

    def data():
        for number, batch in enumerate(p.batches(2)):
            p.model.read.append(number)
            yield batch

    p.assert_fitted(p.fit(data(), memory_limit=1))
    assert p.model.read == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("same_model", [False, True])
def test_a_data_thread_that_predicts(same_model):
    p = dense()
    q = p if same_model else dense()
    teacher = q.fit()

    def data():
        for batch in p.batches():
            q.assert_predicted(pool.submit(teacher.predict, q.x).result(PATIENCE))
            yield batch

    with unchanged(p.model), ThreadPoolExecutor(1) as pool:
        p.assert_fitted(p.fit(data(), memory_limit=1))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_predicts():
    p = dense()
    laplace, inside, forked = p.fit(), threading.Event(), threading.Event()
    weights, wanted = list(p.model.train().parameters()), laplace.predict(p.x).variance

    def pause(*_):
        if not inside.is_set():
            inside.set()
            forked.wait(PATIENCE)

    def child():
        assert p.model.training and all(map(is_, p.model.parameters(), weights))
        oracle.assert_matches(laplace.predict(p.x).variance, wanted)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with p.model[0].register_forward_pre_hook(pause), ThreadPoolExecutor(1) as pool:
        busy = pool.submit(laplace.predict, p.x)
        assert inside.wait(PATIENCE)
        process.start()
        process.join(PATIENCE)
        forked.set()
    assert process.exitcode == 0
    p.assert_predicted(busy.result())
