"""Actions as tokens: each value of a chunk, step by step, becomes the number of its bin."""

import torch
from torch import Tensor, nn

from robopolicy.policy.config import ClonedConfig

_FREQUENCIES = (1.0, 4.0, 16.0)
SLOT_SIZE = 2 + 2 * len(_FREQUENCIES)
_LEAST_SPREAD = 1e-4


class Bins(nn.Module):
    edges: Tensor  # (A, bins - 1)
    centres: Tensor  # (A, bins)
    frequencies: Tensor

    def __init__(self, config: ClonedConfig, action_size: int) -> None:
        super().__init__()
        self._adaptive = config.grid == "adaptive"
        self.register_buffer("edges", torch.zeros(action_size, config.bins - 1))
        self.register_buffer("centres", torch.zeros(action_size, config.bins))
        self.register_buffer("frequencies", torch.tensor(_FREQUENCIES), persistent=False)

    def fit(self, chunks: Tensor) -> None:
        """Uniform bins span the 1st to the 99th percentile, as OpenVLA's do.

        Adaptive ones are equally likely under a Gaussian fitted to the data and cut to its range, as SpatialVLA's are.
        """
        values, count = chunks.flatten(0, 1).T.double().sort().values, self.centres.shape[1]
        if self._adaptive:
            mean, spread = values.mean(1, keepdim=True), values.std(1, correction=0, keepdim=True).clamp(_LEAST_SPREAD)
            ends = torch.special.ndtr((values[:, [0, -1]] - mean) / spread)
            shares = torch.lerp(ends[:, :1], ends[:, 1:], torch.arange(1, 2 * count).to(values) / (2 * count))
            points = mean + spread * torch.special.ndtri(shares)
        else:
            tail = values.shape[1] // 100
            points = torch.lerp(
                values[:, [tail]], values[:, [-1 - tail]], torch.linspace(0, 1, 2 * count - 1).to(values)
            )
        self.centres.copy_(points[:, 0::2])
        self.edges.copy_(points[:, 1::2])

    def to_tokens(self, chunks: Tensor) -> Tensor:
        """(B, H, A) to (B, H * A)."""
        return torch.searchsorted(self.edges, chunks.flatten(0, 1).T.contiguous()).T.reshape(len(chunks), -1)

    def to_chunks(self, tokens: Tensor) -> Tensor:
        by_step = tokens.reshape(-1, len(self.centres))
        return self.centres.T.gather(0, by_step).view(len(tokens), -1, len(self.centres))

    def to_slots(self, tokens: Tensor, known: Tensor) -> Tensor:
        """(B, N, SLOT_SIZE), and zero where not `known`. Unlike in an embedding, neighbouring bins start alike."""
        values = self.to_chunks(tokens).view(*tokens.shape, 1)
        phases = values * self.frequencies
        return torch.cat([torch.ones_like(values), values, phases.sin(), phases.cos()], dim=2) * known[..., None]


def pick(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A token (...) from logits (..., bins), and its probability.

    Standard normal noise samples exactly, and zero noise takes the likeliest: bins are counted off from that one.
    """
    chances, order = logits.softmax(-1).sort(descending=True)
    share = torch.erf(noise.abs() / 2**0.5)[..., None]
    rank = (chances.cumsum(-1) < share).sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
    return order.gather(-1, rank)[..., 0], chances.gather(-1, rank)[..., 0]
