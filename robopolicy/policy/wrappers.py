"""The two ways in which a frozen policy is refined: correct its chunk, or choose among several."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy, Wrapper
from robopolicy.policy.layers import mlp
from robopolicy.recipes import Count, Rate, doc


class ResidualConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: Annotated[Count, doc("Units in each hidden layer.")] = 256
    depth: Annotated[Count, doc("Hidden layers.")] = 2
    reach: Annotated[Rate, doc("Largest correction, in spreads of the demonstrated motion over one chunk.")] = 1.5


class Residual(Wrapper):
    """Adds an offset and a ramp to each action value of the base's chunk. Untrained, it adds exactly nothing."""

    kind = "residual"
    shapes: Tensor  # (2, H): the offset, and a ramp that is complete at the last executed step

    def __init__(self, base: SteerablePolicy, config: ResidualConfig) -> None:
        super().__init__(base)
        self.config, self._reach = config, config.reach
        self.correction_size = 2 * len(self.spec.action)
        self.actor = mlp(self.input_size, config.width, config.depth, self.correction_size)
        ramp = (torch.arange(1, self.timing.horizon + 1) / self.timing.execute).clamp(max=1)
        self.register_buffer("shapes", torch.stack([torch.full_like(ramp, _OFFSET_SHARE), ramp]), persistent=False)

    def decode(self, features: Tensor, noise: Tensor) -> Tensor:
        chunks = self.base.decode(features, noise)
        return self.corrected(chunks, self.actor(self.inputs(features, chunks)).float())

    def corrected(self, chunks: Tensor, corrections: Tensor) -> Tensor:
        """Apply corrections (B, correction_size). They are bounded, so the result stays near what was demonstrated."""
        bounded = self._reach * torch.tanh(corrections / self._reach).view(chunks.shape[0], 2, 1, -1)
        scale = self.normalizer.chunk.scale
        return chunks + (bounded * self.shapes[..., None]).sum(1) * (scale[self.timing.execute - 1] / scale)


_OFFSET_SHARE = 0.25  # an offset acts at once, as a jump, so it is kept smaller than the ramp


class BestOfNConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: Annotated[Count, doc("Units in each hidden layer.")] = 256
    depth: Annotated[Count, doc("Hidden layers.")] = 3
    candidates: Annotated[Count, doc("Chunks sampled at each decision.")] = 8
    critics: Annotated[Count, doc("Critics whose scores are averaged.")] = 2


class BestOfN(Wrapper):
    """Executes the candidate that its critics score highest.

    The first candidate is the base's own choice, and untrained critics score all alike, so it starts as the base.
    """

    kind = "best-of-n"

    def __init__(self, base: SteerablePolicy, config: BestOfNConfig) -> None:
        super().__init__(base)
        self.config = config
        self.noise_shape, self.temperature = (config.candidates, *base.noise_shape), 1.0
        self.critics = nn.ModuleList(mlp(self.input_size, config.width, config.depth, 1) for _ in range(config.critics))

    def decode(self, features: Tensor, noise: Tensor) -> Tensor:
        candidates = self.candidates(features, noise)
        return pick(candidates, self.best(features, candidates))

    def candidates(self, features: Tensor, noise: Tensor) -> Tensor:
        """Normalised chunks (B, N, H, A)."""
        count = noise.shape[1]
        noise = torch.cat([self.base.temperature * noise[:, :1], noise[:, 1:]], dim=1)
        chunks = self.base.decode(features[:, None].expand(-1, count, -1).flatten(0, 1), noise.flatten(0, 1))
        return chunks.view(-1, count, *chunks.shape[1:])

    def best(self, features: Tensor, candidates: Tensor) -> Tensor:
        """The index (B,) of each row's best candidate."""
        inputs = self.inputs(features[:, None].expand(-1, candidates.shape[1], -1), candidates)
        return scores(self.critics, inputs).mean(-1).argmax(1)


def scores(critics: nn.ModuleList, inputs: Tensor) -> Tensor:
    """Each critic's logit (..., critics) of the discounted chance of success."""
    return torch.cat([critic(inputs) for critic in critics], dim=-1).float()


def pick(candidates: Tensor, index: Tensor) -> Tensor:
    """From (B, N, K, A), the chunk (B, K, A) at each row's index."""
    return candidates.gather(1, index.view(-1, 1, 1, 1).expand(-1, 1, *candidates.shape[2:]))[:, 0]
