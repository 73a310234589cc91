"""What has been learned about a model, kept from one call to the next."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import nn

from ...model.calling import ModelCall
from ...model.fingerprint import Fingerprint
from ...model.inventory import LatestInventory
from ...subnet import Subnet, TensorPart
from ...support.lock import locked
from ..guards.attribution import AttributionGuard
from ..guards.faults import Faults
from ..guards.independence import IndependenceGuard
from .assignment import PartsByEngine
from .profile import ForwardProfile
from .trials import EngineTrials


class Findings:
    """What the guards and trials found for one model, subnet and `engine`. It holds no data."""

    def __init__(self, call: ModelCall, subnet: Subnet, engine: str, by_layer: bool) -> None:
        self.call = call
        self.subnet = subnet
        self.engine = engine  # as the user asked
        self.by_layer = by_layer  # whole weights' rows come as `OuterProducts`
        self.inventory = LatestInventory()  # the last walk through the model
        self.attribution = AttributionGuard()
        self.independence = IndependenceGuard()
        self.trials = EngineTrials(self.attribution, forced=engine != "auto", by_layer=by_layer)
        self.profiles: dict[Any, ForwardProfile] = {}  # by `Batch.form`
        self.reached: set[int] = set()  # positions of the tensors that some output depended on
        self.last_operation = ""  # the name of the graph's last node that computes anything
        # The latest plan, by the tensors' names.
        self.engines: dict[str, str] = {}
        self.reasons: dict[str, str] = {}
        # The rules have trials of their own on batches that are taken whole.
        self.whole_faults: Faults = {}
        self.whole_passed: set[int] = set()
        self.whole_batches = 0
        self._tried_on: Fingerprint | None = None

    def note_engines(self, parts: Sequence[TensorPart], assigned: PartsByEngine) -> None:
        """Keep the engine that each of the parts was last given, in the parts' order."""
        engines = {part.name: engine for engine, members in assigned.items() for part in members}
        self.engines = {part.name: engines[part.name] for part in parts}

    def learn_from(self, other: "Findings") -> None:
        """Take over what holds for any subnet of the same model and weights."""
        self.independence = other.independence
        self.profiles = other.profiles

    def learn_from_all_outputs(self, whole: "Findings") -> None:
        """For one head: take over that all heads together were seen to keep examples apart.

        The next chunk is still checked, as a head with small values could hide among large ones.
        """
        branches = any(profile.branches for profile in whole.profiles.values())
        if whole.independence.has_seen_pair and not branches:
            self.independence = copy(whole.independence)
            self.independence.check_soon()

    def allow_for_new_weights(self, model: nn.Module) -> None:
        """Repeat any check that passed only because the old weights gave no gradient."""
        if not self.trials.unproven:
            return
        before = self._tried_on
        with locked():
            self._tried_on = Fingerprint.of(model)
        if before != self._tried_on:
            self.trials.repeat_unproven()
            if self.trials.shortcuts_work:
                self.trials.shortcuts_work = None
            self.independence.check_soon()
