"""What every torch policy shares: encode an observation once, then decode chunks from given noise."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation
from robopolicy.policy.normalizer import Normalizer
from robopolicy.policy.stages import Stage, TorchPolicy
from robopolicy.seeds import sampler_noise


class SteerablePolicy(TorchPolicy):
    """A policy whose chunk is a pure function of features and noise. Refinement needs this level."""

    kind: ClassVar[str]  # its name in a saved run
    config: msgspec.Struct
    arguments: Mapping[str, int] = {}  # what else it was built with, and must be again when it is loaded
    normalizer: Normalizer
    feature_size: int

    @abstractmethod
    def encode(self, state: Tensor, images: dict[str, Tensor]) -> Tensor:
        """State (B, T, S) in robot units and uint8 images (B, T, height, width, 3) to features (B, F)."""

    @abstractmethod
    def decode(self, features: Tensor, noise: Tensor) -> Tensor:
        """Features (B, F) and noise (B, *noise_shape) to normalised chunks (B, H, A)."""

    @property
    def device(self) -> torch.device:
        return self.normalizer.follows.device

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.uint8 if values.dtype == np.uint8 else torch.float32).to(self.device)

    def perceive(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The observation's state and features, on this policy's device."""
        observation = observation.prepared_for(self.spec, self.timing)
        state = self.tensor(observation.state)
        return state, self.encode(state, {name: self.tensor(frames) for name, frames in observation.images.items()})

    def noise(self, observation: Observation, n: int = 1) -> Tensor:
        """(B * n, *noise_shape), each observation's n draws together."""
        return self.tensor(sampler_noise(observation, n, self.noise_shape, self.temperature)).flatten(0, 1)

    @torch.no_grad()
    def sample(self, observation: Observation, n: int = 1) -> Floats:
        state, features = (values.repeat_interleave(n, dim=0) for values in self.perceive(observation))
        chunks = self.normalizer.to_robot(self.decode(features, self.noise(observation, n)), state)
        return chunks.unflatten(0, (-1, n)).cpu().numpy()  # type: ignore[no-any-return, no-untyped-call]

    def motion_scale(self) -> Floats:
        """The spread of the demonstrated motion over the executed part of a chunk."""
        return self.normalizer.chunk.scale[self.timing.execute - 1].cpu().numpy()

    def stages(self) -> list[Stage]:
        def encode(state: Tensor, *images: Tensor) -> Tensor:
            return self.encode(state, dict(zip(self.spec.cameras, images, strict=True)))

        return [
            Stage("encoder", encode, ("state", *self.image_names()), ("features",)),
            *self._decoding_stages(),
            Stage("actions", self.normalizer.to_robot, ("chunks", "state"), ("actions",)),
        ]

    def _decoding_stages(self) -> list[Stage]:
        return [Stage("head", self.decode, ("features", "noise"), ("chunks",))]


class Wrapper(SteerablePolicy):
    """A refined policy: it keeps its base frozen, shares its features, and changes only how chunks are decoded."""

    def __init__(self, base: SteerablePolicy) -> None:
        super().__init__()
        self.base = base.requires_grad_(False).eval()
        self.spec, self.timing, self.feature_size = base.spec, base.timing, base.feature_size
        self.noise_shape, self.temperature = base.noise_shape, base.temperature

    @property
    def normalizer(self) -> Normalizer:  # type: ignore[override]
        return self.base.normalizer

    @property
    def input_size(self) -> int:
        return self.feature_size + self.timing.execute * len(self.spec.action)

    def inputs(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Features (..., F) joined to the part of each chunk (..., H, A) that is executed: (..., input_size)."""
        return torch.cat([features, chunks[..., : self.timing.execute, :].flatten(-2)], dim=-1)

    def encode(self, state: Tensor, images: dict[str, Tensor]) -> Tensor:
        return self.base.encode(state, images)

    def decode(self, features: Tensor, noise: Tensor) -> Tensor:
        return self.improve(features, self.propose(features, noise))

    def _decoding_stages(self) -> list[Stage]:
        return [
            Stage("head", self.propose, ("features", "noise"), ("proposals",)),
            Stage("refinement", self.improve, ("features", "proposals"), ("chunks",)),
        ]

    @abstractmethod
    def propose(self, features: Tensor, noise: Tensor) -> Tensor:
        """What the base would do: one normalised chunk a row, or several."""

    @abstractmethod
    def improve(self, features: Tensor, proposals: Tensor) -> Tensor:
        """The normalised chunks (B, H, A) to execute instead."""
