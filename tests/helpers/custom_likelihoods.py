"""Likelihoods as a user would write them."""

import torch
import torch.nn.functional as F


class Huber:
    def log_prob(self, outputs, targets):
        return -F.huber_loss(outputs, targets, reduction="none")


class CorrelatedWithLowRank:
    """Only the sum of the outputs is observed."""

    def log_prob(self, outputs, targets):
        return -(outputs - targets).sum(dim=1).square() / 2

    def hessian_root(self, outputs, targets):
        return torch.ones_like(outputs).unsqueeze(1)


class Softmax:
    def log_prob(self, outputs, targets):
        return torch.distributions.Categorical(logits=outputs).log_prob(targets)
