"""Pick and place: a 25 mm cube at a random pose goes to a marked spot at a random place."""

from pathlib import Path
from typing import ClassVar

import mujoco
import numpy as np

from robopolicy.arrays import Bools, Floats, Ints, Pixels
from robopolicy.calibration import JOINTS, NAMES
from robopolicy.contracts import Observation, Step
from robopolicy.seeds import uniform
from robopolicy.spec import ImageSize, Spec
from robopolicy_sims.raycast import RayCaster
from robopolicy_sims.scene import load_scene
from robopolicy_sims.so101.kinematics import from_radians, jaw_heading, reach, to_radians

FPS = 30

# Metres and seconds.
CUBE_HALF = 0.0125
TOLERANCE = 0.012
_AREA = np.array([[0.16, -0.10], [0.28, 0.10]])  # corners of where the cube and the spot can be
_LEAST_APART = 0.06
_HOME = np.array([0.19, 0.0, 0.10])  # the tool's start, give or take _HOME_SPREAD
_HOME_SPREAD = 0.01
_LIFTED = 0.008  # above the table: pushing the cube there is not placing it
_REST_SPEED = 0.01  # of the cube's centre, and of its faces as it turns
_REST_STEPS = 5

# What only the simulator knows, in order: each name with its width.
SIM_STATE = {
    "tool": 3,
    "cube_from_tool": 3,
    "spot_from_cube": 2,
    "cube_height": 1,
    "cube_turn": 2,  # cosine and sine of four times the angle from the jaws to the cube's faces
    "cube_tilt": 1,
    "cube_velocity": 3,
    "joint_velocity": 6,
    "jaw_touches": 2,
    "was_lifted": 1,
}


class PickPlace:
    """Success: the cube was lifted, and now rests on the table within 12 mm of the spot, with the arm off it."""

    CAMERAS: ClassVar = {"front": (64, 64), "wrist": (64, 64)}
    instruction = "Put the red cube on the green spot."
    max_steps = 8 * FPS

    def __init__(self, num_envs: int, cameras: dict[str, ImageSize], threads: int) -> None:
        self.num_envs = num_envs
        self.spec = Spec(
            state=NAMES,
            action=NAMES,
            fps=FPS,
            units="degrees",
            action_mode="absolute",
            cameras=cameras,
            sim_state=tuple(f"{name}.{i}" for name, width in SIM_STATE.items() for i in range(width)),
        )
        self.batch = batch = load_scene(Path(__file__).with_suffix(".xml"), num_envs, threads)
        self.model = batch.model
        self.action_limits = from_radians(self.model.actuator_ctrlrange.T).astype(np.float32)
        self._substeps = round(1 / (FPS * self.model.opt.timestep))
        self._caster = RayCaster(self.model, batch)
        arm = len(JOINTS)
        self._angles, self._cube = batch.qpos[:, :arm], batch.qpos[:, arm:]
        self._joint_velocity, self._cube_velocity = batch.qvel[:, :arm], batch.qvel[:, arm:]
        self._spot, self._tool = batch.mocap_pos[:, 0, :2], batch.site("tool").xpos
        self._cube_axes = batch.body("cube").xmat
        self._touches = batch.sensordata  # contact counts with the cube: whole arm, fixed jaw, moving jaw
        self._steps, self._steps_at_rest = np.zeros((2, num_envs), np.int64)
        self._was_lifted = np.zeros(num_envs, bool)

    @property
    def home(self) -> Floats:
        """The middle (A,) of the poses that the arm starts in."""
        return from_radians(np.append(reach(_HOME[None], np.zeros(1)), 0))

    def reset(self, ids: Ints, seeds: Ints, joints: Floats | None = None) -> None:
        """With `joints` (B, A), the arm starts there instead of where the seeds say."""
        tries = 24  # for a spot far enough from the cube; each succeeds more often than not
        draws = uniform(seeds, 6 + 2 * tries)
        places = _AREA[0] + draws[:, 4:].reshape(-1, 1 + tries, 2) * (_AREA[1] - _AREA[0])
        cube, spots = places[:, 0], places[:, 1:]
        first_apart = (np.linalg.norm(spots - cube[:, None], axis=2) >= _LEAST_APART).argmax(axis=1)
        half_turn = np.pi * draws[:, 3]
        arm = reach(_HOME + _HOME_SPREAD * (2 * draws[:, :3] - 1), np.zeros(len(ids)))

        self.batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        self._angles[ids, :5] = arm
        if joints is not None:
            self._angles[ids] = to_radians(joints)
        self.batch.ctrl[ids] = self._angles[ids]
        self._cube[ids, :2] = cube
        self._cube[ids, 3], self._cube[ids, 6] = np.cos(half_turn), np.sin(half_turn)
        self._spot[ids] = spots[np.arange(len(ids)), first_apart]
        self.batch.forward(ids)
        self._steps[ids], self._steps_at_rest[ids], self._was_lifted[ids] = 0, 0, False

    def step(self, ids: Ints, actions: Floats) -> Step:
        actions = np.clip(actions, *self.action_limits)
        self.batch.ctrl[ids] = to_radians(actions)
        self.batch.step(ids, self._substeps)
        self._steps[ids] += 1

        cube, velocity = self._cube[ids, :3], np.abs(self._cube_velocity[ids])
        height = cube[:, 2] - CUBE_HALF
        diverged = ~(np.abs(self.batch.qvel[ids]).max(axis=1) < 1e4)
        self._was_lifted[ids] |= (height > _LIFTED) & self._touches[ids, 1:].all(axis=1)
        placed = (
            self._was_lifted[ids]
            & (np.linalg.norm(cube[:, :2] - self._spot[ids], axis=1) <= TOLERANCE)
            & (np.abs(height) < 0.001)
            & (self._touches[ids, 0] == 0)
            & (np.maximum(velocity[:, :3], CUBE_HALF * velocity[:, 3:]).max(axis=1) < _REST_SPEED)
        )
        self._steps_at_rest[ids] = (self._steps_at_rest[ids] + 1) * placed
        success = self._steps_at_rest[ids] >= _REST_STEPS
        if diverged.any():  # Leave finite numbers behind for the last observation.
            self.batch.reset(ids[diverged])
        truncated = ~success & (diverged | (self._steps[ids] >= self.max_steps))
        reward = success.astype(np.float32)
        return Step(actions, reward, success, terminated=success, truncated=truncated, score=reward)

    def power(self, ids: Ints, on: Bools) -> None:
        """Switch each servo's torque (A,) on or off. Without it, a joint gives way to gravity."""
        for field in ("actuator_gainprm", "actuator_biasprm"):
            self.batch.expand(field)[ids] = getattr(self.model, field) * on[:, None]

    def observe(self, ids: Ints) -> Observation:
        # A step leaves poses one physics step behind the joints; this brings cameras and tool level with them.
        self.batch.forward(ids, stage=mujoco.mjtStage.mjSTAGE_POS)
        images = {name: self._caster.render(name, size, ids)[:, None] for name, size in self.spec.cameras.items()}
        return Observation(from_radians(self._angles[ids]).astype(np.float32)[:, None], images, self._sim_state(ids))

    def render(self, ids: Ints) -> Pixels:
        return self._caster.render("overview", (240, 320), ids)

    def _sim_state(self, ids: Ints) -> Floats:
        cube, tool, axes = self._cube[ids, :3], self._tool[ids], self._cube_axes[ids].reshape(-1, 3, 3)
        # The fourth power makes all sides of the cube alike; whichever axis points up adds next to nothing.
        sides = ((axes[:, 0] + 1j * axes[:, 1]) ** 4).sum(axis=1) / 2
        turn = sides * np.exp(-4j * jaw_heading(self._angles[ids]))
        parts = {
            "tool": tool,
            "cube_from_tool": cube - tool,
            "spot_from_cube": self._spot[ids] - cube[:, :2],
            "cube_height": cube[:, 2] - CUBE_HALF,
            "cube_turn": np.stack([turn.real, turn.imag], axis=1),
            "cube_tilt": 1 - np.abs(axes[:, 2]).max(axis=1),
            "cube_velocity": self._cube_velocity[ids, :3],
            "joint_velocity": self._joint_velocity[ids],
            "jaw_touches": self._touches[ids, 1:] > 0,
            "was_lifted": self._was_lifted[ids],
        }
        return np.column_stack([parts[name] for name in SIM_STATE]).astype(np.float32)


def split_sim_state(sim_state: Floats) -> dict[str, Floats]:
    return dict(zip(SIM_STATE, np.split(sim_state, np.cumsum(list(SIM_STATE.values()))[:-1], axis=1), strict=True))
