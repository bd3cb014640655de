"""Language: three cubes and two spots, where only the instruction says which goes on which."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy.recipes import decode, doc
from robopolicy.seeds import uniform
from robopolicy_sims.request import Request
from robopolicy_sims.scene import Thing
from robopolicy_sims.so101.expert import Carrier
from robopolicy_sims.so101.task import CUBE, CUBE_HALF, SPOT, CubeTask, first_pose

_CUBES = {"red": CUBE, "blue": Thing(colour=(0.15, 0.3, 0.9)), "yellow": Thing(colour=(0.95, 0.85, 0.1))}
_SPOTS = {"green": SPOT, "purple": msgspec.structs.replace(SPOT, colour=(0.6, 0.2, 0.75))}
_WORDINGS = (
    "Put the {cube} cube on the {spot} spot.",
    "Move the {cube} block to the {spot} circle.",
    "Pick up the {cube} cube and set it down on the {spot} mark.",
    "The {spot} spot should get the {cube} cube.",
)
_UNSEEN_WORDINGS = (
    "Place the {cube} cube onto the {spot} target.",
    "Take the {cube} one and leave it at the {spot} disc.",
    "Please carry the {cube} box over to the {spot} pad.",
    "On the {spot} ring, stand the {cube} piece.",
)
_CELLS = np.array([(x, y) for x in (0.18, 0.26) for y in (-0.085, 0, 0.085)])  # with room for the jaws between
_JITTER, _NUDGE = 0.008, 0.015  # metres


class _Settings(msgspec.Struct):
    wordings: Annotated[Literal["usual", "unseen"], doc("usual, or unseen for four others to test with.")] = "usual"
    swap: Annotated[bool, doc("From the same start, name another cube.")] = False


class Language(CubeTask):
    """Success: as in pick and place, for the cube and the spot that are named, with no other cube moved over 15 mm."""

    instruction = "Put the cube that is named on the spot that is named."
    seconds = 10
    things: ClassVar = _CUBES | _SPOTS

    def __init__(self, request: Request) -> None:
        self._starts = np.zeros((request.num_envs, len(self.things), 2))
        self._said = np.full(request.num_envs, "", object)
        own = {name: value for name, value in request.settings.items() if name in _Settings.__struct_fields__}
        settings = decode(_Settings, own)
        self._wordings, self._swap = _WORDINGS if settings.wordings == "usual" else _UNSEEN_WORDINGS, settings.swap
        others = {name: value for name, value in request.settings.items() if name not in own}
        super().__init__(replace(request, settings=others))

    def arrange(self, ids: Ints, seeds: Ints) -> Floats:
        count, names = len(self.things), list(self.things)
        arm, picks, order, rest = np.split(uniform(seeds, 12 + 3 * count), [3, 6, 12], axis=1)
        rest = rest.reshape(-1, count, 3)
        self._starts[ids] = _CELLS[order.argsort(axis=1)[:, :count]] + _JITTER * (2 * rest[..., :2] - 1)
        for number, name in enumerate(names):
            self.world.put(ids, name, self._starts[ids, number], 2 * np.pi * rest[:, number, 2])
        cube, spot, wording = (picks * [len(_CUBES), len(_SPOTS), len(self._wordings)]).astype(int).T
        self.cube[ids], self.spot[ids] = (cube + self._swap) % len(_CUBES), len(_CUBES) + spot
        for env, words in zip(ids, wording, strict=True):
            self._said[env] = self._wordings[words].format(cube=names[self.cube[env]], spot=names[self.spot[env]])
        return first_pose(arm)

    def instructions(self, ids: Ints) -> np.ndarray:
        return self._said[ids]

    def is_done(self, ids: Ints, height: Floats) -> Bools:
        moved = np.linalg.norm(self.world.places(ids)[..., :2] - self._starts[ids], axis=2) > _NUDGE
        return np.asarray(super().is_done(ids, height) & (moved.sum(axis=1) == 1))


class LanguageExpert(Carrier):
    obstacle_height = 2 * CUBE_HALF - 0.002
