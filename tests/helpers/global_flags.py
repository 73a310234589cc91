"""Torch's process-wide settings, which no call may leave changed."""

import torch

BACKENDS_BY_DEVICE = {
    "cuda": (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn),
    "cpu": (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn),
}
BACKENDS = BACKENDS_BY_DEVICE["cuda"] + BACKENDS_BY_DEVICE["cpu"]
PATIENCE = 30  # seconds, only ever spent when a test fails


def global_flags():
    return [backend.fp32_precision for backend in BACKENDS], torch.backends.cudnn.enabled
