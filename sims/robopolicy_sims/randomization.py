"""Varies each episode's physics and looks, as a function of its seed. The ranges here are those of `randomize=1`."""

import math

import numpy as np
from mujoco.batch import Batch

from robopolicy.arrays import Floats, Ints
from robopolicy.seeds import combine, uniform
from robopolicy_sims.drives import Drives
from robopolicy_sims.looks import Looks, plain_looks
from robopolicy_sims.scene import Thing, turned

_GREY = (0.3, 0.3, 0.3)
DISTRACTORS = {
    "distractor_slab": Thing(kind="mark", size=(0.06, 0.03, 0.02), colour=_GREY),
    "distractor_drum": Thing(kind="mark", shape="cylinder", size=0.035, colour=_GREY),
    "distractor_post": Thing(kind="mark", size=(0.02, 0.02, 0.05), colour=_GREY),
}
_UNLIKE = 0.5  # the least distance in RGB from any object's colour to that of the arm, the table or a distractor


class Draws:
    """Each call gives fresh numbers (B, *shape), which depend only on the seeds and on the calls before it."""

    def __init__(self, seeds: Ints, amount: float) -> None:
        self._seeds, self.amount, self._calls = seeds, amount, 0

    def between(self, low: float, high: float, *shape: int) -> Floats:
        self._calls += 1
        keys = combine(self._seeds, -100 - self._calls)
        return low + (high - low) * uniform(keys, math.prod(shape)).reshape(len(keys), *shape)

    def change(self, low: float, high: float, *shape: int) -> Floats:
        """Scaled by the amount of randomisation."""
        return self.amount * self.between(low, high, *shape)

    def factor(self, low: float, high: float, *shape: int) -> Floats:
        return np.exp(self.change(math.log(low), math.log(high), *shape))


class Randomizer:
    def __init__(
        self, batch: Batch, drives: Drives, looks: Looks, things: Ints, physical: float, visual: float, fps: int
    ) -> None:
        """`things` are the bodies of the task's own objects, whose colours carry meaning."""
        self._batch, self._drives, self._looks, self._fps = batch, drives, looks, fps
        self._physical, self._visual = physical, visual
        model = batch.model
        self._plain = plain_looks(model, 1)
        self._is_thing = np.isin(model.body_rootid, model.body_rootid[things])
        self._distractors = [model.body(name).mocapid[0] for name in DISTRACTORS if visual]

    def vary(self, ids: Ints, seeds: Ints, servos: Floats) -> None:
        """Call it after a reset. `servos` (3, A) are the factors on gain, damping and friction to vary about."""
        draws = Draws(seeds, self._physical)
        if self._physical:
            self._vary_servos(ids, draws, servos)
            self._vary_bodies(ids, draws)
        if self._visual:
            draws.amount = self._visual
            self._vary_cameras(ids, draws)
            self._vary_looks(ids, draws)
        self._batch.set_const(ids)

    def _vary_servos(self, ids: Ints, draws: Draws, servos: Floats) -> None:
        drives, (gain, damping, friction) = self._drives, servos
        count = len(gain)
        factors = draws.factor(0.5, 1.2, count), draws.factor(0.7, 1.4, count), draws.factor(0.5, 2, count)
        drives.tune(ids, gain * factors[0], damping * factors[1], friction * factors[2])
        drives.latency[ids] += draws.change(0, 0.035) * self._fps
        drives.backlash[ids], drives.miscalibration[ids] = draws.change(0, 0.5, count), draws.change(-1, 1, count)

    def _vary_bodies(self, ids: Ints, draws: Draws) -> None:
        batch, model = self._batch, self._batch.model
        mass = np.where(self._is_thing, draws.factor(0.5, 2, model.nbody), draws.factor(0.8, 1.25, model.nbody))
        batch.expand("body_mass")[ids] = model.body_mass * mass
        batch.expand("body_inertia")[ids] = model.body_inertia * mass[..., None]
        friction = draws.factor(0.6, 1.3, 1, 1)
        for field in ("geom_friction", "pair_friction") if model.npair else ("geom_friction",):
            batch.expand(field)[ids] = getattr(model, field) * friction

    def _vary_cameras(self, ids: Ints, draws: Draws) -> None:
        from scipy.spatial.transform import Rotation

        batch, model = self._batch, self._batch.model
        reach = np.where(model.cam_bodyid == 0, 0.008, 0.003)[:, None]  # One on the arm is screwed to it.
        batch.expand("cam_pos")[ids] = model.cam_pos + reach * draws.change(-1, 1, model.ncam, 3)
        tilt = Rotation.from_rotvec(draws.change(-1.5, 1.5, model.ncam, 3).reshape(-1, 3), degrees=True)
        aimed = Rotation.from_quat(np.tile(model.cam_quat, (len(ids), 1)), scalar_first=True) * tilt
        batch.expand("cam_quat")[ids] = aimed.as_quat(scalar_first=True).reshape(len(ids), -1, 4)

    def _vary_looks(self, ids: Ints, draws: Draws) -> None:
        looks, plain, model = self._looks, self._plain, self._batch.model
        colours, of_thing = plain.colours[0], self._is_thing[model.geom_bodyid]
        # Shapes that share a colour go on sharing one, which is never mistaken for an object's.
        paints, paint = np.unique(colours, axis=0, return_inverse=True)
        choices = draws.between(0.1, 1, len(paints) + 1, 12, 3)
        unlike = np.linalg.norm(choices[..., None, :] - colours[of_thing], axis=-1).min(axis=-1, initial=1) > _UNLIKE
        chosen = np.take_along_axis(choices, unlike.argmax(axis=2)[..., None, None], axis=2)[:, :, 0]
        kept = draws.between(0, 1, len(paints) + 1, 1) > 0.7 * self._visual
        kept[:, paint[model.geom(next(iter(DISTRACTORS))).id]] = False
        repainted = np.where(kept, np.vstack([paints, plain.sky]), chosen)
        tinted = colours + draws.change(-0.1, 0.1, len(paints), 3)[:, paint]
        looks.colours[ids] = np.where(of_thing[:, None], tinted, repainted[:, paint]).clip(0, 1)
        looks.sky[ids] = repainted[:, -1]
        looks.light[ids] = plain.light + draws.change(-0.15, 0.15, 3)
        looks.ambient[ids] = plain.ambient + draws.change(-0.2, 0.1)
        darker = draws.change(-0.2, 0.3, 1).clip(0, 1)
        looks.checks[ids] = np.hstack([draws.between(-30, 30, 2), darker])

        count = len(self._distractors)  # They stand to the sides of where the arm works.
        side = np.sign(draws.between(-1, 1, count)) * draws.between(0.14, 0.18, count)
        places = np.stack([draws.between(0.04, 0.26, count), side], axis=2)
        self._batch.mocap_pos[np.ix_(ids, self._distractors, [0, 1])] = places
        self._batch.mocap_quat[np.ix_(ids, self._distractors)] = turned(draws.between(0, np.pi, count))
