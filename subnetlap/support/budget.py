"""Every share of `memory_limit`, and which of them are held at the same time."""

from dataclasses import dataclass

# The most that one call's shares may add up to. Few calls fill all of theirs at once.
MOST_HELD = 1.5


@dataclass(frozen=True)
class Share:
    """A fraction of the memory limit that is set aside for one purpose."""

    fraction: float

    def of(self, memory_limit: int) -> int:
        """The share's size in bytes."""
        return int(self.fraction * memory_limit)


# Reading data
INPUT_GROUP = Share(1 / 128)  # examples of one shape, as they come from the loader
REPLAY = Share(1 / 4)  # data that is read once and needed again
SAMPLE = Share(1 / 16)  # a bounded sample of examples, or of their scores

# Computing rows
CHUNK = Share(0.6)  # one pass through the model, with its rows and what is made of them
WEIGHT_COPIES = Share(1 / 8)  # held by an engine
WHOLE_BATCH_PIECE = Share(0.2)  # the rows of a batch that cannot be cut, in place of a chunk
WHOLE_BATCH_RECORDING = Share(1 / 2)

# Selecting
SELECTOR_SCORES = Share(3 / 4)
SELECTOR_ROWS = Share(1 / 3)
SELECTOR_PIVOTS = Share(1 / 2)

# Drawing weights
KEPT_DRAWS = Share(1 / 2)  # that serve every example, and the next call
DRAW_BLOCK = Share(1 / 5)  # of draws that are made again when they are needed
MAKING_DRAWS = Share(1 / 5)
DRAWN_PASS = Share(0.3)  # one pass along draws, in place of a chunk
DRAWN_SUMS = Share(1 / 5)  # over the draws, for the examples that share a block
SAMPLED_SUMS = Share(1 / 6)  # the same for the links "sampled" and "network"
SAMPLED_OUTPUTS = Share(1 / 2)  # of one chunk under a block of samples
DRAWS_IN_FLOAT64 = Share(1 / 12)

# Tuning and calibrating
RIDGE_SWEEP = Share(1 / 4)  # one example's covariances under several priors
TUNING_RECORDS = Share(0.4)
TUNING_GRAPH = Share(0.4)  # of the records whose gradient is being taken
DRAWN_RECORDS = Share(1 / 5)
CALIBRATION_SAMPLE = Share(1 / 4)
RANKED_SAMPLE = Share(1 / 32)  # the positions that a vocabulary's link is tuned on
RIVAL_SAMPLE = Share(1 / 8)  # the logits that temperature scaling is fitted on

# Attributing
VECTORS = Share(1 / 2)  # a user's, while they are multiplied in float64
HELD_GRADIENTS = Share(1 / 4)  # of queries, and as much again for the examples

# Choosing what to label
CANDIDATE_ROWS = Share(1 / 8)  # and as much again for those that they are multiplied with
CANDIDATE_COVARIANCES = Share(1 / 4)

_PASS = (INPUT_GROUP, CHUNK, WEIGHT_COPIES)
_DRAWN_PASS = (INPUT_GROUP, KEPT_DRAWS, DRAW_BLOCK, DRAWN_PASS, DRAWN_SUMS)

HELD_TOGETHER: dict[str, tuple[Share, ...]] = {
    "fit": (*_PASS, REPLAY),
    "fit on graphs": (INPUT_GROUP, WHOLE_BATCH_RECORDING, WHOLE_BATCH_PIECE, REPLAY),
    "score weights": (*_PASS, SAMPLE, SELECTOR_ROWS),
    "rank weights": (SAMPLE, SELECTOR_SCORES, SELECTOR_ROWS),
    "pivot": (SAMPLE, SELECTOR_ROWS, SELECTOR_PIVOTS),
    "sample": (*_PASS, DRAW_BLOCK, MAKING_DRAWS, SAMPLED_SUMS, DRAWS_IN_FLOAT64),
    "read samples": (INPUT_GROUP, DRAW_BLOCK, SAMPLED_OUTPUTS, SAMPLED_SUMS),
    "tune": (*_PASS, REPLAY, SAMPLE, RIDGE_SWEEP),
    "record for tuning": (*_PASS, REPLAY, SAMPLE, TUNING_RECORDS),
    "tune on records": (REPLAY, SAMPLE, TUNING_RECORDS, TUNING_GRAPH),
    "tune from draws": (*_DRAWN_PASS, SAMPLE, DRAWN_RECORDS),
    "calibrate": (*_PASS, REPLAY, CALIBRATION_SAMPLE, CALIBRATION_SAMPLE),
    "fit the rival": (REPLAY, CALIBRATION_SAMPLE, CALIBRATION_SAMPLE, RIVAL_SAMPLE),
    "calibrate from draws": (*_DRAWN_PASS, SAMPLE, SAMPLE, RANKED_SAMPLE, RANKED_SAMPLE),
    "evaluate": (*_PASS, REPLAY, SAMPLE, SAMPLE, SAMPLE),
    "choose": (*_PASS, REPLAY, CANDIDATE_ROWS, CANDIDATE_ROWS, CANDIDATE_COVARIANCES),
    "adapt": (*_PASS, CALIBRATION_SAMPLE, CALIBRATION_SAMPLE),
    "multiply vectors": (VECTORS,),
    "influence": (*_PASS, INPUT_GROUP, REPLAY, HELD_GRADIENTS, HELD_GRADIENTS),
}
