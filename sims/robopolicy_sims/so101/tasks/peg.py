"""Peg insertion: a square peg at a random pose goes into a square hole at another, with 1 mm on each side."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from robopolicy.arrays import Floats, Ints
from robopolicy_sims.arm_task import Facts
from robopolicy_sims.scene import Thing
from robopolicy_sims.so101.expert import Carrier, Intent, angle, funnel
from robopolicy_sims.so101.task import CubeTask, as_pair, sides

_RIM = 0.012  # metres


class Peg(CubeTask):
    """Success: the peg stands on the table inside the socket, at rest, with the arm off it."""

    instruction = "Put the red peg in the blue socket."
    seconds = 12
    things: ClassVar = {"peg": Thing(file=str(Path(__file__).with_suffix(".xml"))), "socket": Thing()}
    least_apart: ClassVar = 0.08
    grip_height: ClassVar = 0.0235
    tolerance: ClassVar = 0.003

    def facts(self, ids: Ints) -> Facts:
        known, (peg, socket) = super().facts(ids), self.world.axes(ids).swapaxes(0, 1)
        # It is the foot that has to meet the hole.
        known["spot_from_cube"] = known["spot_from_cube"] + self.grip_height * peg[:, :2, 2]
        return known | {"spot_turn": as_pair(sides(socket) * sides(peg).conj())}


class PegExpert(Carrier):
    near_enough = 0.003

    def carry(self, known: Facts) -> tuple[Floats, Floats]:
        to_hole, height, turn = known["spot_from_cube"], known["cube_height"][:, 0], angle(known["spot_turn"]) / 4
        off_hole = np.linalg.norm(to_hole, axis=1)
        misfit = off_hole + 0.0125 * np.abs(turn)
        entering = (misfit < 0.0008) | ((off_hole < 0.003) & (height < _RIM - 0.001))
        wanted = np.where(entering, -0.003, _RIM + 0.002 + funnel(misfit) / 3)
        share = np.where(off_hole < 0.01, 2, np.clip((height - _RIM / 2) / 0.01, 0, 1))
        return np.column_stack([to_hole * share[:, None], wanted - height]), turn

    def intend(self, known: Facts, heading: Floats, gripper: Floats) -> Intent:
        intent = super().intend(known, heading, gripper)
        return intent._replace(tremor=np.where(intent.holding, 0.0003, intent.tremor))
