"""A correction made at every control step from the newest joints, between one chunk and the next.

It is a small network in plain numpy, so that a robot's control loop can run it while the policy itself is still
thinking. Its policy's chunks hold the correction that would apply if the arm followed them exactly; the reflex
replaces that by the one for where the arm really is.
"""

from dataclasses import dataclass
from itertools import batched
from typing import Protocol, Self, runtime_checkable

import numpy as np

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Policy
from robopolicy.errors import UserError

MOST_MOTION = 3.0  # spreads; the network is shown no more than this


@dataclass(frozen=True)
class Reflex:
    motion_scale: Floats  # (S,), in robot units
    reach: Floats  # (A,), the largest correction, in robot units
    layers: tuple[Floats, ...]  # the parameters of a `policy.layers.mlp`, in order

    def __call__(self, planned: Floats, state: Floats) -> Floats:
        """Actions (B, A) from one step of each plan and the state (B, S) now.

        A step is the action, the correction foreseen in it, the state that it was planned from, and the network's cues.
        """
        ends = np.cumsum([len(self.reach), len(self.reach), len(self.motion_scale)])
        action, foreseen, start, cues = np.split(planned, ends, axis=1)
        motion = ((state - start) / self.motion_scale).clip(-MOST_MOTION, MOST_MOTION)
        hidden: Floats = np.concatenate([cues, motion], axis=1, dtype=np.float32)
        for weight, bias, scale, shift in batched(self.layers[:-2], 4):
            hidden = hidden @ weight.T + bias
            hidden -= hidden.mean(1, keepdims=True)
            hidden = np.maximum(hidden * (np.square(hidden).mean(1, keepdims=True) + 1e-5) ** -0.5 * scale + shift, 0)
        return action + (self.reach * np.tanh(hidden @ self.layers[-2].T + self.layers[-1]) - foreseen)

    @property
    def plan_width(self) -> int:
        """Values in each step of a plan."""
        return 2 * len(self.reach) + int(self.layers[0].shape[1])

    def arrays(self) -> dict[str, Floats]:
        """By name, for a file or a message."""
        values = (self.motion_scale, self.reach, *self.layers)
        return {f"reflex.{number}": array for number, array in enumerate(values)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Floats]) -> Self | None:
        """None if `arrays` hold none. It is tried once, since a control loop must never be the first to find a flaw."""
        count = sum(name.startswith("reflex.") for name in arrays)
        if not count:
            return None
        try:
            motion_scale, reach, *layers = (arrays[f"reflex.{number}"] for number in range(count))
            reflex = cls(motion_scale, reach, tuple(layers))
            action = reflex(np.ones((1, reflex.plan_width)), np.zeros((1, len(motion_scale))))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"The policy's reflex is damaged: {error}") from error
        if action.shape != (1, len(reach)) or not np.isfinite(action).all():
            raise UserError("The policy's reflex gives no finite action.")
        return reflex


@runtime_checkable
class Planner(Protocol):
    """A policy that may have a reflex."""

    @property
    def reflex(self) -> Reflex | None: ...

    def plan(self, observation: Observation) -> Floats:
        """(B, H, plan_width): the chunk to execute, with what the reflex needs after each action."""


def reflex_of(policy: Policy) -> Reflex | None:
    return policy.reflex if isinstance(policy, Planner) else None


def plan_of(policy: Policy, observation: Observation) -> tuple[Floats, Reflex | None]:
    """What the executor needs of any policy to play its next chunk."""
    if isinstance(policy, Planner) and (reflex := policy.reflex):
        return policy.plan(observation), reflex
    return policy.sample(observation)[:, 0], None
