"""What every head offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.bodies import Body
from robopolicy.policy.layers import log_normal
from robopolicy.policy.stages import Stage, Tensors

type MakeBody = Callable[[int, int, int], Body]
"""From the number of slots, and the inputs and outputs of each."""


class Exploring(NamedTuple):
    temperature: float  # for tokens
    first_noise: float  # for a denoiser: the spread added by its first step
    last_noise: float  # and by its last, which no later step smooths before it reaches the arm
    smooth: bool  # whether every step of the chunk gets the same noise


class Head(nn.Module, ABC):
    """Chunks are normalised, (B, H, A). Throughout this project, time 0 is noise and time 1 is data."""

    body: Body
    noise_shape: tuple[int, ...]

    def __init__(self, config: ClonedConfig, action_size: int, make_body: MakeBody, goal: slice) -> None:
        """`goal` are the features that stand for the instruction."""
        super().__init__()
        self.config, self.chunk_shape, self.goal = config, (config.horizon, action_size), goal
        self.noise_shape = self.chunk_shape
        self.build(make_body)

    def build(self, make_body: MakeBody) -> None:
        """By default, the body has a slot for each step, which takes and gives an action."""
        horizon, action_size = self.chunk_shape
        self.body = make_body(horizon, action_size, action_size)

    def fit(self, chunks: Tensor) -> None:
        """Take what it needs from the training data, before training."""

    @abstractmethod
    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        """One for each row, or for each draw. Several draws steady the gradient without encoding the images again."""

    def stages(self) -> list[Stage]:
        """By default one, which calls the head with what was encoded and the noise."""
        return [Stage("head", lambda given: {"chunks": self(given, given["noise"])}, large=self.body.large)]

    @property
    def has_likelihoods(self) -> bool:
        """Whether it can `explore`."""
        return False

    def explore(self, encoded: Tensors, noise: Tensor, how: Exploring) -> tuple[Tensor, Tensor]:
        """Chunks drawn at random, and the trace of the choices that led to each."""
        raise NotImplementedError

    def log_likelihoods(self, encoded: Tensors, trace: Tensor, how: Exploring) -> Tensor:
        """(B, choices, values in each), of what bears on the executed steps."""
        raise NotImplementedError

    def prepared_for(self, encoded: Tensors, draws: Draws) -> Tensors:
        """What the body prepares, with a row for each draw."""
        return {name: draws.tiled(values) for name, values in self.body.prepare(encoded).items()}


class Denoiser(Head):
    """Carries noise to a chunk in steps. With Gaussian noise after each, a step has a likelihood."""

    guesses_the_chunk = True  # whether that is what its body gives, rather than the noise

    @property
    @abstractmethod
    def step_count(self) -> int: ...

    @abstractmethod
    def step(self, prepared: Tensors, point: Tensor, number: int) -> Tensor: ...

    def forward(self, encoded: Tensors, point: Tensor) -> Tensor:
        prepared = self.body.prepare(encoded)
        for number in range(self.step_count):
            point = self.step(prepared, point, number)
        return point

    @property
    def has_likelihoods(self) -> bool:
        return True

    def explore(self, encoded: Tensors, noise: Tensor, how: Exploring) -> tuple[Tensor, Tensor]:
        prepared, chain = self.body.prepare(encoded), [noise]
        for number in range(self.step_count):
            added = torch.randn_like(noise[:, :1] if how.smooth else noise).clamp(-3, 3)
            chain.append(self.step(prepared, chain[-1], number) + self._spread(how, number) * added)
        return chain[-1], torch.stack(chain, dim=1)

    def log_likelihoods(self, encoded: Tensors, trace: Tensor, how: Exploring) -> Tensor:
        """Under smooth noise, those of the mean over the steps."""
        prepared, steps = self.body.prepare(encoded), []
        for number in range(self.step_count):
            error = (trace[:, number + 1] - self.step(prepared, trace[:, number], number))[:, : self.config.execute]
            steps.append(log_normal(error.mean(1) if how.smooth else error.flatten(1), self._spread(how, number)))
        return torch.stack(steps, dim=1)

    def _spread(self, how: Exploring, number: int) -> float:
        left = 1 - (number + 1) / self.step_count
        return how.last_noise + (how.first_noise - how.last_noise) * left / max(1 - 1 / self.step_count, 1e-9)
