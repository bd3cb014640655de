"""What the controller needs from a robot. Each module here offers one kind."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from robopolicy.arrays import Floats, Pixels
from robopolicy_deploy.limits import Limits

Torque = Literal["on", "off", "unknown"]
OVERHEAT = "overheat"


class LinkError(Exception):
    """The robot gave no answer that can be believed."""


@dataclass(frozen=True)
class Reading:
    state: Floats  # (S,), beginning with the commanded joints
    alarms: dict[str, list[int]] = field(default_factory=dict)  # joint numbers, by kind of alarm
    images: dict[str, Pixels] = field(default_factory=dict)  # from a simulator, as are the rest
    success: bool | None = None  # how the episode has just ended
    instruction: str = ""


class Robot(Protocol):
    """It is connected when it is made. Any method may raise a LinkError, or a UserError to refuse."""

    limits: Limits
    torque: Torque

    def read(self) -> Reading: ...

    def send(self, goal: Floats) -> None: ...

    def arm(self) -> Floats:
        """Get ready to move, without moving. Returns the goal that now holds the robot."""

    def release(self) -> None:
        """Switch the torque off."""

    def reconnect(self) -> None:
        """After the link was lost. It must leave the torque as it is."""
