"""The two ways in which a frozen policy is refined: correct its chunk, or choose among several."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy, Wrapper, repeated
from robopolicy.policy.encoders.estimator import Estimator
from robopolicy.policy.layers import mlp
from robopolicy.policy.stages import Stage, Tensors, camera_frames, run_stages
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
        sizes = self.normalizer.state_size, self.meaning, estimate_size
        self.estimator = Estimator(self.spec, *sizes) if self.spec.cameras else None
        self.feature_size += estimate_size if self.estimator else 0
        self.correction_size = 2 * len(self.spec.action)
        self.actor = mlp(self.joined_size, config.width, config.depth, self.correction_size)
        ramp = (torch.arange(1, self.timing.horizon + 1) / self.timing.execute).clamp(max=1)
        self.register_buffer("shapes", torch.stack([torch.full_like(ramp, _OFFSET_SHARE), ramp]), persistent=False)

    def encode(self, tensors: Tensors) -> Tensors:
        encoded = self.base.encode(tensors)
        if self.estimator is None:
            return encoded
        features = encoded["features"]
        return encoded | {"features": torch.cat([features, self.estimator(features, camera_frames(tensors))], dim=1)}

    def decoding_stages(self) -> list[Stage]:
        def improve(given: Tensors) -> Tensors:
            return {"chunks": self.corrected(given["chunks"], self.correction(given["features"], given["chunks"]))}

        return [*self.base.decoding_stages(), Stage("refinement", improve)]

    def correction(self, features: Tensor, chunks: Tensor) -> Tensor:
        """(B, correction_size), before it is bounded."""
        return self.actor(self.joined(features, chunks)).float()  # type: ignore[no-any-return]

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
        inputs = self.joined_size + targets + 2 * len(_FREQUENCIES) * (state_size + targets)
        self.critics = nn.ModuleList(
            mlp(inputs, config.width, config.depth, 1 + state_size) for _ in range(config.critics)
        )

    def decoding_stages(self) -> list[Stage]:
        def choose(given: Tensors) -> Tensors:
            features = given["features"][:: self.noise_shape[0]]
            return {"features": features, "chunks": self.best(features, self._grouped(given["chunks"]))}

        return [*self._proposing_stages(), Stage("refinement", choose)]

    def propose(self, encoded: Tensors, noise: Tensor) -> Tensor:
        """The candidates: normalised chunks (B, N, H, A)."""
        return self._grouped(run_stages(self._proposing_stages(), encoded | {"noise": noise})["chunks"])

    def best(self, features: Tensor, proposals: Tensor) -> Tensor:
        best = self.judge(self.critics, features, proposals)[..., 0].mean(-1).argmax(1)
        return proposals.gather(1, best.view(-1, 1, 1, 1).expand(-1, 1, *proposals.shape[2:]))[:, 0]

    def judge(self, critics: nn.ModuleList, features: Tensor, chunks: Tensor) -> Tensor:
        """For chunks (B, M, K, A), each critic's outputs (B, M, critics, 1 + state_size).

        The first is the logit of the discounted chance of success. The rest foresee the change in the state.
        """
        steps, each = self.timing.execute, features[:, None].expand(-1, chunks.shape[1], -1)
        targets = self.normalizer.targets(chunks[:, :, :steps], features)[:, :, (steps - 1) % 2 :: 2].flatten(2)
        # Candidates differ by a fiftieth of the workspace, which a plain network is very slow to tell apart.
        places = torch.cat([each[..., : self.normalizer.state_size], targets], dim=2)
        phases = (places[..., None] * self.frequencies).flatten(2)
        inputs = torch.cat([self.joined(each, chunks), targets, phases.sin() / 2, phases.cos() / 2], dim=2)
        return torch.stack([critic(inputs) for critic in critics], dim=2).float()

    def _proposing_stages(self) -> list[Stage]:
        def spread(given: Tensors) -> Tensors:
            noise = torch.cat([self.base.temperature * given["noise"][:, :1], given["noise"][:, 1:]], dim=1)
            return repeated(given, self.noise_shape[0]) | {"noise": noise.flatten(0, 1)}

        return [Stage("candidates", spread), *self.base.decoding_stages()]

    def _grouped(self, chunks: Tensor) -> Tensor:
        return chunks.reshape(-1, self.noise_shape[0], *chunks.shape[1:])


_FREQUENCIES = (3.0, 9.0, 27.0)  # radians for each spread of the state
