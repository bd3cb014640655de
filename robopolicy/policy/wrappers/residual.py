"""Corrects each chunk of a frozen policy."""

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy, Wrapper
from robopolicy.policy.layers import mlp
from robopolicy.policy.migration import move_estimator
from robopolicy.policy.stages import Stage, Tensors

_OFFSET_SHARE = 0.25  # an offset acts at once, as a jump, so it is kept smaller than the ramp


class ResidualConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    depth: int
    reach: float  # the largest correction, in spreads of the demonstrated motion over one chunk
    stochastic: bool = False  # whether the actor also says how widely to explore
    from_scratch: bool = False  # whether the mean demonstrated motion stands in for the base's chunk


class Corrector(nn.Sequential):
    """A network that gives an offset and a ramp for each action value of a chunk. Untrained, both are exactly zero."""

    shapes: Tensor  # (2, H): the offset, and a ramp that is complete at the last executed step

    def __init__(self, policy: Wrapper, config: ResidualConfig) -> None:
        size, timing = 2 * len(policy.spec.action), policy.timing
        super().__init__(*mlp(policy.joined_size, config.width, config.depth, size * (1 + config.stochastic)))
        self.size, self.reach, self._policy = size, config.reach, (policy,)  # in a tuple, as it is no part of this
        ramp = (torch.arange(1, timing.horizon + 1) / timing.execute).clamp(max=1)
        self.register_buffer("shapes", torch.stack([torch.full_like(ramp, _OFFSET_SHARE), ramp]), persistent=False)

    def outputs(self, features: Tensor, chunks: Tensor) -> Tensor:
        """The correction before it is bounded and then, if it is stochastic, the logarithm of its spread."""
        return self(self._policy[0].joined(features, chunks)).float()  # type: ignore[no-any-return]

    def correction(self, features: Tensor, chunks: Tensor) -> Tensor:
        return self.outputs(features, chunks)[..., : self.size]

    def applied(self, chunks: Tensor, corrections: Tensor) -> Tensor:
        """Correct the first K <= H steps of chunks (..., K, A). The bound keeps them near what was demonstrated."""
        (policy,), steps = self._policy, chunks.shape[-2]
        bounded = self.reach * torch.tanh(corrections / self.reach).reshape(*corrections.shape[:-1], 2, 1, -1)
        scale = policy.normalizer.chunk.scale
        return chunks + (bounded * self.shapes[:, :steps, None]).sum(-3) * (
            scale[policy.timing.execute - 1] / scale[:steps]
        )

    def corrected(self, features: Tensor, chunks: Tensor) -> Tensor:
        return self.applied(chunks, self.correction(features, chunks))


class Residual(Wrapper):
    kind = "residual"
    config: ResidualConfig

    def __init__(self, base: SteerablePolicy, config: ResidualConfig) -> None:
        super().__init__(base)
        self.config, self.actor = config, Corrector(self, config)
        self.register_load_state_dict_pre_hook(move_estimator)  # type: ignore[no-untyped-call]

    def proposing_stages(self) -> list[Stage]:
        """Those that give the `chunks` to be corrected."""
        if not self.config.from_scratch:
            return self.base.decoding_stages()
        shape = self.normalizer.chunk.mean.shape
        return [Stage("head", lambda given: {"chunks": given["features"].new_zeros(len(given["features"]), *shape)})]

    def decoding_stages(self) -> list[Stage]:
        def improve(given: Tensors) -> Tensors:
            return {"chunks": self.actor.corrected(given["features"], given["chunks"])}

        return [*self.proposing_stages(), Stage("refinement", improve)]
