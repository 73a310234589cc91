"""What `fit` takes when it is given no subnet: the weights, the structure and the curvature.

A small model is taken whole. Of a larger one, a classifier gets its last layer, whose variance
takes no backward pass. Any other gets as many whole layers as are affordable. The posterior is
exact where that is cheap, and has Kronecker factors elsewhere.

Tensors go by their positions in `model.parameters()`, and work is in multiply-adds for one example.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ..data.batches import Batch, check_finite
from ..errors import in_brief
from ..jacobians.differentiator import Differentiator
from ..likelihoods.links.classes import ClassLink
from ..posterior.few_examples import FEW_EXAMPLES
from ..posterior.linearisation import linearise
from ..posterior.placeholders import with_placeholders
from ..select.structural import trainable_positions
from ..structures.registry import STRUCTURES
from ..subnet import Subnet, is_plain_float, of_tensors
from .arguments import FitArguments
from .last_layers import LastLayers, find_last_layers, forward_work
from .layer_costs import ModelCosts, measure_costs
from .whole_layers import affordable, drawable, most_prediction_work

_EXACT_ORDER = 3000  # weights or rows, up to which an exact posterior is soon factorised
_MANY_DIRECTIONS = 20  # backward passes for one example's exact GGN
_MANY_OUTPUTS = 500  # at positions, where a backward pass for each is felt even in a small model
_CHEAP_GGN = 10**9  # work that a small model's exact GGN may take
_STORED_NUMBERS = 2**26  # in the rows that an exact posterior in data space keeps
# The work that an exact last layer may add: a share of the forward pass, or a small amount.
_SHARE_OF_FORWARD = 0.25
_UNFELT_WORK = 10**6
_TABLE_FOR_FEW = 10**7  # elements of its closed form, where the examples are few
_WHY_KRON = "Kronecker factors, as an exact posterior would cost too much"


@dataclass(frozen=True, eq=False)
class Choice:
    """What a fit will use, with the reasons for what the user left open, as phrases to print."""

    subnet: Subnet
    structure: str
    curvature: str
    reasons: tuple[str, ...]


def choose_defaults(arguments: FitArguments, batch: Batch, examples: float) -> Choice:
    """Choose from the data's first batch, and its number of `examples`, infinite if unknown.

    A curvature that was given stays. So does a structure, and then only the fit's cost counts.
    """
    check_finite(batch)
    job = _Job(arguments, batch, examples)
    if arguments.structure != "auto":
        is_by_layer = STRUCTURES[arguments.structure].by_layer
        return job.whole_layers() if is_by_layer else job.everything(arguments.structure)
    if len(job.candidates) <= _EXACT_ORDER and not job.has_many_positions:
        return job.everything("auto")
    if job.is_classifier and not job.needs_draws:
        last = job.last_layers
        if last.positions and not last.follows_adapters:
            return job.last_layer()
    return job.whole_layers()


class _Job:
    """A model and its data, with each of the choices that can be made for them."""

    def __init__(self, arguments: FitArguments, batch: Batch, examples: float) -> None:
        self.arguments = arguments
        self.batch = batch
        self.examples = examples
        self.model = arguments.call.model
        self.weights = list(self.model.parameters())
        floats = [at for at, weight in enumerate(self.weights) if is_plain_float(weight)]
        trainable = [at for at in trainable_positions(self.model) if at in floats]
        self.wanted = set(trainable or floats)
        self.candidates = of_tensors(self.model, trainable or floats or range(len(self.weights)))
        noun = "trainable weights" if 0 < len(trainable) < len(floats) else "weights"
        self.all_named = f"{len(self.candidates):,} {noun}"

        limit = arguments.stream.memory_limit
        subnet = of_tensors(self.model, floats)
        self._whole = Differentiator(arguments.call, subnet, "auto", limit, by_layer=True)
        with self._whole.open() as session:
            spec = arguments.spec
            if batch.targets is None:
                shape = session.output_shape(batch)
                batch, spec = with_placeholders(batch, spec, session.sandbox, shape)
            group = linearise(session, spec, batch)
        layout = group.layout
        likelihoods = [view.likelihood for view in group.likelihood.views()] or [group.likelihood]
        if arguments.call.output.pairs:
            likelihoods = [group.likelihood]
        self.is_classifier = all(isinstance(each.link, ClassLink) for each in likelihoods)
        self.needs_draws = group.likelihood.link.needs_draws(layout)
        self.outputs = math.prod(layout.shape)
        is_long = len(layout.shape) > 1 and self.outputs > _MANY_OUTPUTS
        self.has_many_positions = is_long and not self.needs_draws
        self.ggn_directions = layout.positions * group.likelihood.rank(layout.width)

    @cached_property
    def last_layers(self) -> LastLayers:
        """The last layer of each head, among the wanted tensors."""
        return find_last_layers(self.arguments.call, self.batch, self.wanted)

    def everything(self, structure: str) -> Choice:
        """All the candidates, in this structure."""
        why = "no subnet was given"
        if structure == "auto":
            why = f"that is exact, and cheap up to {_EXACT_ORDER:,}"
        curvature, reasons = self._curvature()
        summary = f"all {self.all_named}, as {why}"
        return Choice(self.candidates, structure, curvature, (summary, *reasons))

    def last_layer(self) -> Choice:
        """A classifier's last layer, or each head's."""
        last = self.last_layers
        subnet = of_tensors(self.model, sorted(last.positions))
        why = "a classifier's answer then takes one forward pass"
        if not last.has_closed_form:
            why = "no layer gives the outputs in closed form, and these are the cheapest to reach"
        names = list(dict.fromkeys(name.rpartition(".")[0] or name for name in subnet.counts))
        listed = in_brief(names)
        noun = "layer" if len(names) == 1 else "layers"
        summary = (
            f"the last {noun} {listed}, with {len(subnet):,} of the {self.all_named}, as {why}"
        )

        curvature, reasons = self._curvature()
        if curvature == "ggn" and self._is_exact_cheap(len(subnet)):
            exact = "an exact posterior, which is cheap"
            return Choice(subnet, "auto", curvature, (summary, exact))
        return Choice(subnet, "kron", curvature, (summary, _WHY_KRON, *reasons))

    def whole_layers(self) -> Choice:
        """As many layers as are affordable, from the output back."""
        with self._whole.open() as session:
            costs = measure_costs(session, self.batch)
        is_open = self.arguments.structure == "auto"
        structure = "kron" if is_open else self.arguments.structure
        if not self.wanted & costs.positions:
            return self.everything(structure)

        curvature, reasons = self._curvature()
        taken, limits = self._affordable(costs, curvature)
        subnet = of_tensors(self.model, sorted(taken))
        summary = f"whole layers with {len(subnet):,} of the {self.all_named}"
        if not is_open:
            return Choice(subnet, structure, curvature, (summary, *limits, *reasons))
        why_exact = self._why_exact(costs, taken, curvature)
        if why_exact:
            exact = f"an exact posterior, as {why_exact}"
            return Choice(subnet, "auto", self.arguments.spec.kind, (summary, *limits, exact))
        return Choice(subnet, structure, curvature, (summary, *limits, _WHY_KRON, *reasons))

    def _is_exact_cheap(self, size: int) -> bool:
        """Whether a last layer of `size` weights can be taken exactly."""
        order = min(size, self.examples * self.ggn_directions)
        if order > _EXACT_ORDER:
            return False
        if self.examples <= FEW_EXAMPLES and size * order <= _TABLE_FOR_FEW:
            return True
        work = self.outputs * size * order  # at most, to add an example or to predict one
        if work <= _UNFELT_WORK:
            return True
        return work <= _SHARE_OF_FORWARD * forward_work(self.arguments.call, self.batch)

    def _affordable(self, costs: ModelCosts, curvature: str) -> tuple[set[int], list[str]]:
        wanted = self.wanted
        reasons: list[str] = []
        if self.needs_draws:
            wanted, reasons = drawable(costs.layers, wanted)
        # Draws do not take a pass for each output, and adapters are the user's own choice.
        is_by_fit = self.arguments.structure != "auto" or self.needs_draws
        is_by_fit = is_by_fit or self.last_layers.follows_adapters
        outputs = 0 if is_by_fit else self.outputs
        directions = self._directions(curvature)
        taken, limits = affordable(costs, wanted, self.weights, directions, outputs)
        always = frozenset() if is_by_fit else self.last_layers.positions
        return {*taken, *always}, limits + reasons

    def _why_exact(self, costs: ModelCosts, taken: Collection[int], curvature: str) -> str:
        """Why these tensors can be taken exactly; or nothing, if they cannot."""
        if self.needs_draws or self.arguments.curvature == "mc":
            return ""
        directions = self._directions(self.arguments.spec.kind)
        if curvature != "mc" and sum(self.weights[at].numel() for at in taken) <= _EXACT_ORDER:
            return "the weights are few"
        rows = self.examples * directions
        row_size = sum(costs.row_sizes.get(at, self.weights[at].numel()) for at in taken)
        is_small = rows <= _EXACT_ORDER and rows * row_size <= _STORED_NUMBERS
        is_quick = self.outputs * rows * (rows + row_size) <= most_prediction_work(costs.forward)
        return "the examples are few" if is_small and is_quick else ""

    def _curvature(self) -> tuple[str, list[str]]:
        """The kind of curvature, and the reason for any estimate."""
        if self.arguments.curvature != "auto":
            return self.arguments.curvature, []
        exact = self.ggn_directions
        size = len(self.candidates)
        is_cheap = size <= _EXACT_ORDER and exact * _EXACT_ORDER * size <= _CHEAP_GGN
        if exact <= _MANY_DIRECTIONS or is_cheap:
            return "ggn", []
        why = f"the exact GGN would take {exact:,} backward passes for each example"
        return "mc", [f'curvature="mc", as {why}']

    def _directions(self, curvature: str) -> int:
        """The backward passes that a fit takes for each example."""
        by_kind = {"ggn": self.ggn_directions, "mc": self.arguments.spec.mc_samples, "ef": 1}
        return by_kind[curvature]
