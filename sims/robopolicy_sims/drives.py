"""A batch of simulated position servos, in a robot's units, with the flaws of real ones."""

import mujoco
import numpy as np
from mujoco.batch import Batch

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy.errors import UserError

LONGEST_LATENCY = 10  # control steps


class Drives:
    """A hinge speaks degrees. A gripper, or any other actuator, speaks 0 to 100 over its range.

    Attributes:
        in_degrees: (A,), which of them speak degrees.
        latency: (N,) control steps before a goal takes effect.
        offset: (N, A), by which each joint settles beyond its goal.
        miscalibration: (N, A), by which both goals and readings lie above the true angle.
        backlash: (N, A), the whole play between the servo, which holds the encoder, and its link.
    """

    def __init__(self, batch: Batch, fps: int) -> None:
        self._batch, self._fps, model = batch, fps, batch.model
        self._on_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        self._joints = model.actuator_trnid[self._on_joint, 0]
        names = [
            model.joint(target).name if on_joint else model.actuator(number).name
            for number, (on_joint, target) in enumerate(zip(self._on_joint, model.actuator_trnid[:, 0], strict=True))
        ]
        self.names = tuple(f"{name}.pos" for name in names)
        low, high = model.actuator_ctrlrange.T
        unfit = [name for name, fit in zip(names, _is_servo(model), strict=True) if not fit]
        if unfit or not names:
            found = f"{', '.join(unfit)} is not" if names else "it has none"
            raise UserError(f"An arm's actuators must be position servos with a ctrlrange, and {found}.")

        self.last_link = int(model.jnt_bodyid[self._joints[-1]])
        in_degrees = self._on_joint & ["gripper" not in name for name in names]
        in_degrees[self._on_joint] &= model.jnt_type[self._joints] == mujoco.mjtJoint.mjJNT_HINGE
        self.in_degrees: Bools = in_degrees
        self._control_per_unit = np.where(in_degrees, np.pi / 180, (high - low) / 100)
        self._control_at_zero = np.where(in_degrees, 0, low)
        self._control_per_length = -model.actuator_biasprm[:, 1] / model.actuator_gainprm[:, 0]
        self.limits: Floats = self._to_units(model.actuator_ctrlrange.T).astype(np.float32)
        self._lengths, self._dofs = batch.actuator_length, model.jnt_dofadr[self._joints]

        count = batch.nsim
        self.latency = np.zeros(count)
        self.offset, self.miscalibration, self.backlash, self._play, self._link_goal = np.zeros((5, count, model.nu))
        self._goals = np.zeros((count, LONGEST_LATENCY + 2, model.nu))  # newest first

    def tune(self, ids: Ints, gain: Floats, damping: Floats, friction: Floats) -> None:
        """Scale the model's constants by factors (B, A)."""
        batch, model = self._batch, self._batch.model
        for field in ("actuator_gainprm", "actuator_biasprm"):
            batch.expand(field)[ids] = getattr(model, field) * gain[..., None]
        for field, factor in (("dof_damping", damping), ("dof_frictionloss", friction)):
            batch.expand(field)[np.ix_(ids, self._dofs)] = getattr(model, field)[self._dofs] * factor[:, self._on_joint]

    def power(self, ids: Ints, on: Bools) -> None:
        """Switch each servo's torque (A,) on or off. Without it, a joint gives way to gravity."""
        model = self._batch.model
        self._batch.expand("actuator_forcelimited")[ids] = model.actuator_forcelimited | ~on
        self._batch.expand("actuator_forcerange")[ids] = model.actuator_forcerange * on[:, None]

    def start(self, ids: Ints, readings: Floats, speeds: Floats | None = None) -> None:
        """Put the joints where they read `readings` (B, A), and tell them to stay. `speeds` are in units a second."""
        angles, model = readings - self.miscalibration[ids], self._batch.model
        self._goals[ids], self._link_goal[ids], self._play[ids] = (readings - self.offset[ids])[:, None], angles, 0
        self._batch.ctrl[ids] = controls = self._to_controls(angles)
        self._batch.qpos[np.ix_(ids, model.jnt_qposadr[self._joints])] = self._to_joints(controls)
        if speeds is not None:
            self._batch.qvel[np.ix_(ids, self._dofs)] = self._to_joints(speeds * self._control_per_unit)

    def remember(self, ids: Ints, goals: Floats) -> None:
        """Note goals (B, A) as sent, without acting on any."""
        self._goals[ids] = np.concatenate([goals[:, None], self._goals[ids, :-1]], axis=1)

    def command(self, ids: Ints, goals: Floats) -> None:
        self.remember(ids, goals)
        part, whole = np.modf(np.minimum(self.latency[ids], LONGEST_LATENCY))
        newer, older = (self._goals[ids, whole.astype(int) + back] for back in (0, 1))
        servo_goal = newer + part[:, None] * (older - newer) + self.offset[ids] - self.miscalibration[ids]
        half = self.backlash[ids] / 2
        self._link_goal[ids] = link_goal = np.clip(self._link_goal[ids], servo_goal - half, servo_goal + half)
        self._play[ids] = servo_goal - link_goal
        self._batch.ctrl[ids] = self._to_controls(link_goal)

    def angles(self, ids: Ints) -> Floats:
        """The true pose (B, A), as of the batch's last position stage."""
        return self._to_units(self._lengths[ids] * self._control_per_length)

    def read(self, ids: Ints) -> Floats:
        return np.asarray(self.angles(ids) + self.miscalibration[ids] + self._play[ids])

    def flaws(self, ids: Ints) -> dict[str, Floats]:
        """What a practised operator allows for: the goal that holds the true pose, less that pose, and the lag."""
        batch, model = self._batch, self._batch.model
        stiffness, damping = -batch.expand("actuator_biasprm")[ids, :, 1], batch.expand("dof_damping")[ids]
        sag = np.zeros((len(ids), model.nu))
        sag[:, self._on_joint] = batch.qfrc_bias[np.ix_(ids, self._dofs)]
        sag *= self._control_per_length / self._control_per_unit / stiffness
        settling = (damping[:, self._dofs] / stiffness[:, self._on_joint]).mean(axis=1) * self._fps
        goal_offset = self.miscalibration[ids] + self._play[ids] - self.offset[ids] + sag
        return {"goal_offset": goal_offset, "lag": self.latency[ids] + settling}

    def _to_controls(self, values: Floats) -> Floats:
        return values * self._control_per_unit + self._control_at_zero

    def _to_units(self, controls: Floats) -> Floats:
        return (controls - self._control_at_zero) / self._control_per_unit

    def _to_joints(self, controls: Floats) -> Floats:
        gear = self._batch.model.actuator_gear[:, 0]
        return np.asarray(controls / self._control_per_length / gear)[:, self._on_joint]


def _is_servo(model: mujoco.MjModel) -> Bools:
    pulls_back = (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE) & (model.actuator_biasprm[:, 1] < 0)
    return np.asarray(pulls_back & (np.ptp(model.actuator_ctrlrange, axis=1) > 0))
