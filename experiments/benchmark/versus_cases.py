"""The exact subnets on which both libraries run, each with laplace-torch's likeliest settings."""

from dataclasses import dataclass, replace
from itertools import product

from experiments.benchmark.floor import FORMATS
from experiments.benchmark.measure import Options
from experiments.benchmark.peer import Backend, Setting, settings
from experiments.benchmark.workloads import Network, Workload


@dataclass(frozen=True)
class Case:
    """One row. Its short lists hold the winners of a wider search on two cores, and runners-up."""

    title: str
    workload: Workload
    fitted: int  # Examples in our timed fit; laplace-torch's time per example needs fewer.
    predicted: int
    checked: int  # Examples on which the results are compared.
    peer_fit: tuple[Setting, ...]
    peer_predict: tuple[Setting, ...]
    batches: tuple[int, ...] = (1, 2)  # For `--all-settings`. On large models it stalls at 3.
    floor: tuple[tuple[int, str], ...] = ()  # Batch sizes and memory formats.
    monte_carlo: bool = False  # Whether to time `curvature="mc"` too.
    our_backend: bool = False  # Whether to time laplace-torch with `SubnetGGN` too.
    # With millions of ReLUs, float32 rounding switches a few, and moves the curvature by percents.
    compare_in_float64: bool = False

    def adapted(self, options: Options) -> "Case":
        """Return the case with tiny counts for a quick run, or with all settings for a search."""
        backends = {setting.backend for setting in self.peer_fit}
        if options.quick:
            tried = tuple(Setting(backend, 2) for backend in sorted(backends))
            floor = tuple((2, layout) for _, layout in self.floor[:1])
            case = replace(self, fitted=4, predicted=4, checked=2)
        elif options.exhaustive:
            backends |= {Backend.DEFAULT, Backend.BACKPACK}
            mkldnn = (True, False) if options.device == "cpu" else (True,)
            choices = product(sorted(backends), self.batches, mkldnn)
            tried = tuple(Setting(*choice) for choice in choices)
            floor = self.floor and tuple(product((32, 64, 128, 256, 512, 1024, 2048), FORMATS))
            case = self
        else:
            return self
        return replace(case, peer_fit=tried, peer_predict=tried, floor=floor)


_SINGLY = settings(Backend.DEFAULT, 1)
_SINGLY_WITHOUT_MKLDNN = settings(Backend.DEFAULT, 1, mkldnn=False)
_IN_PAIRS_WITHOUT_MKLDNN = settings(Backend.DEFAULT, 2, mkldnn=False)

CASES = {
    "lenet": Case(
        "LeNet-5 (62k weights), S = 1,000",
        Workload(Network.LENET, 1000),
        fitted=4096,
        predicted=1024,
        checked=16,
        peer_fit=settings(Backend.DEFAULT, 4) + settings(Backend.BACKPACK, 64, 128),
        peer_predict=settings(Backend.BACKPACK, 64, 128),
        batches=(2, 4, 8, 32, 64, 128, 256),
        floor=((256, "contiguous"), (512, "contiguous"), (256, "channels-last")),
    ),
    "mlp": Case(
        "MLP 784-512-512-10 (670k weights), S = 1,000",
        Workload(Network.MLP, 1000),
        fitted=4096,
        predicted=2048,
        checked=8,
        peer_fit=_SINGLY + settings(Backend.BACKPACK, 8, 12),
        peer_predict=settings(Backend.BACKPACK, 8, 12),
        batches=(1, 2, 4, 8, 12, 16, 64),
        floor=((512, "contiguous"), (2048, "contiguous")),
    ),
    "resnet": Case(
        "ResNet-18 (11M weights) at 28×28, S = 2,000",
        Workload(Network.RESNET18, 2000),
        fitted=2048,
        predicted=256,
        checked=2,
        peer_fit=_SINGLY + _SINGLY_WITHOUT_MKLDNN,
        peer_predict=_SINGLY + _IN_PAIRS_WITHOUT_MKLDNN,
        floor=((512, "channels-last"),),
        monte_carlo=True,
        our_backend=True,
    ),
    "resnet-224": Case(
        "ResNet-18 (11M weights) at 224×224, S = 2,000",
        Workload(Network.RESNET18, 2000, shape=(3, 224, 224)),
        fitted=32,
        predicted=16,
        checked=1,
        peer_fit=_SINGLY + _SINGLY_WITHOUT_MKLDNN,
        peer_predict=_SINGLY + _SINGLY_WITHOUT_MKLDNN,
        compare_in_float64=True,
    ),
    "distilbert": Case(
        "DistilBERT (67M weights, 32 tokens, 2 classes), S = 2,000",
        Workload(Network.DISTILBERT, 2000),
        fitted=64,
        predicted=32,
        checked=1,
        peer_fit=_SINGLY,
        peer_predict=_SINGLY,
    ),
    "last-block": Case(
        "ResNet-18 at 28×28, S = 2,000 inside the last block",
        Workload(Network.RESNET18, 2000, within="layer4.1."),
        fitted=1024,
        predicted=512,
        checked=2,
        peer_fit=_SINGLY + _IN_PAIRS_WITHOUT_MKLDNN,
        peer_predict=_SINGLY + _IN_PAIRS_WITHOUT_MKLDNN,
    ),
    "last-layer": Case(
        "ResNet-18 at 28×28, the whole last layer (S = 5,130)",
        Workload(Network.RESNET18, within="fc."),
        fitted=1024,
        predicted=512,
        checked=16,
        peer_fit=settings(Backend.DEFAULT, 256) + settings(Backend.LAST_LAYER, 512),
        peer_predict=settings(Backend.DEFAULT, 512) + settings(Backend.LAST_LAYER, 512),
        batches=(64, 128, 256, 512, 1024),
    ),
}
