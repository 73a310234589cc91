"""Ordinary layers, where the trap is in the rule's own arithmetic."""

import torch
from torch import nn

from tests.helpers.zoo.case import ENGINES, Case, Net, case, head, inputs, mlp, with_head


def _layer(name, make, *shape):
    return Case(name, lambda: with_head(inputs(*shape), make()), engines=ENGINES, per_tensor=12)


def _padded(mode):
    def make():
        # The even kernel makes "same" pad one side more than the other.
        first = nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2), padding_mode=mode)
        second = nn.Conv2d(4, 2, 3, stride=2, padding=(2, 1), groups=2, padding_mode=mode)
        return with_head(inputs(2, 5, 6), first, nn.Tanh(), second)

    return Case(f"conv2d_padding_{mode}", make, engines=ENGINES, per_tensor=12)


def _norm(name, make, *shape):
    def build():
        before = nn.Linear(shape[-1], shape[-1])
        return with_head(inputs(*shape), before, make())

    return Case(name, build, engines=ENGINES)


VARIANTS = [
    _layer("conv1d_stride_dilation_groups", lambda: nn.Conv1d(4, 6, 3, 2, 1, 2, 2), 4, 10),
    _layer(
        "conv2d_stride_dilation_groups",
        lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
        *(4, 6, 5),
    ),
    _layer(
        "conv3d_stride_dilation_groups",
        lambda: nn.Conv3d(4, 2, (2, 3, 2), (1, 2, 1), (0, 1, 1), (2, 1, 1), groups=2),
        *(4, 4, 5, 3),
    ),
    _layer("conv2d_depthwise_no_bias", lambda: nn.Conv2d(3, 6, 3, groups=3, bias=False), 3, 4, 5),
    _layer(
        "conv_transpose1d_stride_dilation_groups",
        lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1, groups=2, dilation=2),
        *(4, 5),
    ),
    _layer(
        "conv_transpose2d_stride_dilation_groups",
        lambda: nn.ConvTranspose2d(4, 6, (2, 3), (2, 1), (0, 1), (1, 0), 2, dilation=(1, 2)),
        *(4, 3, 4),
    ),
    _layer(
        "conv_transpose3d_stride_dilation_groups",
        lambda: nn.ConvTranspose3d(2, 4, 2, (1, 2, 1), (1, 0, 0), groups=2, dilation=(2, 1, 1)),
        *(2, 3, 2, 2),
    ),
    *[_padded(mode) for mode in ("zeros", "reflect", "replicate", "circular")],
    _norm("batch_norm1d", lambda: nn.BatchNorm1d(5), 5),
    _norm("batch_norm2d", lambda: nn.BatchNorm2d(3), 3, 2, 5),
    _norm("layer_norm_over_two_axes", lambda: nn.LayerNorm((3, 5)), 2, 3, 5),
    _norm("group_norm", lambda: nn.GroupNorm(2, 6), 6, 5),
    _norm("rms_norm", lambda: nn.RMSNorm(5, eps=1e-3), 3, 5),
    _norm("instance_norm", lambda: nn.InstanceNorm1d(3, affine=True), 3, 5),
]


@case(engines=ENGINES)
def plain_mlp():
    return mlp(), inputs(5)


@case(engines=ENGINES)
def dropout_left_in_train_mode():
    return with_head(inputs(5), nn.Linear(5, 6), nn.Dropout(0.5))


@case(engines=ENGINES, likelihood="bernoulli")
def output_without_a_class_axis():
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1), nn.Flatten(0)), inputs(5)


@case(engines=ENGINES, likelihood="regression", per_tensor=2)
def image_output():
    """Ten selected weights and 144 outputs."""
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(3, 3, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(3, 1, 3, padding=1, bias=False),
    )
    return model, inputs(1, 12, 12)[:3]


@case(engines=("layerwise", "functional", "loop"), per_tensor=15)
def embedding_padding_row():
    """The whole table is selected. Forward mode gives the padding row a non-zero derivative."""
    tokens = torch.tensor([[0, 2, 2], [1, 1, 4], [3, 0, 1], [2, 4, 3]])
    return with_head(tokens, nn.Embedding(5, 3, padding_idx=2))


@case(per_tensor=15)
def embedding_with_sparse_gradients():
    tokens = torch.tensor([[0, 2, 2], [1, 1, 4], [3, 0, 1], [2, 4, 3]])
    return with_head(tokens, nn.Embedding(5, 3, sparse=True))


@case()
def conv_transpose_with_output_size():
    """The call's argument overrides the module's `output_padding`."""

    def run(self, x):
        return self.head(self.up(x, output_size=[8]).tanh().flatten(1))

    return Net(run, up=nn.ConvTranspose1d(2, 2, 3, stride=2), head=head(16)), inputs(2, 3)


@case()
def layer_called_by_keyword():
    def run(self, x):
        return self.head(input=self.layer(input=x).tanh())

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case(engines=ENGINES, dtype=torch.float32)
def view_after_wide_convolution():
    """`.view` fails if the activations are switched to channels-last."""

    def run(self, x):
        hidden = self.second(self.first(x).tanh()).tanh()
        return self.head(hidden.view(len(hidden), -1))

    first, second = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3)
    return Net(run, first=first, second=second, head=head(64 * 9)), inputs(3, 5, 5)


@case(engines=ENGINES)
def two_positional_inputs():
    def run(self, left, right):
        return self.head(self.left(left).tanh() * self.right(right))

    model = Net(run, left=nn.Linear(2, 5), right=nn.Linear(6, 5), head=head())
    return model, (inputs(2), inputs(6))
