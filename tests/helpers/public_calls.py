"""One of each public call, as a function of a problem."""

from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from subnetlap import select
from tests.helpers.zoo import ENGINES


def selecting(selector):
    return lambda p, *_: selector(p.model, p.batches(), p.likelihood)


def predicting(*args, **options):
    return lambda p, laplace, _: laplace.predict(p.x, *args, samples=4, **options)


def save_and_load(p, laplace, folder):
    laplace.save(folder / "posterior.safetensors")
    return sl.load(folder / "posterior.safetensors", p.model).predict(p.x)


def differentiate(p, laplace, _):
    x = p.x.clone().requires_grad_()
    laplace.predict(x, differentiable=True).variance.sum().backward()


CALLS = {
    **{f"fit by {e}": lambda p, *_, e=e: p.fit(engine=e) for e in ENGINES},
    "fit from a loader": lambda p, *_: p.fit(
        DataLoader(TensorDataset(p.x, p.y), 4), curvature="mc"
    ),
    "fit with a size": lambda p, *_: p.fit(subnet=5),
    "jacobian": lambda p, *_: sl.jacobian(p.model, p.indices, p.x),
    "plan": lambda p, *_: sl.plan(p.model, p.indices, p.x),
    "gramian": lambda p, *_: sl.gramian(p.model, p.indices, p.x),
    "per_example": lambda p, *_: sl.gradients.per_example(p.model, p.x, p.y, p.likelihood),
    "noisy_sum": lambda p, *_: sl.gradients.noisy_sum(p.x.flatten(1), 1, 1),
    "Random": selecting(select.Random(5, seed=None)),
    "LargestMagnitude": selecting(select.LargestMagnitude(5)),
    "LastLayer": selecting(select.LastLayer()),
    "LastLayer by tracing": lambda p, *_: select.LastLayer()(p.model),
    "LargestGradient": selecting(select.LargestGradient(5)),
    "LargestVariance": selecting(select.LargestVariance(5)),
    "Swag": selecting(select.Swag(5, snapshots=2, steps_between=2)),
    **{f"predict by {link}": predicting(link) for link in ("sobol", "mc", "sampled", "network")},
    "predict differentiably": differentiate,
    "tune": lambda p, laplace, _: laplace.tune(),
    "tune on data": lambda p, laplace, _: laplace.tune(p.batches(), bounds=(1, 10)),
    "update": lambda p, laplace, _: laplace.update(p.batches()),
    "influence": lambda p, laplace, _: laplace.influence(p.batches(), p.batches()),
    "leave_one_out": lambda p, laplace, _: laplace.leave_one_out(p.batches()),
    "choose": lambda p, laplace, _: laplace.choose(p.x, 2),
    "sample": lambda p, laplace, _: laplace.sample(2),
    "sample_targets": lambda p, laplace, _: laplace.sample_targets(p.x, 2),
    "save and load": save_and_load,
}
