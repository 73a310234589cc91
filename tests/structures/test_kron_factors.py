"""The factors against the oracle: on the zoo, on generated layers, and under padding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import subnetlap as sl
from subnetlap.structures.kron.factors import WholeFactor
from tests.helpers import oracle
from tests.helpers.kron_checks import assert_factors, fit, kronecker_modules
from tests.helpers.kron_oracle import assert_one_gaussian, curvature_of
from tests.helpers.operations import Operations, unwatched
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import batches, normal, seeded
from tests.helpers.zoo import CASES
from tests.helpers.zoo.case import Net

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")


@pytest.mark.parametrize("noise", [0.3, [0.2, 0.5, 3.0]])
@pytest.mark.parametrize("prior", [1e-3, {"weight": 2.0, "bias": 0.01}])
def test_it_is_exact_for_linear_regression(noise, prior, device):
    model, x, y = seeded(nn.Linear(5, 3)).to(device), normal(20, 5) + 3, normal(20, 3, seed=1)
    options = {"noise_std": noise, "prior_precision": prior}
    kron = fit(model, batches(x, y, 7), "regression", **options)
    exact = sl.fit(model, [(x, y)], "regression", range(18), structure="full", **options)
    assert_matches(kron.precision(), exact.precision())
    assert_matches(kron.log_evidence(), exact.log_evidence())
    assert_matches(kron.predict(-x).covariance, exact.predict(-x).covariance)
    assert_matches(kron.sample(3, seed=0), exact.sample(3, seed=0), 1e-7)


@st.composite
def convolutions(draw):
    axes, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())
    each = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * axes))  # noqa: E731
    stride = each(1, 2)
    options = {"stride": stride, "padding": each(0, 2), "dilation": each(1, 2), "groups": groups}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in stride)
    elif draw(st.booleans()):
        mode = draw(st.sampled_from(["zeros", "circular", "reflect"]))
        options |= {"stride": 1, "padding": "same", "padding_mode": mode}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    channels = draw(st.sampled_from([1, 2, 8 if axes == 2 else 3])) * groups
    layer = kind(
        channels, 2 * groups, each(1, 3 if axes < 3 else 2), bias=draw(st.booleans()), **options
    )
    x = normal(3, channels, *each(5, 6))
    if axes == 2 and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    return layer, x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=30, deadline=None, derandomize=True)
@given(convolutions())
def test_generated_convolutions(drawn):
    layer, x = drawn
    run = lambda self, x: self.head(self.layer(x).tanh().flatten(2).mean(2))  # noqa: E731
    model = seeded(Net(run, layer=layer, head=nn.Linear(layer.out_channels, 3)), 0.3)
    laplace = fit(model, [(x, torch.arange(3))], prior_precision={"*.weight": 0.5, "*": 3.0})
    assert_factors(laplace, model, x, "classification")
    assert_one_gaussian(laplace, model, x[:2] / 2)


def test_relu_and_pooling_make_no_padding(device):
    """With two channels, many positions get no gradient, whether or not the model can mask."""
    layers = (
        nn.Conv2d(1, 2, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 2),
        nn.ReLU(),
    )
    plain = seeded(nn.Sequential(*layers, nn.Linear(2, 3))).to(device)
    x, y = normal(9, 1, 6, 6), torch.arange(9) % 3
    for model in (
        plain,
        Net(lambda self, x: self.net(x) * torch.ones_like(x[:, 0, 0, :3]), net=plain),
    ):
        assert_factors(fit(model, [(x, y)]), model, x, "classification")


def masked_tagger(self, tokens, mask):
    h = self.mix(self.embed(tokens).relu()) * mask[..., None]
    h = self.norm(self.conv(h.mT).relu().mT)
    return self.head((h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def padded(lengths, width):
    tokens = torch.randint(1, 7, (len(lengths), 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return tokens[:, :width] * mask, mask


def test_padded_positions_count_for_nothing(device):
    parts = {"embed": nn.Embedding(7, 3), "mix": nn.Linear(3, 2), "norm": nn.LayerNorm(3)}
    parts |= {"conv": nn.Conv1d(2, 3, 3, padding=1), "head": nn.Linear(3, 3)}
    model, lengths = seeded(Net(masked_tagger, **parts)).to(device), [3, 6, 2, 5, 5]
    (tokens, mask), y = padded(lengths, 9), torch.arange(5) % 3
    laplace = fit(model, [((tokens, mask), y)])
    assert_factors(laplace, model, (tokens, mask), "classification", real=mask)
    assert_one_gaussian(laplace, model, (tokens, mask))
    bare = [
        ((tokens[i : i + 1, :n], mask[i : i + 1, :n]), y[i : i + 1]) for i, n in enumerate(lengths)
    ]
    for data in bare, [(padded(lengths, 12), y)]:
        assert_matches(fit(model, data).precision(), laplace.precision())


@pytest.mark.parametrize("kind", ["bert", "gpt2", "lora"])
def test_padding_and_batch_size_change_nothing_in_transformers(kind, device):
    import peft
    import transformers

    sizes = {"vocab_size": 7, "hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 12, "pad_token_id": 0, "num_labels": 3}
    if kind == "bert":
        config = transformers.BertConfig(**sizes, intermediate_size=5)
    else:
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    if kind == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        )
    model, lengths, y = seeded(model).to(device), [3, 6, 2, 5, 5], torch.arange(5) % 3

    def batch(rows, width):
        tokens, mask = (each[rows] for each in padded(lengths, width))
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": y[rows]}

    subnet = sl.select.Trainable()
    together = fit(model, [batch(slice(None), 9)], subnet=subnet)
    apart = fit(model, [batch([i], n) for i, n in enumerate(lengths)], subnet=subnet)
    assert len(kronecker_modules(together)) >= 4
    assert_matches(apart.precision(), together.precision(), 1e-6)
    x = {key: value for key, value in batch(slice(2), 7).items() if key != "labels"}
    assert_one_gaussian(together, model, x, 1e-6)


def test_ignored_labels_and_split_directions_change_nothing(device):
    model = seeded(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))).to(device)
    x, y = normal(4, 6, 4), torch.arange(24).view(4, 6) % 3
    y[:, 4:], y[1] = -100, -100
    wanted = fit(model, [(x[[0, 2, 3], :4].flatten(0, 1), y[[0, 2, 3], :4].flatten())])
    for limit in 2**30, 1:
        assert_matches(fit(model, [(x, y)], memory_limit=limit).precision(), wanted.precision())


def test_an_ignored_example_does_not_change_how_the_others_count(device):
    """The pooling crops the last row and column."""
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    model, x, y = seeded(nn.Sequential(*layers)).to(device), normal(6, 1, 7, 7), torch.arange(6) % 3
    y[2] = -100
    assert_factors(fit(model, [(x, y)]), model, x[y >= 0], "classification")


@pytest.mark.parametrize(
    "pool",
    [
        lambda h, mask: nn.functional.adaptive_max_pool1d(h + (mask - 1) * 1e9, 1)[..., 0],
        lambda h, mask: (h + (mask - 1) * 1e9).amax(dim=2),
        lambda h, mask: (h * (h[:, :1] + (mask + 1e-45).log()).softmax(dim=2)).sum(dim=2),
    ],
    ids=["additive before pooling", "additive before a maximum", "in logarithms"],
)
def test_masks_that_are_added(pool, device):
    run = lambda self, x, mask: self.head(pool(self.conv(x), mask[:, None]))  # noqa: E731
    model = seeded(Net(run, conv=nn.Conv1d(2, 3, 1), head=nn.Linear(3, 3))).to(device)
    x, y, mask = normal(4, 2, 9), torch.arange(4) % 3, padded([3, 5, 2, 4], 9)[1].double()
    short, long = (fit(model, [((x[..., :n], mask[:, :n]), y)]) for n in (5, 9))
    assert_matches(long.precision(), short.precision())


def test_rounding_makes_no_position_count():
    """A causal attention's first query has one key, and so a cotangent of zero."""

    def run(self, x):
        heads = self.query(x)[:, None], x[:, None], x[:, None]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.head(mixed[:, 0].mean(dim=1))

    model = seeded(Net(run, query=nn.Linear(8, 8), head=nn.Linear(8, 3)), 0.3)
    x, y, real = normal(12, 3, 8), torch.arange(12) % 3, torch.arange(3).expand(12, 3) > 0
    laplace = fit(model.float(), [(x.float(), y)])
    assert_factors(laplace, model, x, "classification", real=real, tolerance=1e-4)


def test_each_use_of_a_shared_weight_adds_positions(device):
    def run(self, x):
        return self.head(self.layer(self.layer(x).tanh()).tanh() + self.layer(x.flip(1)))

    model = seeded(Net(run, layer=nn.Linear(4, 4), head=nn.Linear(4, 3))).to(device)
    laplace = fit(model, [(normal(5, 4), torch.arange(5) % 3)])
    assert_factors(laplace, model, normal(5, 4), "classification")


def test_the_cpu_shortcuts_change_no_factor():
    shrinking = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.AdaptiveAvgPool2d(3)
    tiny = nn.Conv2d(32, 32, 3, 2, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    model = seeded(nn.Sequential(*shrinking, *tiny, nn.Flatten(), nn.Linear(32, 3)), 0.1)
    x, y = normal(80, 3, 24, 24), torch.arange(80) % 3
    wanted = fit(model, [(x, y)]).predict(x[:4]).covariance
    with unwatched(), Operations() as operations:
        laplace = fit(model.float(), [(x.float(), y)])
    assert operations.named("addcmul")  # BatchNorm's shortcut
    images = [each.inputs[0] for each in operations.named("convolution")]
    channels = {batch.shape[1] for batch in images if len(batch) > 4}  # the guards take fewer
    assert channels == {3}, "the convolution on the tiny map runs as a matrix"
    assert_matches(laplace.predict(x.float()).covariance[:4], wanted, 1e-4)


def test_attention_projections_are_layers(device):
    def by_hand(self, x, mask):
        q, k, v = (t.unflatten(2, (2, 2)).transpose(1, 2) for t in self.inside(x).chunk(3, dim=2))
        weights = (q @ k.mT / 2**0.5).masked_fill(~mask[:, None, None], -torch.inf).softmax(dim=3)
        return self.outside((weights @ v).transpose(1, 2).flatten(2))[:, 0]

    def built_in(self, x, mask):
        return self.attention(x, x, x, key_padding_mask=~mask)[0][:, 0]

    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    twin = seeded(Net(by_hand, inside=nn.Linear(4, 12), outside=nn.Linear(4, 4))).to(device)
    model = seeded(Net(built_in, attention=attention)).to(device)
    x, y = (normal(4, 5, 4), padded([3, 5, 2, 4], 5)[1]), torch.arange(4)
    laplace = fit(model, [(x, y)])
    assert repr(laplace).count("×") == 2
    assert_matches(laplace.precision(), fit(twin, [(x, y)]).precision())
    assert_factors(fit(twin, [(x, y)]), twin, x, "classification", ["inside"], real=x[1])
    assert_one_gaussian(laplace, model, x)


@pytest.mark.parametrize("bias", [False, True])
def test_a_tied_embedding_keeps_the_trace_of_its_two_uses(bias, device):
    def run(self, tokens):
        return self.head(self.embed(tokens).cumsum(1).tanh())

    def make():
        return seeded(Net(run, embed=nn.Embedding(7, 3), head=nn.Linear(3, 7, bias=bias))).to(
            device
        )

    tied, untied, tokens = make(), make(), padded([5] * 4, 5)[0]
    tied.head.weight, untied.head.weight.data = tied.embed.weight, untied.embed.weight.data.clone()
    laplace, apart = (fit(model, [(tokens, tokens.flip(1))]) for model in (tied, untied))
    assert repr(laplace).count("×") == 1
    assert_matches(curvature_of(laplace).trace(), curvature_of(apart).trace())
    assert_one_gaussian(laplace, tied, tokens)


def test_other_weights_get_an_exact_block_if_it_fits_and_else_a_diagonal(device):
    def run(self, x):
        return self.head(self.norm(self.first(x)) + self.table.view(-1, 4).sin().mean(0))

    parts = {"first": nn.Linear(3, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 3)}
    model = seeded(Net(run, table=nn.Parameter(torch.ones(1100)), **parts)).to(device)
    indices, x = [*range(1100), 1101, 1105, 1113, *range(1116, 1139)], normal(6, 3)
    laplace = fit(model, [(x, torch.arange(6) % 3)], subnet=indices)
    exact = oracle.ggn(*oracle.jacobian(model, x, indices), "classification")
    wanted = torch.block_diag(
        exact[:1100, :1100].diagonal().diag(),
        exact[1100:1103, 1100:1103],
        exact[1103:1111, 1103:1111],
    )
    assert_matches(curvature_of(laplace)[:1111, :1111], wanted)
    assert [" ".join(line.split()) for line in repr(laplace).splitlines()[1:]] == [
        "table diagonal block of 1,100",
        "first.weight, bias exact block of 3",
        "norm.weight, bias exact block of 8",
        "head.weight, bias Kronecker 3 × 5",
    ]
    assert_one_gaussian(laplace, model, x)


# Hooks on modules cannot see what these do: they call a layer by another way than its own forward,
# use its weight twice or not at all, or give no gradient to some positions.
BEYOND_HOOKS = """
    embedding_padding_row conv_transpose_with_output_size layer_called_by_keyword bare_parameters
    weight_shared_by_two_modules embedding_tied_to_head one_call_discarded_and_one_detached pruned
    functional_linear_on_a_module_weight weight_used_inside_and_outside_its_module weight_norm_hook
    parameter_also_in_a_plain_list linear_subclass_with_its_own_forward user_hook_changes_the_output
    forward_replaced_on_the_instance multihead_attention transformer_encoder_with_padding_mask
    non_reentrant_checkpoint quantised_weights_outside_the_selection torchscript_scripted peft_lora
    torchscript_traced bert_with_attention_mask gpt2_with_tied_head timm_vision_transformer
    torchvision_swin
""".split()  # noqa: SIM905


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_zoo(case, device):
    """Whatever form each tensor gets, all speaks of one Gaussian; plain layers match the oracle."""
    with case.build(device) as (model, x):
        sizes = {n: p.numel() for n, p in model.named_parameters() if not n.startswith(case.skip)}
        subnet = sl.select.Named(*[name for name, size in sizes.items() if size <= 150][-12:])
        f, tolerance = oracle.jacobian(model, x, [0])[1], 10 * case.tolerance
        laplace = fit(model, [(x, case.targets(f))], case.likelihood, subnet)
        assert_one_gaussian(laplace, model, x, tolerance)
        if case.name not in BEYOND_HOOKS and (names := kronecker_modules(laplace)):
            assert_factors(laplace, model, x, case.likelihood, names, tolerance=tolerance)


@pytest.mark.parametrize("vectors", [512, 1542], ids=["short sets", "long sets"])
def test_a_wide_factor_is_summed_in_panels(vectors):
    x, factor = normal(vectors, 300), WholeFactor(1, 300, 300, torch.device("cpu"))
    factor.add(x.float().view(1, 2, -1, 300))
    assert_matches(factor.values[0].tril(), (x.T @ x).tril(), 1e-5)
