"""A torch policy's computation, cut into stages. They are run in turn to act, and each exports as one graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robopolicy.arrays import Floats, Ints
from robopolicy.bundle import graph_inputs
from robopolicy.contracts import Observation, Timing
from robopolicy.errors import UserError
from robopolicy.policy.compute import autocast
from robopolicy.spec import Spec
from robopolicy.words import ABSENT

type Tensors = dict[str, Tensor]

_FEWEST_FOR_BF16 = 8  # rows; for fewer, rounding the weights takes longer than it saves


class Stage(NamedTuple):
    """`function` sees `graph_inputs`, `noise` and all earlier outputs, which it may replace. The last gives `actions`.

    Translating to and from robot units belongs in stages without weights, which always stay in fp32.
    """

    name: str
    function: Callable[[Tensors], Tensors]
    repeats: int = 1
    large: bool = False  # holds a pretrained transformer, which is worth bf16 and too uneven for fixed int8 ranges


def run_stages(stages: Iterable[Stage], tensors: Tensors) -> Tensors:
    """`tensors`, together with the outputs of each stage in turn."""
    first = next(iter(tensors.values()))
    for stage in stages:
        with autocast(first.device, "auto") if stage.large and len(first) >= _FEWEST_FOR_BF16 else nullcontext():
            for _ in range(stage.repeats):
                tensors = tensors | stage.function(tensors)
    return tensors


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """The entries whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def camera_frames(tensors: Tensors) -> list[Tensor]:
    """Each camera's uint8 frames (B, T, height, width, 3), in the spec's order."""
    return [frames for name, frames in tensors.items() if name.startswith("images.")]


class TorchPolicy(nn.Module, ABC):
    spec: Spec
    timing: Timing
    noise_shape: tuple[int, ...]
    temperature: float  # scales the noise of the chunk that is executed
    words: Callable[[Iterable[str]], Ints] | None = None  # turns instructions into tokens, if it reads them

    @abstractmethod
    def sample(self, observation: Observation, n: int = 1) -> Floats: ...

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def motion_scale(self) -> Floats:
        """(A,): how far each action value typically moves, in robot units. Errors are judged against it."""

    def require_exportable(self) -> None:
        """Raise, saying why, if its stages cannot become a bundle."""
        if self.spec.sim_state:
            raise UserError("This policy reads the simulator's state, which no robot has. Use `robopolicy distill`.")

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.uint8 if values.dtype == np.uint8 else torch.float32).to(self.device)

    def word_count(self, instructions: np.ndarray | None) -> int:
        """Tokens in the longest; 0 if it reads none."""
        if not self.words or instructions is None:
            return 0
        return int((self.words(set(instructions)) != ABSENT).sum(1).max())

    def inputs(self, prepared: Observation, word_count: int | None = None) -> Tensors:
        """`graph_inputs` on this policy's device, with `word_count` tokens or as few as hold every instruction."""
        reads = self.spec.instructions is not None
        arrays = graph_inputs(prepared if reads else replace(prepared, instruction=None), self.words)
        if "words" in arrays:
            arrays["words"] = arrays["words"][:, : word_count or self.word_count(prepared.instruction)]
        if self.spec.sim_state:
            if prepared.sim_state is None:
                raise UserError("This policy reads the simulator's state, and the observation has no `sim_state`.")
            arrays["sim_state"] = prepared.sim_state
        return {name: torch.as_tensor(values).to(self.device) for name, values in arrays.items()}
