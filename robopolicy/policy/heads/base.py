"""What every head offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.bodies import Body
from robopolicy.policy.stages import Stage, Tensors

type MakeBody = Callable[[int, int, int], Body]
"""From the number of slots, and the inputs and outputs of each."""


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

    def prepared_for(self, encoded: Tensors, draws: Draws) -> Tensors:
        """What the body prepares, with a row for each draw."""
        return {name: draws.tiled(values) for name, values in self.body.prepare(encoded).items()}
