"""Soft actor-critic's exploration: a Gaussian squashed by tanh, and a temperature that holds its entropy."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.layers import log_normal
from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Rate, doc

Entropy = Annotated[float, msgspec.Meta(ge=-10, lt=math.log(2)), doc("The entropy to hold, for each value chosen.")]
Temperature = Annotated[Rate, doc("The weight of entropy at the start.")]

_PACE = 10.0  # The temperature may have to move by orders of magnitude, which no weight does.


class Softness(nn.Module):
    """Entropy is that of values from -1 to 1, before they are scaled, so that any bound can reach its target."""

    def __init__(self, entropy: float, temperature: float) -> None:
        super().__init__()
        self._entropy = entropy
        self._first_log_spread = entropy - math.log(2 * math.pi * math.e) / 2  # which has about that entropy
        self.level = nn.Parameter(torch.tensor(math.log(temperature) / _PACE))

    @property
    def temperature(self) -> Tensor:
        return (_PACE * self.level.detach()).exp()

    def draw(self, outputs: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """From an actor's means and log spreads, choices u and the log-density of each row of tanh(u / scale)."""
        mean, log_spread = outputs.chunk(2, dim=-1)
        log_spread, noise = (log_spread + self._first_log_spread).clamp(-10, 2), torch.randn_like(mean)
        drawn = mean / scale + log_spread.exp() * noise
        log_slope = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))  # of tanh
        return scale * drawn, (log_normal(noise, 1) - log_spread - log_slope).sum(-1)

    def losses(self, scores: Tensor, log_density: Tensor, size: int) -> Tensors:
        """For choices of `size` values that the critics gave these scores."""
        entropy = -log_density.detach().mean() / size
        return {
            "actor_loss": (self.temperature * log_density - scores).mean(),
            "temperature_loss": self.level * (entropy - self._entropy),
            "entropy": entropy,
            "temperature": self.temperature,
        }
