"""How each simulation in a batch is coloured and lit."""

from typing import NamedTuple

import mujoco
import numpy as np

from robopolicy.arrays import Floats

FAR = 10.0  # metres: the sky's depth, and the half size of an endless plane
SKY = (0.8, 0.84, 0.9)
_TOWARDS_LIGHT, _DIFFUSE, _AMBIENT = (0.36, -0.24, 0.9), 0.3, 0.7


class Looks(NamedTuple):
    """A surface shows its colour times `ambient + light . normal`."""

    colours: Floats  # (N, geoms, 3)
    light: Floats  # (N, 3)
    ambient: Floats  # (N,)
    sky: Floats  # (N, 3)
    checks: Floats  # (N, 3): a table's checks a metre, along and across x, and how much darker the dark ones are


def plain_looks(model: mujoco.MjModel, count: int) -> Looks:
    colours = model.geom_rgba[:, :3].copy()
    # As in MuJoCo, a material counts only where the shape's own colour is left at its default.
    by_material = (model.geom_matid >= 0) & (colours == 0.5).all(axis=1)
    colours[by_material] = model.mat_rgba[model.geom_matid[by_material], :3]
    values = (colours, _DIFFUSE * np.array(_TOWARDS_LIGHT), _AMBIENT, SKY, (0, 0, 0))
    return Looks(*(np.repeat(np.array(value, np.float32)[None], count, axis=0) for value in values))
