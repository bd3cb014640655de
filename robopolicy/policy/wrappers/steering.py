"""Chooses the noise from which a frozen sampler starts."""

import math

import msgspec
from torch import Tensor

from robopolicy.policy.base import SteerablePolicy, Wrapper
from robopolicy.policy.layers import mlp
from robopolicy.policy.stages import Stage, Tensors


class SteeringConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    depth: int
    bound: float  # on each value of the noise
    repeat_noise: bool  # whether one step's noise serves the whole chunk


class Steering(Wrapper):
    """Untrained, it chooses zero noise. Alternatives to the chunk that it executes get fresh noise on top."""

    kind = "steering"
    config: SteeringConfig

    def __init__(self, base: SteerablePolicy, config: SteeringConfig) -> None:
        super().__init__(base)
        self.config, self.temperature = config, 0.0
        self.size = self.noise_shape[-1] if config.repeat_noise else math.prod(self.noise_shape)
        self.actor = mlp(self.feature_size, config.width, config.depth, 2 * self.size)

    def outputs(self, features: Tensor) -> Tensor:
        """The choice before it is bounded, and the logarithm of its spread."""
        return self.actor(features[:, : self.feature_size]).float()  # type: ignore[no-any-return]

    def noise_for(self, choices: Tensor) -> Tensor:
        noise = (self.config.bound * choices.tanh()).repeat(1, math.prod(self.noise_shape) // self.size)
        return noise.view(-1, *self.noise_shape)

    def decoding_stages(self) -> list[Stage]:
        def steer(given: Tensors) -> Tensors:
            return {"noise": given["noise"] + self.noise_for(self.outputs(given["features"])[:, : self.size])}

        return [Stage("steering", steer), *self.base.decoding_stages()]
