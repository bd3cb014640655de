"""Fits each servo's gain, damping, friction and offset, and the arm's latency, to recorded commands and readings.

Recordings are cut into windows. In each, the simulated arm starts as the real one was and follows the same commands,
with nothing to touch. MuJoCo's least-squares solver, which `mujoco.sysid` also uses, minimises the gap in readings.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import minimize
from mujoco.batch import Batch

from robopolicy.arrays import Floats
from robopolicy.contracts import all_ids
from robopolicy.errors import UserError
from robopolicy_sims.drives import LONGEST_LATENCY, Drives
from robopolicy_sims.scene import compile_scene, read_mjcf
from robopolicy_sims.twin.file import Servo, Twin

_WINDOW_SECONDS = 1.0
_FITTED_WINDOWS, _TESTED_WINDOWS = 48, 512  # at most
_HELD_OUT = 0.25
_ITERATIONS = 25
# For the logarithms of gain, damping and friction, and for offsets in tens of a joint's units.
_LOWEST, _FIRST, _HIGHEST = np.array([(-7, -3, -3, -3), (-3, 0, 0, 0), (1, 3, 3, 3)], float)
_OFFSET_UNIT = 10
_ROBUST_SCALE = 1.0  # joint units; beyond it, as when the real arm touched something, an error counts for less
_PULL = 0.3  # towards the first guess, which decides whatever the recording does not


class Windows(NamedTuple):
    """(windows, steps, A). Each begins `LONGEST_LATENCY` steps before its simulation does."""

    readings: Floats
    commands: Floats


class Arm:
    def __init__(self, file: Path, fps: int) -> None:
        self._fps, self._model = fps, compile_scene(read_mjcf(file), fps)
        self._model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        self._batches: dict[int, tuple[Batch, Drives]] = {}
        drives = self._batch(1)[1]
        self.names, self.limits, self.in_degrees = drives.names, drives.limits, drives.in_degrees

    def errors(self, twins: Sequence[Twin], windows: Windows) -> Floats:
        """Simulated less recorded readings: (twins, windows, steps, A)."""
        readings, commands = (np.tile(values, (len(twins), 1, 1)) for values in windows)
        (batch, drives), ids, first = self._batch(len(readings)), all_ids(len(readings)), LONGEST_LATENCY
        tables = np.stack([twin.table(self.names) for twin in twins], axis=1).repeat(len(windows.readings), axis=1)
        batch.reset(ids)
        drives.tune(ids, *tables[:3])
        drives.offset[:] = tables[3]
        drives.latency[:] = np.repeat([twin.latency * self._fps for twin in twins], len(windows.readings))
        drives.start(ids, readings[:, first], (readings[:, first + 1] - readings[:, first - 1]) * self._fps / 2)
        simulated = []
        for step in range(readings.shape[1] - 1):
            if step < first:
                drives.remember(ids, commands[:, step])
                continue
            drives.command(ids, commands[:, step])
            batch.step(ids, round(1 / (self._fps * self._model.opt.timestep)))
            batch.forward(ids, stage=mujoco.mjtStage.mjSTAGE_POS)
            simulated.append(drives.read(ids))
        errors = np.stack(simulated, axis=1) - readings[:, first + 1 :]
        return np.asarray(errors.reshape(len(twins), -1, *errors.shape[1:]))

    def _batch(self, count: int) -> tuple[Batch, Drives]:
        if count not in self._batches:
            batch = Batch(self._model, count)
            self._batches[count] = batch, Drives(batch, self._fps)
        return self._batches[count]


def cut_windows(episodes: Sequence[tuple[Floats, Floats]], fps: int) -> tuple[Windows, Windows]:
    """Those to fit and those to test on, from each episode's readings and commands (T, A).

    The last quarter of the episodes is held out, or of the windows where there is one episode.
    """
    length = LONGEST_LATENCY + round(_WINDOW_SECONDS * fps) + 1
    groups = [[(number, at) for at in range(0, len(r) - length + 1, length)] for number, (r, _) in enumerate(episodes)]
    groups = [group for group in groups if group]
    if len(groups) == 1:
        groups = [[window] for window in groups[0]]
    if len(groups) < 2:
        raise UserError(f"A twin needs two stretches of motion of {length / fps:.1f} s each, and this data is shorter.")

    def spread(chosen: list[list[tuple[int, int]]], most: int) -> Windows:
        places = [window for group in chosen for window in group]
        picks = [places[at] for at in np.linspace(0, len(places) - 1, min(most, len(places))).astype(int)]
        return Windows(*np.stack([[values[at : at + length] for values in episodes[n]] for n, at in picks], axis=1))

    held_out = max(1, round(_HELD_OUT * len(groups)))
    return spread(groups[:-held_out], _FITTED_WINDOWS), spread(groups[-held_out:], _TESTED_WINDOWS)


def fit_servos(arm: Arm, windows: Windows, joints: Sequence[str], fps: int, advance: Callable[[float], None]) -> Twin:
    """`joints` are those that were recorded. `advance` is told the share of the iterations that is done."""
    columns = [arm.names.index(joint) for joint in joints]
    low, first, high = (
        np.append(np.tile(servo, len(joints)), latency)
        for servo, latency in ((_LOWEST, 0), (_FIRST, 1.5), (_HIGHEST, LONGEST_LATENCY))
    )

    def twin(values: Floats) -> Twin:
        rows = values[:-1].reshape(-1, 4)
        servos = np.column_stack([np.exp(rows[:, :3]), _OFFSET_UNIT * rows[:, 3]]).tolist()
        return Twin(latency=float(values[-1] / fps), servos={j: Servo(*s) for j, s in zip(joints, servos, strict=True)})

    def residuals(points: Floats) -> Floats:
        errors = arm.errors([twin(point) for point in points.T], windows)[..., columns].reshape(points.shape[1], -1)
        softened = errors / (1 + (errors / _ROBUST_SCALE) ** 2) ** 0.25
        return np.vstack([softened.T, _PULL * (points - first[:, None])])

    best, _ = minimize.least_squares(
        first,
        residuals,
        (low, high),
        eps=1e-3,
        xtol=1e-3,
        mu_factor=4,
        max_iter=_ITERATIONS,
        verbose=0,
        iter_callback=lambda trace: advance(len(trace) / _ITERATIONS),
    )
    return twin(best)
