"""Flow matching. Throughout this project, time 0 is noise and time 1 is data.

The network predicts the chunk itself, and the velocity follows as (chunk - x_t) / (1 - t). Predicting the velocity
would make it carry all of the noise through its layers, which costs a small network most of its accuracy.
"""

import math

import torch
from torch import Tensor, nn

_FREQUENCIES = 4
_LEAST_REMAINING = 0.3  # caps the weight of times near 1, where the velocity's error would otherwise dominate


class FlowHead(nn.Module):
    frequencies: Tensor

    def __init__(self, feature_size: int, chunk_shape: tuple[int, int], width: int, depth: int, steps: int) -> None:
        super().__init__()
        self._steps = steps
        chunk_size = math.prod(chunk_shape)
        self.condition = nn.Sequential(nn.Linear(feature_size, width), nn.SiLU(), nn.Linear(width, width))
        self.embed = nn.Linear(chunk_size + 2 * _FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width)) for _ in range(depth)
        )
        self.out = nn.Sequential(nn.SiLU(), nn.Linear(width, chunk_size))
        self.register_buffer("frequencies", torch.pi / 2 * 2.0 ** torch.arange(_FREQUENCIES), persistent=False)

    def loss(self, features: Tensor, chunks: Tensor, draws: int) -> Tensor:
        """Each sample's squared error (B,) in the velocity at x_t = (1 - t) noise + t chunk.

        Several `draws` of noise and time a sample steady the gradient without encoding the images again.
        """
        condition = self.condition(features).repeat(draws, 1)
        target = chunks.flatten(1).repeat(draws, 1)
        noise, time = torch.randn_like(target), torch.rand_like(target[:, :1])
        guess = self._denoise(condition, torch.lerp(noise, target, time), time)
        error = (guess - target) / (1 - time).clamp(min=_LEAST_REMAINING)
        return error.square().mean(1).view(draws, -1).mean(0)

    def forward(self, features: Tensor, noise: Tensor) -> Tensor:
        """Carry noise (B, H, A) to a chunk in equal Euler steps."""
        condition, point = self.condition(features), noise.flatten(1)
        for step in range(self._steps):
            time = torch.full_like(point[:, :1], step / self._steps)
            point = point + (self._denoise(condition, point, time) - point) / (self._steps - step)
        return point.view_as(noise)

    def _denoise(self, condition: Tensor, point: Tensor, time: Tensor) -> Tensor:
        phase = time * self.frequencies
        hidden = condition + self.embed(torch.cat([point, phase.sin(), phase.cos()], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.out(hidden).float()  # type: ignore[no-any-return]
