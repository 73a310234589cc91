"""Each private part of torch that the package uses still means what we take it to mean.

A failure here names the entry of subnetlap/support/torch_internals.py to bring up to date.
"""

import ast
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from subnetlap.model.interceptor import intercepting
from subnetlap.model.isolation import full_float32, preserved, quietly
from subnetlap.support import torch_internals as internals

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

HOME = Path(internals.__file__)
INDEX = torch.tensor([1, 0, 2])


def leaf():
    return torch.arange(1.0, 10).reshape(3, 3).requires_grad_()


def last_node(outputs):
    return next(internals.nodes_behind(outputs))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


class Straight(nn.Module):
    def forward(self, x, y, scale: float = 1.0):
        return scale * x + y


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class ReadingItem(nn.Module):
    def forward(self, x):
        return x * x.sum().item()


class ReadingFloat(nn.Module):
    def forward(self, x):
        return x * float(x.sum())


def test_recurrences_in_scripts_and_the_packing_function():
    recurrent = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.GRU(2, 2)))
    assert internals.script_is_recurrent(recurrent)
    assert not internals.script_is_recurrent(torch.jit.script(Straight()))
    lengths, calls = torch.tensor([2, 1]), {}

    def record(func, args, kwargs):
        calls[func] = args
        return func(*args, **kwargs)

    intercepting(record, lambda: nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2), lengths))
    assert torch.equal(calls[internals.PACK_SEQUENCE][1], lengths)


def test_pytree():
    tree = ((1,), {"mask": 2})
    leaves, spec = internals.tree_flatten(tree)
    assert leaves == [1, 2] and isinstance(spec, internals.TreeSpec)
    assert {spec: "hashable"}[internals.tree_flatten(((3,), {"mask": 4}))[1]]
    assert internals.tree_unflatten(leaves, spec) == tree
    paths = [path for path, _ in internals.tree_flatten_with_path(tree)[0]]
    assert ["".join(map(str, path)) for path in paths] == ["[0][0]", "[1]['mask']"]


@pytest.mark.parametrize("wrap", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_module_tables_are_live(wrap):
    model = wrap(nn.Sequential(nn.BatchNorm1d(2)).eval())
    (norm,) = model.children()
    internals.own_parameters(norm)["bias"] = torch.full((2,), 5.0)
    internals.own_buffers(norm)["running_mean"] = torch.ones(2)
    assert model(torch.ones(1, 2)).tolist() == [[5, 5]]


def test_module_tables_are_plain_dicts_among_the_bookkeeping():
    """Isolation lends a module copies of its attributes of exactly this type."""
    layer = nn.Linear(2, 2, bias=False)
    bookkeeping = [vars(layer)[name] for name in internals.MODULE_BOOKKEEPING]
    for table in internals.own_parameters(layer), internals.own_buffers(layer):
        assert type(table) is dict and any(table is each for each in bookkeeping)
    assert internals.own_parameters(layer)["bias"] is None
    assert internals.own_children(nn.Sequential(layer)) == {"0": layer}
    assert vars(layer).keys() - internals.MODULE_BOOKKEEPING == {"in_features", "out_features"}


def test_a_view_knows_its_base():
    x = torch.zeros(4, 2)
    assert internals.base_of(x) is None and internals.base_of(x[1:].split(2)[1]) is x


def test_changes_in_place_are_counted():
    assert internals.version_of(torch.zeros(1).add_(1)) == 1
    with torch.inference_mode():
        assert internals.version_of(torch.zeros(1).add_(1)) == 0


def test_non_persistent_buffers():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    assert internals.non_persistent_buffers(layer) == {"cache"}


def test_a_read_of_a_tensors_node_is_told_from_others():
    answers = []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            answers.append(internals.asks_for_node(func))

    x = leaf()
    with Listening():
        _ = x.grad_fn, x.grad, x.sum()
    assert answers == [True, False, False]


def test_the_error_when_the_older_and_newer_tf32_flags_differ():
    with full_float32({"cuda"}), pytest.raises(RuntimeError) as caught:
        _ = torch.backends.cudnn.allow_tf32
    assert internals.is_mixed_tf32_flags(caught.value)
    assert not internals.is_mixed_tf32_flags(RuntimeError("cuDNN error"))


def test_the_stack_of_function_modes():
    with torch.device("meta"):
        modes = internals.function_modes()
        internals.set_function_modes([])
        assert torch.empty(1).is_cpu and len(modes) == 1
        internals.set_function_modes(modes)
        assert torch.empty(1).is_meta
    assert internals.function_modes() == []


def test_a_precision_flag_that_is_not_set_follows_its_parent():
    try:
        internals.set_float32_precision("mkldnn", "all", "tf32")
        assert internals.float32_precision("mkldnn", "conv") == "tf32"
        assert torch.backends.mkldnn.conv.fp32_precision == "tf32"
        assert internals.float32_precision("generic", "all") == "none"
    finally:
        internals.set_float32_precision("mkldnn", "all", "none")


def test_function_transforms_are_seen():
    def one_if_inside(x):
        return x * internals.in_function_transform()

    x = torch.ones(())
    assert torch.func.grad(one_if_inside)(x) == torch.vmap(one_if_inside)(x[None]) == 1
    assert one_if_inside(x) == 0


def test_preserved_restores_forward_hooks():
    layer = nn.Identity()
    own = layer.register_forward_hook(lambda _, args, kwargs, y: y + 1, with_kwargs=True)
    with preserved(layer):
        own.remove()
        layer.register_forward_hook(lambda _, args, y: y + 10)
    assert layer(0) == 1
    own.remove()
    assert layer(0) == 0


def test_compiled_child_and_compiler_is_loaded():
    layer = nn.Linear(1, 1)
    compiled = torch.compile(layer, backend="eager")
    assert internals.compiler_is_loaded()
    assert dict(compiled.named_children()) == {internals.COMPILED_CHILD: layer}


def test_is_batch_norm():
    norms = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    assert all(internals.is_batch_norm(norm(2)) for norm in norms)
    assert not internals.is_batch_norm(nn.InstanceNorm1d(2))


@pytest.mark.filterwarnings("ignore")
def test_is_quantised():
    assert internals.is_quantised(torch.ao.nn.quantized.dynamic.Linear(2, 2))
    assert not internals.is_quantised(nn.Linear(2, 2))


@pytest.mark.parametrize("kind", [Straight, Branching, ReadingItem, ReadingFloat])
def test_script_reads_values(kind):
    assert internals.script_reads_values(torch.jit.script(kind())) == (kind is not Straight)


def test_script_argument_counts():
    assert internals.script_argument_counts(torch.jit.script(Straight())) == (2, 3)


def test_is_dynamically_quantised():
    assert internals.is_dynamically_quantised(torch.ao.nn.quantized.dynamic.Linear(2, 2))
    assert not internals.is_dynamically_quantised(torch.ao.nn.quantized.Linear(2, 2))


def test_in_custom_function():
    seen = []

    def look(func, args, kwargs):
        seen.append(internals.in_custom_function())
        return func(*args, **kwargs)

    x = leaf()
    with torch.no_grad():
        intercepting(look, lambda: 2 * x)
    intercepting(look, lambda: Doubled.apply(x))
    assert (seen[0], seen[-1]) == (False, True)


def test_asks_for_data():
    seen, x = [], leaf()
    intercepting(lambda func, *_: seen.append(internals.asks_for_data(func)), lambda: (x.data, x.T))
    assert seen == [True, False]


def test_in_forward_mode():
    seen = [internals.in_forward_mode()]
    with forward_ad.dual_level():
        seen.append(internals.in_forward_mode())
    torch.func.jvp(lambda x: seen.append(internals.in_forward_mode()) or x, (leaf(),), (leaf(),))
    assert [*seen, internals.in_forward_mode()] == [False, True, True, False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_reentrant_checkpoints(reentrant):
    seen = []

    def block(x):
        seen.append(internals.in_reentrant_checkpoint())
        return x.sin()

    name, _ = last_node(checkpoint(block, leaf(), use_reentrant=reentrant))
    assert seen == [reentrant]
    assert (name == internals.REENTRANT_CHECKPOINT_NODE) == reentrant


def test_unhelpful_warnings():
    def without_a_batching_rule():
        torch.vmap(torch.histc)(torch.ones(2, 3))
        torch.jit.script(Straight())  # forward mode scripts some of its own formulas

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with quietly():
            without_a_batching_rule()
        assert not caught
        without_a_batching_rule()
    assert any(re.match(internals.UNHELPFUL_WARNINGS[0], str(each.message)) for each in caught)


def test_is_failed_view():
    with pytest.raises(RuntimeError) as view:
        leaf().T.view(-1)
    with pytest.raises(RuntimeError) as product:
        leaf() @ torch.ones(2, 2)
    assert internals.is_failed_view(view.value) and not internals.is_failed_view(product.value)


def test_nodes_behind_and_leaf_of():
    x = leaf()
    nodes = list(internals.nodes_behind(x.sin() + x))
    (only,) = [node for name, node in nodes if name == internals.LEAF_NODE]
    assert len(nodes) == 3 and internals.leaf_of(only) is x
    assert not list(internals.nodes_behind(x.detach()))


def test_custom_function_of():
    name, node = last_node(Doubled.apply(leaf()))
    assert name.startswith("Doubled") and internals.custom_function_of(node) is Doubled
    assert internals.custom_function_of(leaf().sin().grad_fn) is None


def test_lacks_derivative():
    assert internals.lacks_derivative(torch.floor_divide(leaf(), 2).grad_fn)
    assert not internals.lacks_derivative(leaf().sin().grad_fn)


# By how its node's name begins, an operation that must make one.
OPERATIONS = {
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x: x.softmax(1),
    "Cdist": lambda x: torch.cdist(x, x),
    "AsStridedScatter": lambda x: x.as_strided_scatter(x[0], (3,), (1,)),
    "Div": lambda x: x / x.sum(),
    "Exp": torch.exp,
    "MaskedFill": lambda x: x.masked_fill(x > 1, 0),
    "Index": lambda x: x[INDEX],
    "Gather": lambda x: x.gather(0, INDEX[None]),
    "Scatter": lambda x: x.scatter(0, INDEX[None], x),
    "Sort": lambda x: x.sort(0).values,
    "Topk": lambda x: x.topk(2, 0).values,
    "Take": lambda x: x.take(INDEX),
    "Put": lambda x: x.put(INDEX, x[0]),
    "Masked": lambda x: x.masked_select(x > 1),
    "Pack": lambda x: nn.utils.rnn.pack_padded_sequence(x, [3, 2, 1]).data,
    "Embedding": lambda x: F.embedding(INDEX, x),
    "Select": lambda x, axis=0: x.select(axis, 1),
    "Slice": lambda x, axis=0: x.narrow(axis, 1, 2),
    "Unbind": lambda x, axis=0: x.unbind(axis)[0],
    "Split": lambda x, axis=0: x.split(2, axis)[0],
    "Narrow": lambda x, axis=0: x.narrow_copy(axis, 1, 2),
    "Roll": lambda x: x.roll(1, 0),
    "Flip": lambda x: x.flip(0),
    "Permute": lambda x: x.permute(1, 0),
    "Transpose": lambda x: x.transpose(0, 1),
    "View": lambda x: x.view(-1),
    "UnsafeView": lambda x: x.T.reshape(-1),
    "Reshape": lambda x: torch.ops.aten._reshape_alias(x, (9,), (1,)),
    "Squeeze": lambda x: x[None].squeeze(0),
    "Unsqueeze": lambda x: x.unsqueeze(0),
    "ToCopy": lambda x: x.double(),
    "Clone": torch.clone,
    "Clamp": lambda x: x.clamp(0, 1),
    "Hardtanh": F.hardtanh,
    **{name: getattr(F, name.lower()) for name in ("Relu", "Hardswish", "Hardsigmoid", "Tanh")},
    **{name: getattr(F, name.lower()) for name in ("Gelu", "Silu", "Elu")},
    "LeakyRelu": F.leaky_relu,
    "Threshold": lambda x: F.threshold(x, 1, 0),
    "MaxPool2D": lambda x: F.max_pool2d(x[None], 2),
    "MaxPool3D": lambda x: F.max_pool3d(x[None, None], 1),
    "AdaptiveMaxPool2D": lambda x: F.adaptive_max_pool2d(x[None], 2),
    "AdaptiveMaxPool3D": lambda x: F.adaptive_max_pool3d(x[None, None], 1),
    "AvgPool": lambda x: F.avg_pool2d(x[None], 2),
    "AdaptiveAvgPool": lambda x: F.adaptive_avg_pool2d(x[None], 2),
    "Convolution": lambda x: F.conv1d(x[None], x[None]),
    "Addmm": lambda x: F.linear(x, x, x[0]),
    "MmB": lambda x: x @ x,
    "AddB": lambda x: x + x,
    "Addcmul": lambda x: x.addcmul(x, x),
    "NativeBatchNorm": lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3)),
    "Mean": torch.mean,
    "LogSoftmax": lambda x: x.log_softmax(1),
}
MATCHED_NODES = {
    internals.SIGMOID_NODE,
    internals.SOFTMAX_NODE,
    internals.MASKED_FILL_NODE,
    *internals.MISBATCHED_NODES,
    *internals.NORMALISING_NODES,
    *internals.INDEXING_NODES,
    *internals.CUTTING_NODES,
    *internals.PASSING_NODES,
    *internals.GATE_NODES,
    *internals.MAX_POOL_NODES,
    *internals.UNMASKING_NODES,
} - {internals.LEAF_NODE}


def operation_of(start):
    if start == "Narrow" and last_node(OPERATIONS[start](leaf()))[0] == "NotImplemented":
        pytest.skip("narrow_copy has no derivative in torch 2.11, so its node never occurs")
    return OPERATIONS[start]


@pytest.mark.parametrize("start", sorted(MATCHED_NODES))
def test_node_names(start):
    assert last_node(operation_of(start)(leaf()))[0].startswith(start)


@pytest.mark.parametrize("start", internals.CUTTING_NODES)
def test_may_cut_first_axis(start):
    cut = operation_of(start)
    assert internals.may_cut_first_axis(cut(leaf()).grad_fn)
    if "axis" in inspect.signature(cut).parameters:
        assert not internals.may_cut_first_axis(cut(leaf(), axis=1).grad_fn)


def test_pooling_windows():
    node = F.max_pool2d(leaf()[None], (2, 1), 1, (1, 0), ceil_mode=True).grad_fn
    assert internals.pooling_windows(node) == ((2, 1), (1, 1), (1, 0), True)
    assert torch.equal(internals.pooled_input(node), leaf()[None])
    assert internals.pooling_windows(F.max_pool2d(leaf()[None], 2, dilation=2).grad_fn) is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="built without oneDNN")
def test_onednn_linear():
    x, bias = leaf().detach(), torch.arange(3.0)
    assert torch.equal(internals.onednn_linear(x[1:], x, bias), x[1:] @ x.T + bias)
    assert torch.equal(internals.onednn_linear(x[1:], x.T, None), x[1:] @ x)


def test_every_internal_is_tested():
    tree, tests = ast.parse(HOME.read_text()), Path(__file__).read_text()
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [name for name in vars(internals) if name.isupper()]
    assert [name for name in names if f"internals.{name}" not in tests] == []


def private_names_of_torch():
    """What torch's modules and tensors hide, apart from special methods."""
    owners = nn.Module(), torch.Tensor, forward_ad
    names = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    return names | {"_orig_mod", "_forward_cls", "_BatchNorm", "_pytree", "_dynamo", "grad_fn"}


def private_uses(source, private):
    """A class's own attributes, reached through `self`, may share a name with torch's."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        words = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
            yield from (path for path in paths if re.match(r"torch\b.*\._[^_]", path))
        elif isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            if re.fullmatch(r"(torch|nn|F)(\.\w+)*\._[^_]\w*", path):
                yield path
            elif path != f"self.{node.attr}":
                words = [node.attr]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
            given = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
            yield from MATCHED_NODES.intersection(given)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            words = str(node.value).split(".")
            yield from (word for word in words if re.search(r"Backward\d*$|^AccumulateGrad", word))
        yield from (word for word in words if word in private or word.startswith("_saved_"))


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo.config",
        "layer._parameters['weight']",
        "self.model._forward_hooks.clear()",
        "nn.modules.conv._ConvNd",
        "getattr(node, '_saved_dim', 0)",
        "'torch._dynamo' in sys.modules",
        "name.startswith(('Sigmoid', 'Tanh'))",
        "name == 'SoftmaxBackward0'",
    ],
)
def test_the_search_for_private_uses_finds(source):
    assert list(private_uses(source, private_names_of_torch()))


def test_no_other_module_touches_a_private_part_of_torch():
    private = private_names_of_torch() - {"_indices"}  # laplace-torch's masks have their own
    others = [path for path in HOME.parents[1].rglob("*.py") if path != HOME]
    uses = {str(path): list(private_uses(path.read_text(), private)) for path in others}
    assert {name: found for name, found in uses.items() if found} == {}
