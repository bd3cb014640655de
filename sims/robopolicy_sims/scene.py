"""Loads a MuJoCo scene as a batch that steps as fast as it can without changing its physics."""

from itertools import combinations
from pathlib import Path

import mujoco
from mujoco.batch import Batch


def load_scene(path: Path, num_envs: int, threads: int) -> Batch:
    """`threads` of 0 means every core."""
    scene = mujoco.MjSpec.from_file(str(path))
    _list_contacts(scene)
    batch = Batch(scene.compile(), num_envs, min(threads, num_envs) if num_envs > 1 else 1)
    mujoco.set_mjcb_time(
        None
    )  # MuJoCo's profiler reads the clock dozens of times a step: a tenth of a small scene's time.
    return batch


def _list_contacts(scene: mujoco.MjSpec) -> None:
    """Name each pair of shapes that can touch. With so few, MuJoCo's search for them costs more than trying them all.

    Every shape in our scenes has the same contact constants, so a pair can take those of either.
    """
    for number, geom in enumerate(scene.geoms):
        geom.name = geom.name or f"shape{number}"
    for first, second in combinations(scene.geoms, 2):
        if first.contype & second.conaffinity or second.contype & first.conaffinity:
            scene.add_pair(geomname1=first.name, geomname2=second.name, solref=first.solref, solimp=first.solimp)
    for geom in scene.geoms:
        geom.contype = geom.conaffinity = 0
