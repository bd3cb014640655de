"""The two ways in which a frozen policy is refined: correct its chunk, or choose among several."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy, Wrapper
from robopolicy.policy.encoders.estimator import Estimator
from robopolicy.policy.layers import mlp
from robopolicy.recipes import Count, Rate, doc


class ResidualConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: Annotated[Count, doc("Units in each hidden layer.")] = 256
    depth: Annotated[Count, doc("Hidden layers.")] = 2
    reach: Annotated[Rate, doc("Largest correction, in spreads of the demonstrated motion over one chunk.")] = 2.0


class Residual(Wrapper):
    """Adds an offset and a ramp to each action value of the base's chunk. Untrained, it adds exactly nothing.

    A policy cloned from few demonstrations sees too coarsely to be corrected from its own features. So a residual on
    a camera policy has its own small estimator, which guesses the scene's state from the same cameras and joints.
    """

    kind = "residual"
    shapes: Tensor  # (2, H): the offset, and a ramp that is complete at the last executed step

    def __init__(self, base: SteerablePolicy, config: ResidualConfig, estimate_size: int) -> None:
        super().__init__(base)
        self.config, self.arguments, self._reach = config, {"estimate_size": estimate_size}, config.reach
        self.estimator = Estimator(self.spec, self.normalizer.state_size, estimate_size) if self.spec.cameras else None
        self.feature_size += estimate_size if self.estimator else 0
        self.correction_size = 2 * len(self.spec.action)
        self.actor = mlp(self.input_size, config.width, config.depth, self.correction_size)
        ramp = (torch.arange(1, self.timing.horizon + 1) / self.timing.execute).clamp(max=1)
        self.register_buffer("shapes", torch.stack([torch.full_like(ramp, _OFFSET_SHARE), ramp]), persistent=False)

    def encode(self, state: Tensor, images: dict[str, Tensor]) -> Tensor:
        features = self.base.encode(state, images)
        if self.estimator is None:
            return features
        return torch.cat([features, self.estimator(self.normalizer.state_features(state), images)], dim=1)

    def propose(self, features: Tensor, noise: Tensor) -> Tensor:
        return self.base.decode(features[:, : self.base.feature_size], noise)

    def improve(self, features: Tensor, proposals: Tensor) -> Tensor:
        return self.corrected(proposals, self.correction(features, proposals))

    def correction(self, features: Tensor, chunks: Tensor) -> Tensor:
        """(B, correction_size), before it is bounded."""
        return self.actor(self.inputs(features, chunks)).float()  # type: ignore[no-any-return]

    def corrected(self, chunks: Tensor, corrections: Tensor) -> Tensor:
        """Correct the first K <= H steps of chunks (B, K, A). The bound keeps them near what was demonstrated."""
        steps, scale = chunks.shape[1], self.normalizer.chunk.scale
        bounded = self._reach * torch.tanh(corrections / self._reach).view(chunks.shape[0], 2, 1, -1)
        return chunks + (bounded * self.shapes[:, :steps, None]).sum(1) * (
            scale[self.timing.execute - 1] / scale[:steps]
        )


_OFFSET_SHARE = 0.25  # an offset acts at once, as a jump, so it is kept smaller than the ramp


class BestOfNConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: Annotated[Count, doc("Units in each hidden layer.")] = 256
    depth: Annotated[Count, doc("Hidden layers.")] = 2
    candidates: Annotated[Count, doc("Chunks sampled at each decision.")] = 8
    critics: Annotated[Count, doc("Critics whose scores are averaged.")] = 2


class BestOfN(Wrapper):
    """Executes the candidate that its critics score highest.

    The first candidate is the base's own choice, and untrained critics score all alike, so it starts as the base.
    """

    kind = "best-of-n"
    frequencies: Tensor

    def __init__(self, base: SteerablePolicy, config: BestOfNConfig) -> None:
        super().__init__(base)
        self.config = config
        self.noise_shape, self.temperature = (config.candidates, *base.noise_shape), 1.0
        self.register_buffer("frequencies", torch.tensor(_FREQUENCIES), persistent=False)
        state_size, targets = self.normalizer.state_size, (self.timing.execute + 1) // 2 * len(self.spec.action)
        inputs = self.input_size + targets + 2 * len(_FREQUENCIES) * (state_size + targets)
        self.critics = nn.ModuleList(
            mlp(inputs, config.width, config.depth, 1 + state_size) for _ in range(config.critics)
        )

    def propose(self, features: Tensor, noise: Tensor) -> Tensor:
        """Normalised chunks (B, N, H, A)."""
        count = noise.shape[1]
        noise = torch.cat([self.base.temperature * noise[:, :1], noise[:, 1:]], dim=1)
        chunks = self.base.decode(features[:, None].expand(-1, count, -1).flatten(0, 1), noise.flatten(0, 1))
        return chunks.view(-1, count, *chunks.shape[1:])

    def improve(self, features: Tensor, proposals: Tensor) -> Tensor:
        best = self.judge(self.critics, features, proposals)[..., 0].mean(-1).argmax(1)
        return proposals.gather(1, best.view(-1, 1, 1, 1).expand(-1, 1, *proposals.shape[2:]))[:, 0]

    def judge(self, critics: nn.ModuleList, features: Tensor, chunks: Tensor) -> Tensor:
        """For chunks (B, M, K, A), each critic's outputs (B, M, critics, 1 + state_size).

        The first is the logit of the discounted chance of success. The rest foresee the change in the state.
        """
        steps, repeated = self.timing.execute, features[:, None].expand(-1, chunks.shape[1], -1)
        targets = self.normalizer.targets(chunks[:, :, :steps], features)[:, :, (steps - 1) % 2 :: 2].flatten(2)
        # Candidates differ by a fiftieth of the workspace, which a plain network is very slow to tell apart.
        places = torch.cat([repeated[..., : self.normalizer.state_size], targets], dim=2)
        phases = (places[..., None] * self.frequencies).flatten(2)
        inputs = torch.cat([self.inputs(repeated, chunks), targets, phases.sin() / 2, phases.cos() / 2], dim=2)
        return torch.stack([critic(inputs) for critic in critics], dim=2).float()


_FREQUENCIES = (3.0, 9.0, 27.0)  # radians for each spread of the state
