"""What an RL method offers the loops, and what they hand it. Methods and loops know each other only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Protocol

import torch
from torch import Tensor, nn

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.compute import Precision
from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Amount, doc

Patience = Annotated[Amount, doc("End a training episode at this many times a typical success's length; 0 never.")]

type Memo = dict[str, Tensor]
"""Whatever a method worked out while acting and wants back when it learns, with one row an environment."""


@dataclass(frozen=True)
class Transitions:
    """One executed chunk a row."""

    memo: Memo
    action: Tensor  # (B, execute, A), as executed, normalised
    reward: Tensor  # sum of gamma^i r_i over the steps taken
    discount: Tensor  # gamma^(steps taken); 0 after a true ending, but not after a time-out
    ended: Tensor  # bool: the episode stopped here, for either reason
    next_memo: Memo  # of the observation that followed, which is never the next episode's first

    def flat(self) -> dict[str, Tensor]:
        own = {"action": self.action, "reward": self.reward, "discount": self.discount, "ended": self.ended}
        memos = {f"memo.{name}": value for name, value in self.memo.items()}
        return own | memos | {f"next_memo.{name}": value for name, value in self.next_memo.items()}

    @classmethod
    def from_flat(cls, flat: dict[str, Tensor]) -> "Transitions":
        memos = with_prefix(flat, "memo."), with_prefix(flat, "next_memo.")
        return cls(memos[0], flat["action"], flat["reward"], flat["discount"], flat["ended"], memos[1])


@dataclass(frozen=True)
class OffPolicy:
    """Ask for updates on batches drawn from replay, `updates_per_chunk` for each new transition."""

    batch_size: int
    updates_per_chunk: float
    replay_size: int
    recent_size: int = 0  # images to keep for `Method.study`, which is not called if this is 0


class LoopSettings(Protocol):
    """The fields of every method's config."""

    @property
    def env_steps(self) -> int: ...

    @property
    def num_envs(self) -> int: ...

    @property
    def patience(self) -> float: ...

    @property
    def gamma(self) -> float: ...

    @property
    def precision(self) -> Precision: ...


class Method(nn.Module, ABC):
    """Built as `Method(base, config, sim_state_size)`. Its modules and its optimizer are all that a resume restores."""

    loop: OffPolicy
    config: LoopSettings
    policy: SteerablePolicy  # the refined policy, without exploration
    optimizer: torch.optim.Optimizer

    @abstractmethod
    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        """Exploring chunks (B, H, A) in robot units. `encoded` is what the policy perceived."""

    @abstractmethod
    def update(self, batch: Transitions, progress: float) -> dict[str, float]:
        """Learn from one batch, `progress` (0 to 1) of the way through the budget, and return diagnostics."""

    def study(self, draw: Callable[[int], Memo], progress: float) -> dict[str, float]:
        """Learn from images, which are too large for replay. `draw(n)` gives n recent memos, with `images.<n>`."""
        return {}


def with_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The entries whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
