"""A structure that the package does not have, written as a contributor would: a block a tensor."""

from functools import cached_property

import torch

from subnetlap.structures.base import Covariance
from subnetlap.structures.summed import Summed


class ByTensor(Summed):
    name = "by_tensor"

    def __init__(self, parts, device):
        super().__init__(parts, device)
        self.lengths = [part.count**2 for part in parts]
        self.values = torch.zeros(sum(self.lengths), dtype=torch.float64, device=device)

    def blocks(self):
        """Each tensor's columns in the subnet, and a view of its block."""
        numbers = torch.arange(self.size, device=self.device)
        for part, values in zip(self.parts, self.values.split(self.lengths), strict=True):
            yield numbers[part.to(self.device).columns], values.view(part.count, part.count)

    def add(self, rows):
        matrix = rows.matrix64().flatten(0, 1)
        for columns, block in self.blocks():
            block += matrix[:, columns].T @ matrix[:, columns]

    def dense(self):
        matrix = self.values.new_zeros(self.size, self.size)
        for columns, block in self.blocks():
            matrix[columns[:, None], columns] = block
        return matrix

    def covariance(self, scale, prior):
        return ByTensorCovariance(self, scale, prior)


class ByTensorCovariance(Covariance):
    @cached_property
    def spectra(self):
        deviations = self.deviations.expand(self.curvature.size)
        return [
            (columns, *torch.linalg.eigh(block * deviations[columns] * deviations[columns, None]))
            for columns, block in self.curvature.blocks()
        ]

    def power(self, vectors, exponent):
        """The vectors times a power of W^½ Ω W^½."""
        result = torch.zeros_like(vectors)
        for columns, values, axes in self.spectra:
            factors = (self.scale * values + self.level) ** exponent
            result[:, columns] = (vectors[:, columns] @ axes * factors) @ axes.T
        return result

    def _matmul(self, vectors):
        return self.power(vectors * self.deviations, -1) * self.deviations

    def _precision_matmul(self, vectors):
        return self.power(vectors / self.deviations, 1) / self.deviations

    def _root_matmul(self, vectors):
        return self.power(vectors, -0.5) * self.deviations

    def eigenvalues(self):
        values = torch.cat([values for _, values, _ in self.spectra]).clamp(min=0)
        return values, torch.ones_like(values)
