"""Reach: the fingertips go to a ball that floats at a random place."""

from typing import ClassVar

import numpy as np

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy_sims.arm_task import Facts, nearness
from robopolicy_sims.scene import Thing
from robopolicy_sims.so101.expert import OPEN, Expert, Intent
from robopolicy_sims.so101.task import So101Task

_TOLERANCE = 0.01  # metres
_STILL = 0.15  # radians a second, for every joint but the gripper


class Reach(So101Task):
    """Success: the point between the fingertips is within 10 mm of the ball's centre, and the arm is still."""

    instruction = "Reach the blue ball."
    seconds = 4
    things: ClassVar = {"ball": Thing(kind="mark", shape="sphere", size=0.02, colour=(0.15, 0.3, 0.9))}

    def arrange(self, ids: Ints, seeds: Ints) -> Floats:
        pose, place, _, turn = self.scatter(seeds)
        self.world.put(ids, "ball", np.column_stack([place, 0.02 + 0.05 * turn / (2 * np.pi)]))
        return pose

    def judge(self, ids: Ints) -> tuple[Bools, Floats]:
        known = self.facts(ids)
        distance = np.linalg.norm(known["ball_from_tool"], axis=1)
        return (distance <= _TOLERANCE) & (np.abs(known["joint_velocity"]).max(axis=1) < _STILL), nearness(distance)

    def facts(self, ids: Ints) -> Facts:
        tool, speeds = self.tools[0][ids], self.world.batch.qvel[ids, :5]
        return {"tool": tool, "ball_from_tool": self.world.places(ids)[:, 0] - tool, "joint_velocity": speeds}


class ReachExpert(Expert):
    def intend(self, known: Facts, heading: Floats, gripper: Floats) -> Intent:
        never = np.zeros(len(heading), bool)
        return Intent(known["ball_from_tool"], -heading, np.full_like(gripper, OPEN / 2), never, ~never)
