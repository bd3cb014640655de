"""BESO (arXiv 2304.02532): a preconditioned denoiser, a few DDIM steps, and classifier-free guidance towards a goal.

The goal here is the instruction, where the paper's is a future observation. Without one there is no guidance.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Head
from robopolicy.policy.stages import Tensors

SPREAD = 0.5  # of the data, which normalised chunks are scaled to
_LEAST_NOISE, _MOST_NOISE = 0.005, 1.0
_LOGISTIC_SCALE = 0.5  # of the logarithm of the noise levels in training, around that of SPREAD
_GOAL_DROPOUT = 0.1


class BesoHead(Head):
    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        prepared = self.prepared_for(self._with_goal(encoded, draws.once.uniform(1) >= _GOAL_DROPOUT), draws)
        low, high = (1 / (1 + (SPREAD / end) ** (1 / _LOGISTIC_SCALE)) for end in (_LEAST_NOISE, _MOST_NOISE))
        sigma = SPREAD * (_LOGISTIC_SCALE * (low + (high - low) * draws.uniform(1, 1)).logit()).exp()
        clean = SPREAD * draws.tiled(chunks)
        error = self.denoise(prepared, clean + sigma * draws.normal(*self.chunk_shape), sigma) - clean
        return torch.mean(error.square() * (sigma**2 + SPREAD**2) / (sigma * SPREAD) ** 2, (1, 2))

    def forward(self, encoded: Tensors, noise: Tensor) -> Tensor:
        prepared, point = self.body.prepare(encoded), _MOST_NOISE * noise
        guided = self.goal.stop > self.goal.start and self.config.guidance != 1
        aimless = self.body.prepare(self._with_goal(encoded, torch.zeros_like(noise[:, 0, :1]))) if guided else None
        for sigma, lower in pairwise([*np.geomspace(_MOST_NOISE, _LEAST_NOISE, self.config.beso_steps).tolist(), 0]):
            level = torch.full_like(point[:, :1, :1], sigma)
            clean = self.denoise(prepared, point, level)
            if aimless:
                clean = clean + (self.config.guidance - 1) * (clean - self.denoise(aimless, point, level))
            point = clean + lower / sigma * (point - clean)
        return point / SPREAD

    def denoise(self, prepared: Tensors, point: Tensor, sigma: Tensor) -> Tensor:
        """The clean chunk behind `point`, whose noise has the spread `sigma` (B, 1, 1)."""
        spread = (sigma**2 + SPREAD**2).sqrt()
        time = (sigma[:, 0] / _MOST_NOISE).log() / math.log(_LEAST_NOISE / _MOST_NOISE)
        output: Tensor = self.body(prepared, point / spread, time)
        return (SPREAD / spread) ** 2 * point + sigma * SPREAD / spread * output

    def _with_goal(self, encoded: Tensors, kept: Tensor) -> Tensors:
        """Rows where `kept` (B, 1) is 0 lose their goal."""
        before, goal, after = encoded["features"].tensor_split([self.goal.start, self.goal.stop], dim=1)
        return encoded | {"features": torch.cat([before, goal * kept, after], dim=1)}
