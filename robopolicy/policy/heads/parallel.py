"""OpenVLA-OFT's head (arXiv 2502.19645): an empty slot for each action value, one pass, and an L1 loss.

It is deterministic: where demonstrations go two ways, it learns their median. Each slot is narrowed to 32 values
before those of a step are joined, where the paper joins them whole.
"""

import math

import torch
from torch import Tensor, nn

from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Head, MakeBody
from robopolicy.policy.stages import Tensors

_SLOT_SIZE = 32
_BLOCKS = 2


class ParallelHead(Head):
    def build(self, make_body: MakeBody) -> None:
        action_size, width = self.chunk_shape[1], self.config.width
        self.noise_shape, self.body = (1,), make_body(math.prod(self.chunk_shape), 1, _SLOT_SIZE)
        self.first = nn.Sequential(nn.LayerNorm(action_size * _SLOT_SIZE), nn.Linear(action_size * _SLOT_SIZE, width))
        self.residuals = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU()) for _ in range(_BLOCKS)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, action_size))

    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        return (self.forward(encoded) - chunks).abs().mean((1, 2))

    def forward(self, encoded: Tensors, noise: Tensor | None = None) -> Tensor:
        features = encoded["features"]
        empty = torch.zeros(len(features), math.prod(self.chunk_shape), 1, device=features.device)
        slots = self.body(self.body.prepare(encoded), empty, empty[:, 0])
        hidden = self.first(slots.reshape(len(features), self.chunk_shape[0], -1)).relu()
        for block in self.residuals:
            hidden = hidden + block(hidden)
        return self.last(hidden).float()  # type: ignore[no-any-return]
