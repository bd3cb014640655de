"""People as policies: at a keyboard, or at a leader arm. Each drives one environment, a step at a time."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from robopolicy.arrays import Floats
from robopolicy.calibration import NAMES, read_calibration
from robopolicy.contracts import Observation, Task, Timing
from robopolicy.errors import UserError, import_extra
from robopolicy.files import write_json
from robopolicy_sims.so101.kinematics import from_radians, reach
from robopolicy_sims.so101.task import HOME, So101Task

# For each axis, the keys that raise and lower it.
_KEY_PAIRS = ("qa", "ws", "ed", "rf", "tg", "yh", "uj", "ik", "ol", "1z", "2x", "3c")
_TOOL_KEYS = {"away": "ws", "left": "ad", "up": "rf", "turn": "qe", "open": "oc"}
_TOOL_SPEED = np.array([0.07, 0.07, 0.07, 1.0, 60])  # a second: metres, radians and gripper units
_TOOL_RANGE = np.array([(0.12, -0.16, 0.0105, -2, 0), (0.31, 0.16, 0.13, 2, 60)])
_JOINT_SPEED = 0.15  # of its range, a second


class Keyboard:
    """Steers the tool of one of our SO-101s, and otherwise each action value by itself.

    Attributes:
        axes: by name, the keys that raise and lower it.
        held: the keys that are down, which another thread sets.
    """

    timing = Timing(history=1, horizon=1, execute=1)

    def __init__(self, task: Task) -> None:
        self.spec, self.held = msgspec.structs.replace(task.spec, cameras={}, sim_state=()), ""
        self._steers_tool = isinstance(task, So101Task) and not task.stands
        names = [name or f"action {number}" for number, name in enumerate(task.spec.action)]
        if len(names) > len(_KEY_PAIRS):
            raise UserError(f"The keyboard drives up to {len(_KEY_PAIRS)} values, and this task has {len(names)}.")
        self.axes = _TOOL_KEYS if self._steers_tool else dict(zip(names, _KEY_PAIRS, strict=False))
        self._range = _TOOL_RANGE if self._steers_tool else task.action_limits
        self._speed = _TOOL_SPEED if self._steers_tool else _JOINT_SPEED * np.ptp(self._range, axis=0)
        self._goal: Floats = np.zeros(len(self.axes))

    def sample(self, observation: Observation, n: int = 1) -> Floats:
        assert observation.step is not None
        held = self.held
        push = np.array([(up in held) - (down in held) for up, down in map(list, self.axes.values())])
        if self.spec.action_mode != "absolute":
            return _chunk(np.clip(push * np.abs(self._range).max(axis=0) / 2, *self._range), n)
        if observation.step[0] == 0:
            self._goal = np.array([*HOME, 0, 9]) if self._steers_tool else observation.state[0, -1, : len(push)]
        self._goal = goal = np.clip(self._goal + push * self._speed / self.spec.fps, *self._range)
        if self._steers_tool:
            goal = np.append(from_radians(np.append(reach(goal[None, :3], goal[3:4]), 0))[:5], goal[4])
        return _chunk(goal, n)


class Leader:
    """An SO-100 or SO-101 leader, through LeRobot's teleoperator, which switches its torque off."""

    timing = Timing(history=1, horizon=1, execute=1)

    def __init__(self, task: Task, port: str, calibration: Path) -> None:
        self.spec = msgspec.structs.replace(task.spec, cameras={}, sim_state=())
        if self.spec.action != NAMES:
            raise UserError("A leader arm drives a task with one SO-101.")
        ranges, driver = read_calibration(calibration), import_extra("lerobot.teleoperators.so_leader", "lerobot")
        with tempfile.TemporaryDirectory() as folder:  # LeRobot finds a calibration only by the name of its file.
            write_json(Path(folder, "arm.json"), ranges)
            config = driver.SO101LeaderConfig(port, id="arm", calibration_dir=Path(folder), use_degrees=True)
            self._leader = driver.SO101Leader(config)
        try:  # Before `configure`, which would drop a follower that is on this port by mistake.
            self._leader.bus.connect()
            if not self._leader.is_calibrated:
                raise UserError(f"{calibration} is not the calibration of the arm on {port}. Give the leader's own.")
            self._leader.configure()
        except (ConnectionError, RuntimeError, UserError) as error:
            self.close()
            raise UserError(f"Cannot use the leader: {' '.join(str(error).split())}") from error

    def sample(self, observation: Observation, n: int = 1) -> Floats:
        pose = self._leader.get_action()
        return _chunk(np.array([pose[name] for name in NAMES]), n)

    def close(self) -> None:
        if self._leader.bus.is_connected:
            self._leader.bus.disconnect(disable_torque=False)


def _chunk(action: Floats, n: int) -> Floats:
    return np.tile(action.astype(np.float32), (1, n, 1, 1))
