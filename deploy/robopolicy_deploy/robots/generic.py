"""Any LeRobot robot whose actions are joint positions. Only the limits guard it: its driver's habits stay its own."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from robopolicy.arrays import Floats
from robopolicy.errors import UserError, import_extra, look_up
from robopolicy.recipes import Rate, read_yaml
from robopolicy.spec import Spec
from robopolicy_deploy.limits import Limits
from robopolicy_deploy.robots import LinkError, Reading, Torque

_Position = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_LEAD_SECONDS = 0.25  # at full speed


class JointLimits(msgspec.Struct, forbid_unknown_fields=True):
    low: _Position
    high: _Position
    speed: Rate
    acceleration: Rate
    gripper: bool = False


class RobotFile(msgspec.Struct, forbid_unknown_fields=True):
    limits: dict[str, JointLimits]  # by action name, in the policy's order
    config: dict[str, Any] = {}  # LeRobot's own fields for this robot


def read_robot_file(path: Path) -> RobotFile:
    try:
        file = msgspec.convert(read_yaml(path), RobotFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} does not describe a robot: {error}.") from error
    for name, joint in file.limits.items():
        if joint.low >= joint.high:
            raise UserError(f"In {path}, the low limit of {name} is not below its high one.")
    return file


class GenericRobot:
    def __init__(self, kind: str, file: RobotFile, spec: Spec) -> None:
        self._robot, self._names = _make(kind, file.config), list(file.limits)
        actions = self._robot.action_features
        if odd := [
            name for name in actions if not name.endswith(".pos") or name not in self._robot.observation_features
        ]:
            raise UserError(f"A {kind} cannot be held still by its goals: {', '.join(odd)} is not a measured position.")
        if set(actions) != set(self._names):
            raise UserError(f"A {kind} needs limits for exactly these: {', '.join(actions)}.")
        low, high, speed, acceleration, gripper = np.array([*map(msgspec.structs.astuple, file.limits.values())]).T
        self.limits = Limits(low, high, speed, acceleration, lead=np.where(gripper, np.inf, _LEAD_SECONDS * speed))
        self.torque: Torque = "unknown"
        try:
            self._connect()
        except LinkError as error:
            raise UserError(f"Cannot connect to the {kind}: {error}") from error

    def read(self) -> Reading:
        if self.torque != "off":  # Releasing disconnects it.
            with _driver():
                values = self._robot.get_observation()
            self._reading = Reading(np.array([values[name] for name in self._names], np.float64))
        return self._reading

    def send(self, goal: Floats) -> None:
        with _driver():
            self._robot.send_action(dict(zip(self._names, goal.tolist(), strict=True)))

    def arm(self) -> Floats:
        if self.torque == "off":
            self._connect()
        measured = self.read().state
        self.torque = "on"
        return measured

    def release(self) -> None:
        """Disconnecting is the one way to release that all of LeRobot's robots share."""
        with _driver():
            self._robot.disconnect()
        self.torque = "off"

    def reconnect(self) -> None:
        """Connecting again might cut the torque, so this only waits for the robot to answer."""
        self.read()

    def _connect(self) -> None:
        with _driver():
            self._robot.connect(calibrate=False)
            self.torque, calibrated = "unknown", self._robot.is_calibrated
        if not calibrated:
            raise UserError("The robot's calibration is missing, or differs from its motors'. Run lerobot-calibrate.")


def _make(kind: str, fields: dict[str, Any]) -> Any:
    robots = import_extra("lerobot.robots", "lerobot")
    for module in pkgutil.iter_modules(robots.__path__):  # Importing a robot is what registers it.
        with contextlib.suppress(ImportError):
            importlib.import_module(f"lerobot.robots.{module.name}")
    importlib.import_module("lerobot.utils.import_utils").register_third_party_plugins()
    look_up("robot", kind, dict.fromkeys(("so101", "so100", "sim")) | robots.RobotConfig.get_known_choices())
    try:
        config = importlib.import_module("draccus").decode(robots.RobotConfig, fields | {"type": kind})
        return robots.make_robot_from_config(config)
    except Exception as error:
        raise UserError(f"LeRobot cannot make a {kind} from this config: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each driver raises its own kinds, and none may end the control loop.
        raise LinkError(" ".join(str(error).split()) or type(error).__name__) from error
