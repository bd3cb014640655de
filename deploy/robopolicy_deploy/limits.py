"""Limits that sit below the policy: whatever it asks for, the goals that are sent stay within them."""

from dataclasses import dataclass

import numpy as np

from robopolicy.arrays import Bools, Floats


@dataclass(frozen=True)
class Limits:
    """Each is (A,), in robot units and seconds."""

    low: Floats
    high: Floats
    speed: Floats
    acceleration: Floats
    lead: Floats  # how far a goal may run ahead of its joint; infinite for a gripper, which grips by pushing

    @property
    def is_gripper(self) -> Bools:
        return np.isinf(self.lead)


class Limiter:
    """The goal, and how it moves. It never goes faster than lets it stop at its target, so it never passes a limit."""

    def __init__(self, limits: Limits, fps: int, goal: Floats) -> None:
        self.goal = np.array(goal, np.float64)
        self._limits = limits
        self._velocity = np.zeros_like(self.goal)  # for each step, as are the next two
        self._speed, self._acceleration = limits.speed / fps, limits.acceleration / fps**2

    @property
    def at_rest(self) -> bool:
        return not self._velocity.any()

    def step(self, target: Floats | None, measured: Floats) -> Floats:
        """The next goal on the way to `target`. With none, or one that is not finite, it brakes."""
        limits, wanted = self._limits, np.zeros_like(self.goal)
        if target is not None and np.isfinite(target).all():
            near = np.clip(target, measured - limits.lead, measured + limits.lead)
            gap = np.clip(near, limits.low, limits.high) - self.goal
            wanted = np.sign(gap) * np.minimum(self._stoppable(np.abs(gap)), self._speed)
        self._velocity = np.clip(wanted, self._velocity - self._acceleration, self._velocity + self._acceleration)
        self.goal = self.goal + self._velocity
        return self.goal

    def yield_to(self, measured: Floats, joints: Bools) -> None:
        """Put these joints' goals where they are, so that they stop pushing."""
        self.goal, self._velocity = np.where(joints, measured, self.goal), np.where(joints, 0.0, self._velocity)

    def halt(self) -> None:
        """For when no goal could be sent, so that the arm has already stopped."""
        self._velocity = np.zeros_like(self.goal)

    def _stoppable(self, distance: Floats) -> Floats:
        """The v for which steps of v, v - a, v - 2a and so on add up to `distance`."""
        later_steps = np.floor((np.sqrt(1 + 8 * distance / self._acceleration) - 1) / 2)
        return distance / (later_steps + 1) + self._acceleration * later_steps / 2  # type: ignore[no-any-return]
