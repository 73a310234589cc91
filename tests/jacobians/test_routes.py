"""The engines' quicker routes: each is right, and saves the work that it should."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.operations import recorded
from tests.helpers.problems.labelled import dense, problem
from tests.helpers.zoo import seeded
from tests.helpers.zoo.case import Net

EXAMPLES = 12


class Pooled(nn.Module):
    """A layer, and two outputs that give each of the layer's a cotangent of its own."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        h = self.layer(x)
        return torch.stack([h.tanh().flatten(1).sum(1), h.sin().flatten(1).sum(1)], dim=1)


def product(inputs, outputs):
    return Net(lambda m, x: x @ m.weight, weight=nn.Parameter(torch.randn(inputs, outputs) / 8))


def largest_tensor(make, shape, count, device, layout=torch.contiguous_format):
    """Checks the Jacobian in `count` weights. Returns elements per example, and the layer."""
    with seeded(0):
        layer = make()
        x = torch.randn(EXAMPLES, *shape, dtype=torch.float64).contiguous(memory_format=layout)
        if isinstance(layer, nn.Embedding):
            x = torch.randint(layer.num_embeddings, x.shape)
        indices = torch.randperm(layer.weight.numel())[:count]
    model, x = Pooled(layer).double().to(device), x.to(device)
    plan = sl.plan(model, indices, x)
    assert set(plan.engines.values()) == {"layerwise"}
    (J, _), operations = recorded(sl.jacobian, model, indices, x, plan)
    oracle.assert_matches(J, oracle.jacobian(model, x, indices)[0])
    return operations.largest / EXAMPLES, layer


LARGE_TENSORS = {
    "linear": (lambda: nn.Linear(64, 64), (3, 64)),
    "product": (lambda: product(64, 48), (3, 64)),
    "convolution": (lambda: nn.Conv2d(24, 24, 3, padding=1), (24, 3, 4)),
    "channels last": (lambda: nn.Conv2d(24, 24, 3, padding=1), (24, 3, 4), torch.channels_last),
    "transposed": (lambda: nn.ConvTranspose2d(24, 24, 3), (24, 2, 3)),
    "embedding": (lambda: nn.Embedding(12, 256), (3,)),
}
MANY_POSITIONS = {
    "linear": (lambda: nn.Linear(16, 16), (100, 16)),
    "product": (lambda: product(16, 12), (100, 16)),
    "convolution": (lambda: nn.Conv2d(3, 12, 3, padding=1), (3, 10, 10)),
    "channels last": (lambda: nn.Conv2d(3, 12, 3, padding=1), (3, 10, 10), torch.channels_last),
    "transposed": (lambda: nn.ConvTranspose2d(12, 3, 3), (12, 10, 10)),
    "embedding": (lambda: nn.Embedding(40, 5), (100,)),
}


@pytest.mark.parametrize("name", LARGE_TENSORS)
def test_a_few_weights_are_gathered_without_their_tensors_gradient(name, device):
    make, shape, *layout = LARGE_TENSORS[name]
    largest, layer = largest_tensor(make, shape, 20, device, *layout)
    assert largest < layer.weight.numel() / 2


@pytest.mark.parametrize("name", MANY_POSITIONS)
def test_most_weights_are_summed_over_the_positions_before_they_are_picked(name, device):
    make, shape, *layout = MANY_POSITIONS[name]
    largest, _ = largest_tensor(make, shape, 180, device, *layout)
    assert largest < 180 * 100 / 2


def test_rows_larger_than_their_cotangents_are_made_one_tensor_at_a_time(device):
    def make():
        layers = [each for _ in range(10) for each in (nn.Linear(24, 24, False), nn.Tanh())]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 3))

    p = problem(make, (2, 24), "regression", device, examples=EXAMPLES)
    laplace, operations = recorded(p.fit, structure="diag")
    rows = p.jacobian[0].flatten(0, 1)
    variance = rows.square() @ (1 / (1 + rows.square().sum(dim=0)))
    oracle.assert_matches(laplace.predict(p.x).variance.flatten(), variance)
    assert operations.peak < rows.numel() / 2

    norms = p.jacobian[0].norm(dim=(1, 2), keepdim=True)
    bound = norms.median().item()
    rows = (p.jacobian[0] * (bound / norms).clamp(max=1)).flatten(0, 1)
    variance = p.jacobian[0].square() @ (1 / (1 + rows.square().sum(dim=0)))
    oracle.assert_matches(p.fit(structure="diag", clip=bound).predict(p.x).variance, variance)


def backward_passes(operations, examples):
    """Through a Tanh, on a whole batch: the guards' trials take fewer examples."""
    return sum(each.inputs[0].shape[-2] == examples for each in operations.named("tanh_backward"))


def test_many_directions_share_a_backward_pass(device):
    p = dense("regression", device, outputs=40, size=None)
    (J, _), operations = recorded(sl.jacobian, p.model, p.indices, p.x)
    oracle.assert_matches(J, p.jacobian[0])
    assert backward_passes(operations, len(p.x)) == 1


def test_passes_follow_the_directions_and_not_the_classes():
    p = dense(outputs=10, size=None)
    laplace, operations = recorded(p.fit)
    assert backward_passes(operations, len(p.x)) == 9, "a softmax's Hessian has rank C − 1"
    assert backward_passes(recorded(p.fit, curvature="mc", mc_samples=2)[1], len(p.x)) == 2
    p = dense(outputs=100, size=None)
    laplace = p.fit(curvature="mc")
    laplace.predict(p.x, top_k=3, samples=2)  # the first tries forward mode against autograd
    operations = recorded(laplace.predict, p.x, top_k=3, samples=2)[1]
    assert backward_passes(operations, len(p.x)) == 4 + 1, "forward mode uses the same kernel"


def test_two_examples_stand_for_a_batch_of_a_new_shape_in_the_guards():
    model = Pooled(nn.Linear(3, 4))
    data = [(torch.randn(EXAMPLES, steps, 3), torch.zeros(EXAMPLES, 2)) for steps in (2, 5)]
    _, operations = recorded(sl.fit, model, data, "regression", range(16))
    batches = [len(each.inputs[0]) for each in operations.named("tanh_backward")]
    assert batches.count(EXAMPLES) == 4, "a pass for each of two outputs, on each of two batches"


def test_no_pass_goes_back_beyond_the_first_selected_layer(device):
    p = dense(device=device)
    p.indices = torch.arange(36, 57)
    laplace, operations = recorded(p.fit)
    p.assert_fitted(laplace)
    assert backward_passes(operations, len(p.x)) == 0


@pytest.mark.parametrize("samples, outputs", [(2, 400), (400, 2)])
def test_sampled_outputs_take_a_pass_for_each_sample_or_output_whichever_are_fewer(
    samples, outputs, device
):
    p = dense("regression", device, outputs=outputs, size=None, examples=EXAMPLES)
    laplace = p.fit(structure="diag", curvature="mc")
    draws, operations = recorded(laplace.sample_outputs, p.x, samples, seed=0)
    offsets = laplace.sample(samples, seed=0).cpu() - p.theta
    # Forward mode also gets a Tanh's slope from `tanh_backward`.
    slopes = sum(each.allocated for each in operations.named("tanh_backward"))
    assert 2 <= slopes / (EXAMPLES * 6) < 5
    J, f = oracle.jacobian(p.model, p.x[:1], p.indices)
    oracle.assert_matches(draws[:, 0], f + offsets @ J[0].T)


@pytest.mark.parametrize("memory_limit", [2**30, 2**22], ids=["one chunk", "several"])
def test_a_symmetric_gramian_takes_about_half_the_products(memory_limit, device):
    p = problem(lambda: nn.Linear(60, 1), (60,), "regression", device, examples=640, size=50)
    J = torch.cat([p.x, torch.ones_like(p.x[:, :1])], dim=1).cpu()[:, p.indices]
    gramian, operations = recorded(sl.gramian, p.model, p.indices, p.x, memory_limit=memory_limit)
    oracle.assert_matches(gramian[:, 0, :, 0], J @ J.T)
    assert 0.5 < operations.multiplications / (len(J) * J.numel()) < 0.7


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: torch.addmm(m.vector, x, m.matrix),
        lambda m, x: m.vector + x @ m.matrix,
        lambda m, x: x @ m.matrix + m.vector,
        lambda m, x: m.vector * (x @ m.matrix),
        lambda m, x: (x @ m.matrix) * m.vector,
    ],
    ids=["addmm", "left summand", "right summand", "left factor", "right factor"],
)
def test_a_bare_parameter_takes_its_rule(use, device):
    def make():
        return Net(use, matrix=nn.Parameter(torch.randn(4, 3)), vector=nn.Parameter(torch.randn(3)))

    p = problem(make, (4,), "regression", device)
    assert set(sl.plan(p.model, p.indices, p.x).engines.values()) == {"layerwise"}
    oracle.assert_matches(sl.jacobian(p.model, p.indices, p.x)[0], p.jacobian[0])


def test_a_use_without_a_rule_takes_torch_func_and_not_the_loop(device):
    def make():
        return Net(
            lambda m, x: torch.einsum("bi,io->bo", x, m.weight),
            weight=nn.Parameter(torch.randn(4, 3)),
        )

    p = problem(make, (4,), "regression", device)
    laplace = p.fit()
    assert laplace.plan.engines == {"weight": "functional"}
    p.assert_fitted(laplace)


def test_cotangents_larger_than_their_rows_are_reduced_as_they_arrive():
    def make():
        return nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 15))

    p = problem(make, (4,), "regression", examples=40)
    p.indices = torch.arange(0, 2000, 100)
    (J, _), operations = recorded(sl.jacobian, p.model, p.indices, p.x)
    oracle.assert_matches(J[:2], oracle.jacobian(p.model, p.x[:2], p.indices)[0])
    assert operations.peak < 40 * 15 * 500
