"""Every score by name. A score stays here for as long as a file may name it."""

from .activations import ActivationProfile, LayerDistances, Neighbours
from .base import Score
from .layers import AllLayerInputs, LastLayerInputs
from .profile import LayerProfile, VarianceProfile
from .variance import VarianceRatio

SCORES: dict[str, type[Score]] = {
    LayerProfile.name: LayerProfile,
    VarianceProfile.name: VarianceProfile,
    VarianceRatio.name: VarianceRatio,
    LastLayerInputs.name: LastLayerInputs,
    AllLayerInputs.name: AllLayerInputs,
    ActivationProfile.name: ActivationProfile,
    Neighbours.name: Neighbours,
    LayerDistances.name: LayerDistances,
}

# The scores of a file that names none, by their number.
UNNAMED_SCORES = {
    2: ["variance_profile", "variance_ratio"],
    4: ["layer_profile", "variance_ratio", "last_layer_inputs", "all_layer_inputs"],
}
