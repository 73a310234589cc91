"""Second implementations that are quicker or smaller on a CPU, with the same values up to rounding.

convolutions  a convolution on a tiny map as one matrix
wide_linear   a wide Linear layer, whose backward pass skips the positions with no cotangent
few_classes   reductions over a few classes at many positions
products      matrix products through oneDNN
pages         tables of zeros that take memory only where they are written to

Each asks `tuning_applies` first, and so do the sizes of chunks that are set to suit a CPU's cache.
"""

import torch


def tuning_applies(device: torch.device) -> bool:
    """Whether work on this device is tuned for a CPU.

    This is the one switch. Call it as `cpu.tuning_applies`, so that a test can replace it.
    """
    return device.type == "cpu"
