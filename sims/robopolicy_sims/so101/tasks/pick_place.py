"""Pick and place: a 25 mm cube at a random pose goes to a marked spot at a random place."""

from typing import ClassVar

from robopolicy_sims.so101.expert import Carrier
from robopolicy_sims.so101.task import CUBE, SPOT, CubeTask


class PickPlace(CubeTask):
    """Success: the cube was lifted, and now rests on the table within 12 mm of the spot, with the arm off it."""

    instruction = "Put the red cube on the green spot."
    things: ClassVar = {"cube": CUBE, "spot": SPOT}


PickPlaceExpert = Carrier
