"""Stack: one 25 mm cube goes on another."""

from typing import ClassVar

import numpy as np

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy_sims.arm_task import REST_SPEED
from robopolicy_sims.scene import Thing
from robopolicy_sims.so101.expert import Carrier
from robopolicy_sims.so101.task import CUBE, CUBE_HALF, CubeTask


class Stack(CubeTask):
    """Success: the red cube rests on the blue one, with the arm off both."""

    instruction = "Put the red cube on the blue cube."
    seconds = 10
    things: ClassVar = {"cube": CUBE, "lower": Thing(colour=(0.15, 0.3, 0.9))}
    least_apart: ClassVar = 0.07

    def is_done(self, ids: Ints, height: Floats) -> Bools:
        lower_is_left = ~self.world.touches[ids, 1, 0] & (self.world.speed[ids, 1] < REST_SPEED)
        return np.asarray(lower_is_left & (np.abs(height - 2 * CUBE_HALF) < 0.001))


class StackExpert(Carrier):
    near_enough = 0.006
    place_height = obstacle_height = 2 * CUBE_HALF
