"""What export needs from a torch policy: its computation, cut into stages that each become one graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Timing
from robopolicy.spec import Spec


class Stage(NamedTuple):
    """A stage's inputs are named after `state`, `noise`, `images.<n>` or earlier outputs. The last gives `actions`.

    Translating to and from robot units belongs in stages without weights, which always stay in fp32.
    """

    name: str
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    repeats: int = 1


class TorchPolicy(nn.Module, ABC):
    spec: Spec
    timing: Timing
    noise_shape: tuple[int, ...]
    temperature: float  # scales the noise of the chunk that is executed

    @abstractmethod
    def sample(self, observation: Observation, n: int = 1) -> Floats: ...

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def motion_scale(self) -> Floats:
        """(A,): how far each action value typically moves, in robot units. Errors are judged against it."""

    def image_names(self) -> tuple[str, ...]:
        return tuple(f"images.{number}" for number in range(len(self.spec.cameras)))
