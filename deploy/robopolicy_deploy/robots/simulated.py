"""A simulated task as a robot: it shows only what a real one could, and how each episode ends."""

from collections.abc import Callable

import numpy as np

from robopolicy.arrays import Floats
from robopolicy.contracts import Task, all_ids
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy.spec import ImageSize, Spec
from robopolicy_deploy.limits import Limits
from robopolicy_deploy.robots import Reading, Torque

_ONE = all_ids(1)
_SPEED, _ACCELERATION = 2.5, 30.0  # in each joint's ranges and seconds


class SimulatedRobot:
    """Each time it is armed, the scene is set to the next of the starts that `eval` uses with this seed."""

    def __init__(
        self, make_task: Callable[[int, dict[str, ImageSize]], Task], seed: int, instruction: str, spec: Spec
    ) -> None:
        """An `instruction` replaces the task's own."""
        self._instruction = instruction
        self._task, self._seed, self._episodes = make_task(1, spec.cameras), seed, 0
        low, high = self._task.action_limits
        self.limits = Limits(low, high, _SPEED * (high - low), _ACCELERATION * (high - low), lead=high - low)
        self.torque: Torque = "on"
        self._goal: Floats | None = None
        self._task.reset(_ONE, _ONE)

    def read(self) -> Reading:
        """As on a real arm, a goal that was just sent has had no effect yet."""
        frame, success = self._task.observe(_ONE), None
        if self._goal is not None:
            step = self._task.step(_ONE, self._goal[None])
            if step.terminated[0] or step.truncated[0]:
                success, self._goal = bool(step.success[0]), None
                self.torque = "off"
        images = {name: rows[0, -1] for name, rows in frame.images.items()}
        said = self._task.instruction if frame.instruction is None else frame.instruction[0]
        return Reading(frame.state[0, -1], images=images, success=success, instruction=self._instruction or said)

    def send(self, goal: Floats) -> None:
        self._goal = goal if self.torque == "on" else None

    def arm(self) -> Floats:
        self._task.reset(_ONE, episode_seeds(Purpose.REPORT, self._seed, 1, first=self._episodes))
        self._episodes, self._goal, self.torque = self._episodes + 1, None, "on"
        return np.array(self._task.observe(_ONE).state[0, -1, : len(self.limits.low)])

    def release(self) -> None:
        self._goal, self.torque = None, "off"

    def reconnect(self) -> None:
        pass
