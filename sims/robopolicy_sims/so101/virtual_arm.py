"""A simulated SO-101 that a real driver can drive, in real time, with someone who resets the table."""

import threading
import time
from collections.abc import Callable

import numpy as np

from robopolicy.arrays import Floats, Pixels
from robopolicy.calibration import JOINTS, TICKS_PER_DEGREE, Calibration, JointCalibration, TickScale
from robopolicy.contracts import all_ids
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy_sims.so101.servos import Register, ServoBus
from robopolicy_sims.so101.task import So101Task

REST = (0, -98, 92, 55, 0, 2)  # folded, in degrees
_ONE = all_ids(1)
_AT_HOME = 1.0  # degrees
_STILL_STEPS = 3  # at home, before the table is reset
_GRIPPER_TRAVEL = 110  # degrees


class VirtualArm:
    """It begins at its home pose with the torque on. An episode begins when it leaves home, and is judged by the task.

    Once it is home again, the objects move to the next of the starts that `eval` uses with this seed.
    """

    def __init__(self, task: So101Task, seed: int, on_outcome: Callable[[bool], None]) -> None:
        self.images: dict[str, Pixels] = {}
        self.new_frame = threading.Condition()
        self._task, self._seed, self._on_outcome = task, seed, on_outcome
        self._episodes, self._steps_at_home, self._phase = 0, 0, "ready"
        self.calibration = _calibration(task.action_limits)
        self._scale = TickScale(self.calibration, "degrees")
        self._joints = self.home = self._command = task.home.round()
        self.bus = ServoBus(self.calibration, self._scale.to_ticks(self.home).round().astype(np.int64))
        self.bus[Register.TORQUE] = 1
        self._set_table()
        self._observe()

    def run(self, stop: threading.Event) -> None:
        period, deadline = 1 / self._task.spec.fps, time.monotonic()
        while not stop.wait(max(0.0, deadline - time.monotonic())):
            self._step()
            self._observe()
            deadline = max(deadline + period, time.monotonic() - period)

    def _step(self) -> None:
        with self.bus.lock:
            powered, speed = self.bus[Register.TORQUE] != 0, np.abs(self.bus[Register.GOAL_SPEED])
            goal = self._scale.to_units(np.clip(self.bus[Register.GOAL], *self._scale.range))
        most = np.where(speed, speed, np.inf) / self._scale.ticks_per_unit / self._task.spec.fps
        self._command = np.where(powered, self._command + np.clip(goal - self._command, -most, most), self._joints)
        self._task.world.drives.power(_ONE, powered)

        at_home = np.abs(self._command - self.home).max() < _AT_HOME
        self._steps_at_home = self._steps_at_home + 1 if at_home else 0
        if self._phase == "judged" and self._steps_at_home >= _STILL_STEPS:
            self._episodes += 1
            self._set_table()
        if self._phase == "ready" and not at_home:
            self._set_table()  # again, which starts the task's clock
            self._phase = "running"
        step = self._task.step(_ONE, self._command[None])
        if self._phase == "running" and (step.terminated[0] or step.truncated[0]):
            self._phase = "judged"
            self._on_outcome(bool(step.success[0]))

    def _set_table(self) -> None:
        self._task.reset(_ONE, episode_seeds(Purpose.REPORT, self._seed, 1, first=self._episodes), self._joints[None])
        self._phase = "ready"

    def _observe(self) -> None:
        frame = self._task.observe(_ONE)
        self._joints = frame.state[0, 0]
        with self.bus.lock:
            self.bus[Register.POSITION] = self._scale.to_ticks(self._joints).round().astype(np.int64)
        with self.new_frame:
            self.images = {name: pixels[0, 0] for name, pixels in frame.images.items()}
            self.new_frame.notify_all()


def _calibration(limits: Floats) -> Calibration:
    """Ranges that are the model's own, centred on the encoders' middle."""
    half = np.append(np.abs(limits[:, :-1]).min(axis=0), _GRIPPER_TRAVEL / 2) * TICKS_PER_DEGREE
    return {
        joint: JointCalibration(number, 0, 0, 2048 - round(ticks), 2048 + round(ticks))
        for number, (joint, ticks) in enumerate(zip(JOINTS, half.tolist(), strict=True), 1)
    }
