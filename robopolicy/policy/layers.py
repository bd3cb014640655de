"""Small networks that heads, wrappers and critics share."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(inputs: int, width: int, depth: int, outputs: int) -> nn.Sequential:
    """`depth` hidden layers, then an output layer that starts at exactly zero."""
    layers: list[nn.Module] = []
    for before, after in pairwise([inputs] + [width] * depth):
        layers += [nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()]
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


class Film(nn.Module):
    """Scales and shifts each channel by amounts that follow from a condition, the same at every place."""

    def __init__(self, condition_size: int, channels: int) -> None:
        super().__init__()
        self.amounts = nn.Linear(condition_size, 2 * channels)

    def forward(self, values: Tensor, condition: Tensor) -> Tensor:
        """(B, places, channels) and (B, condition_size)."""
        scale, shift = self.amounts(condition)[:, None].chunk(2, dim=2)
        return torch.addcmul(shift, values, 1 + scale)


class Standardizer(nn.Module):
    """Shifts and scales values to about zero mean and unit spread, by statistics that are set once and then frozen."""

    mean: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def fit(self, samples: Tensor, floor: Tensor | float) -> None:
        """`floor` is the least scale: without it, noise on a value that never varied would become huge."""
        self.mean.copy_(samples.mean(0))
        self.scale.copy_(samples.std(0, correction=0).clamp(min=floor))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).clamp(-10, 10)


class RunningStandardizer(Standardizer):
    """Takes its statistics from batches as they come, for as long as it is shown them."""

    sums: Tensor  # (3, size): of 1, the values and their squares

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("sums", torch.zeros(3, size, dtype=torch.float64))

    def observe(self, samples: Tensor) -> None:
        self.sums += torch.stack([samples.double().pow(power).sum(0) for power in range(3)])
        mean, mean_square = self.sums[1:] / self.sums[0]
        self.mean.copy_(mean)
        self.scale.copy_((mean_square - mean**2).clamp(min=1e-6).sqrt())
