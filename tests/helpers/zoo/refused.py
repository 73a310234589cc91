"""Models without a per-example Jacobian, or whose Jacobian autograd cannot give."""

from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers.zoo.case import Net, case, head, inputs, with_head
from tests.helpers.zoo.precision import quantised_net

NO_STATISTICS = r"(?i)running[ _]stat"
MIXES_EXAMPLES = r"(?i)\bmix|across the batch|other examples"
STAYS_RANDOM = r"(?i)dropout|random"
REENTRANT = r"(?i)reentrant"


@case(cause=NO_STATISTICS)
def batch_norm2d_without_running_statistics():
    norm = nn.BatchNorm2d(3, track_running_stats=False)
    return with_head(inputs(2, 3, 4), nn.Conv2d(2, 3, 2), norm)


@case(cause=NO_STATISTICS)
def batch_norm1d_without_running_statistics():
    """On a single example, torch raises an error of its own."""
    return with_head(inputs(5), nn.Linear(5, 5), nn.BatchNorm1d(5, track_running_stats=False))


@case(cause=MIXES_EXAMPLES)
def attention_across_the_batch():
    """`batch_first` was forgotten."""

    def run(self, x):
        return self.head(self.attention(x, x, x)[0].mean(1))

    return Net(run, attention=nn.MultiheadAttention(6, 2), head=head(6)), inputs(3, 6)


@case(cause=MIXES_EXAMPLES)
def causal_sum_across_the_batch():
    """The first example's output is the same alone as in the batch."""

    def run(self, x):
        return self.head(self.layer(x).cumsum(0).tanh())

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case(cause=STAYS_RANDOM)
def dropout_that_stays_on():
    def run(self, x):
        return self.head(F.dropout(self.layer(x).tanh(), 0.5))

    return Net(run, layer=nn.Linear(5, 32), head=head(32)), inputs(5)


@case(cause=REENTRANT)
def reentrant_checkpoint():
    def run(self, x):
        return self.head(checkpoint(self.block, self.first(x).tanh(), use_reentrant=True))

    return Net(run, first=nn.Linear(5, 5), block=nn.Linear(5, 5), head=head()), inputs(5)


@case(cause=REENTRANT)
def reentrant_checkpoint_on_the_input():
    """No input requires a gradient, so the block drops out of the graph as if it were unused."""

    def run(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=True).tanh())

    return Net(run, block=nn.Linear(5, 5), head=head()), inputs(5)


@case(cause=r"(?i)quanti[sz]ed")
def quantised_weights_in_the_selection():
    return quantised_net()
