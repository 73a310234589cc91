"""Every public call leaves the model and the global state as they were, however it ends."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from subnetlap import select
from tests.helpers import oracle
from tests.helpers.global_flags import PATIENCE, global_flags
from tests.helpers.problems.labelled import convolutional, dense
from tests.helpers.public_calls import CALLS
from tests.helpers.state import unchanged
from tests.helpers.zoo import ENGINES

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

WINDOW = 0.3  # seconds for which one thread stays inside the model, for another to join it


class Fuse(TorchFunctionMode):
    """Counts torch functions, and raises `error` in place of number `depth`."""

    def __init__(self, depth=None, error=None):
        super().__init__()
        self.depth, self.error, self.count = depth, error, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # Leaving a context calls functions of these names. No program survives an error there.
        if not any(word in func.__name__ for word in ("_set_", "__set__", "__get__")):
            self.count += 1
            if self.count == self.depth:
                raise self.error
        return func(*args, **(kwargs or {}))


class Failure(Exception):
    pass


def in_training(device):
    """A model in mid-training: mixed modes, a frozen tensor, gradients, hooks, channels-last."""
    p = convolutional(device=device, examples=4, size=12)
    p.model.to(memory_format=torch.channels_last).train()[2].eval()
    p.model[1].bias.requires_grad_(False)
    p.model[5].weight.grad = torch.ones_like(p.model[5].weight)
    p.model[0].register_forward_hook(lambda *_: None)
    p.model[0].weight.register_hook(lambda _: pytest.fail("a gradient reached the user's weight"))
    return p


@pytest.mark.parametrize("name", CALLS)
def test_a_call_changes_nothing_however_it_ends(device, tmp_path, name):
    p = in_training(device)
    laplace, flags = p.fit(), global_flags()
    call = partial(CALLS[name], p, laplace, tmp_path)
    with unchanged(p.model):
        call()
    with Fuse() as counter:
        call()
    for step in range(1, 5):
        depth, error = 1 + counter.count * step // 5, (KeyboardInterrupt, Failure)[step % 2]
        with unchanged(p.model), suppress(error), Fuse(depth, error):
            call()
    assert global_flags() == flags
    p.assert_predicted(laplace.predict(p.x))


@pytest.mark.parametrize("engine", ENGINES)
def test_an_interrupt_in_any_forward_pass_of_a_fit_gets_through(device, engine):
    p, passes, stop = in_training(device), [], None

    def interrupt(*_):
        passes.append(None)
        if len(passes) == stop:
            raise KeyboardInterrupt

    p.model[2].register_forward_hook(interrupt)
    p.fit(engine=engine)
    for stop in range(1, len(passes) + 1):  # noqa: B007
        passes.clear()
        with unchanged(p.model), pytest.raises(KeyboardInterrupt):
            p.fit(engine=engine)


def test_a_loader_that_fails_midway(device):
    p = in_training(device)

    def data():
        yield from p.batches(2)
        raise Failure

    with unchanged(p.model), pytest.raises(Failure):
        p.fit(data(), memory_limit=1)


def test_the_data_is_not_changed_by_a_model_that_writes_to_its_input(device):
    p = dense(device=device)
    p.model.insert(0, torch.nn.ReLU(inplace=True))
    x = p.x.clone()
    p.fit().predict(p.x)
    assert torch.equal(p.x, x)


def test_two_threads_predict_at_once(device):
    p = in_training(device)
    laplace, links = p.fit(), ["sobol", "network", "sampled"] * 4
    expected = {link: p.fit().predict(p.x, link, samples=8).probs for link in set(links)}
    with unchanged(p.model), ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda link: laplace.predict(p.x, link, samples=8).probs, links))
    for link, probs in zip(links, found, strict=True):
        oracle.assert_matches(probs, expected[link])


def overlap(first, second, p, q):
    """Start `second` inside a pass of `first` through p's model, and let `first` end before it.

    A call that waits for the other one to end is fine too: the window then closes unused.
    """
    inside = [threading.Event(), threading.Event()]
    ended, own = threading.Event(), threading.local()

    def pause(*_):
        if not inside[own.turn].is_set():
            inside[own.turn].set()
            if own.turn:
                ended.wait(PATIENCE)
            else:
                inside[1].wait(WINDOW)

    def run(turn, call):
        own.turn = turn
        if turn:
            assert inside[0].wait(PATIENCE)
        try:
            return call()
        finally:
            if not turn:
                ended.set()

    first_hook, second_hook = (each.model[0].register_forward_hook(pause) for each in (p, q))
    with first_hook, second_hook, ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, [0, 1], [first, second]))


def test_two_threads_on_two_models_restore_the_global_flags(tf32):
    p, q = dense(), dense()
    calls, flags = [partial(each.fit().predict, each.x) for each in (p, q)], global_flags()
    for prediction in overlap(*calls, p, q):
        p.assert_predicted(prediction)
    assert global_flags() == flags


def test_two_threads_on_models_that_share_a_layer():
    p, q = dense(), dense()
    q.model[0] = p.model[0]
    calls = [partial(each.fit().predict, each.x) for each in (p, q)]
    with unchanged(p.model), unchanged(q.model):
        predictions = overlap(*calls, p, q)
    for prediction in predictions:
        p.assert_predicted(prediction)


@pytest.mark.parametrize("reader", ["fit", "split", "selector"])
def test_no_thread_reads_the_weights_that_another_has_sampled(reader):
    p = dense()
    laplace, fitted = p.fit(), p.model[0].weight.detach().clone()
    theta, largest = p.theta, select.LargestMagnitude(10)(p.model)
    sampled, done = threading.Event(), threading.Event()

    def pause(layer, *_):
        if not sampled.is_set() and not torch.equal(layer.weight, fitted):
            sampled.set()
            done.wait(WINDOW)

    def start_sampling(*_):
        pool.submit(laplace.predict, p.x, "network", samples=2)
        assert sampled.wait(PATIENCE)
        return p.indices

    with p.model[0].register_forward_hook(pause), ThreadPoolExecutor(1) as pool:
        if reader == "fit":  # as the selector, it runs between two steps of the fit
            found, expected = p.fit(subnet=start_sampling).log_evidence(), laplace.log_evidence()
        else:
            start_sampling()
            if reader == "split":
                found, expected = laplace.subnet.split(p.model)[0], theta
            else:
                found, expected = select.LargestMagnitude(10)(p.model).indices, largest.indices
        done.set()
    oracle.assert_matches(found, expected)
