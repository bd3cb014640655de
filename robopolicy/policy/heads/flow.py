"""Flow matching.

The network predicts the chunk itself, and the velocity follows as (chunk - x_t) / (1 - t). Predicting the velocity
would make it carry all of the noise through its layers, which costs a small network most of its accuracy.
"""

import torch
from torch import Tensor

from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Denoiser
from robopolicy.policy.stages import Tensors

_LEAST_REMAINING = 0.3  # caps the weight of times near 1, where the velocity's error would otherwise dominate


class FlowHead(Denoiser):
    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        """The squared error in the velocity at x_t = (1 - t) noise + t chunk."""
        prepared, target = self.prepared_for(encoded, draws), draws.tiled(chunks)
        noise, time = draws.normal(*self.chunk_shape), draws.uniform(1)
        guess: Tensor = self.body(prepared, torch.lerp(noise, target, time[..., None]), time)
        return ((guess - target).flatten(1) / (1 - time).clamp(min=_LEAST_REMAINING)).square().mean(1)

    @property
    def step_count(self) -> int:
        return self.config.flow_steps

    def step(self, prepared: Tensors, point: Tensor, number: int) -> Tensor:
        """One of equal Euler steps."""
        guess: Tensor = self.body(prepared, point, torch.full_like(point[:, 0, :1], number / self.step_count))
        return point + (guess - point) / (self.step_count - number)
