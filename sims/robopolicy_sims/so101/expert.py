"""A scripted demonstrator for pick and place that moves like a person at a leader arm."""

import msgspec
import numpy as np

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Timing
from robopolicy.seeds import combine, uniform
from robopolicy.spec import Spec
from robopolicy_sims.so101.kinematics import PAN_AXIS, from_radians, jaw_heading, reach, to_radians
from robopolicy_sims.so101.pick_place import CUBE_HALF, TOLERANCE, split_sim_state

_OPEN, _CLOSED = 42.0, 8.0  # gripper units; the jaws meet the cube at about 15
_CLEARANCE = 0.012  # metres between the fixed jaw and the cube on the way down
_TRAVEL_HEIGHT = 0.04  # metres above grasping height
_ABOVE_CENTRE = 0.002  # metres; keeps the fingertips off the table
_GAIN, _SPEED = 0.15, 0.0042  # each step covers this share of the way, up to this many metres
_GRIP_SPEED = 2.5  # gripper units a step


class PickPlaceExpert:
    """Steers the tool towards a target that follows from the simulator's state, so it recovers from any slip.

    Each episode has its own pace and its own drifting aim, which is worse far from the target than near it.
    """

    timing = Timing(history=1, horizon=1, execute=1)

    def __init__(self, spec: Spec) -> None:
        self.spec = msgspec.structs.replace(spec, cameras={})

    def sample(self, observation: Observation, n: int = 1) -> Floats:
        assert observation.sim_state is not None and observation.episode is not None and observation.step is not None
        known = split_sim_state(observation.sim_state)
        joints = observation.state[:, -1]
        tool, heading, gripper = known["tool"], jaw_heading(to_radians(joints)), joints[:, 5]
        to_cube, to_spot = known["cube_from_tool"], known["spot_from_cube"]
        height = known["cube_height"][:, 0]
        habits = uniform(combine(observation.episode, -1), 13)
        pace = 0.8 + 0.4 * habits[:, 0]
        drift = _drift(habits[:, 1:], observation.step / self.spec.fps)

        off_spot = np.linalg.norm(to_spot, axis=1)
        delivered = (off_spot < 0.75 * TOLERANCE) & (height < 0.002) & (known["was_lifted"][:, 0] > 0)
        holding = known["jaw_touches"].all(axis=1) & (gripper < _OPEN / 2) & ~delivered

        # Fetching: turn the jaws to the cube's nearest faces, and come down a funnel that narrows to the cube.
        turn = np.arctan2(known["cube_turn"][:, 1], known["cube_turn"][:, 0]) / 4
        roll = heading + turn - np.arctan2(tool[:, 1], tool[:, 0] - PAN_AXIS)
        turn -= np.pi / 2 * np.sign(roll) * (np.abs(roll) > 1.3)  # Never wind the wrist far round.
        across = np.stack([np.cos(heading + turn), np.sin(heading + turn)], axis=1)
        above = -to_cube[:, 2] - _ABOVE_CENTRE
        down = (above < 0.005) & (np.linalg.norm(to_cube[:, :2], axis=1) < _CLEARANCE + 0.007)
        fetch = to_cube[:, :2] - across * np.where(down, 0.002, _CLEARANCE)[:, None]
        misfit = np.linalg.norm(fetch, axis=1) + 0.02 * np.abs(turn)
        fetch_rise = np.where(down, 0, _funnel(misfit)) - above

        move = np.column_stack([fetch, fetch_rise])
        carry_height = np.maximum(_funnel(off_spot), 0.015 * (known["was_lifted"][:, 0] == 0))
        carry = np.column_stack([to_spot * np.clip(height / 0.01, 0.3, 1)[:, None], carry_height - height - 0.001])
        move = np.where(holding[:, None], carry, move)
        # Letting go: ease the fixed jaw off the cube, and rise once the other is clear.
        leave = np.column_stack([fetch - across * 0.003, np.where(gripper > 0.75 * _OPEN, 0.03, 0) - above])
        move = np.where(delivered[:, None], leave, move)

        distance = np.linalg.norm(move, axis=1, keepdims=True)
        move += drift[:, :3] * (0.0015 + 0.15 * distance) * [1, 1, 0.5]
        stride = np.minimum(_GAIN, _SPEED / np.maximum(distance, 1e-6)) * pace[:, None]
        turn = np.where(holding | delivered, 0, turn + 0.08 * drift[:, 3])
        target = tool + stride * move
        target[:, 2] = np.maximum(target[:, 2], CUBE_HALF - 0.002)
        arm = reach(target, heading + np.clip(0.15 * turn, -0.04, 0.04))

        action = from_radians(np.column_stack([arm, np.zeros(len(arm))]))
        closing = (holding | down) & ~delivered
        grip = np.where(closing, _CLOSED, _OPEN) - gripper
        action[:, 5] = gripper + np.where(holding, grip, np.clip(grip, -_GRIP_SPEED * pace, _GRIP_SPEED * pace))
        return np.repeat(action[:, None, None], n, axis=1).astype(np.float32)


def _funnel(misfit: Floats) -> Floats:
    """The height to keep, in metres, while `misfit` metres from being lined up."""
    return np.clip(1.5 * (misfit - 0.005), 0, _TRAVEL_HEIGHT)


def _drift(draws: Floats, seconds: Floats) -> Floats:
    """Four slow wobbles (B, 4), each of size about 1, from twelve uniform draws an episode."""
    frequency, phase, bias = np.split(draws, 3, axis=1)
    return np.sin(2 * np.pi * ((0.3 + 0.9 * frequency) * seconds[:, None] + phase)) + (bias - 0.5)  # type: ignore[no-any-return]
