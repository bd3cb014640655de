"""From the flags that `deploy` and `doctor` share to a robot and its cameras."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import tyro

from robopolicy.arrays import Floats
from robopolicy.calibration import NAMES, ArmUnits, Calibration, read_calibration
from robopolicy.cli.arguments import numbers
from robopolicy.cli.policies import USUAL_FPS
from robopolicy.errors import UserError
from robopolicy.spec import Spec
from robopolicy_deploy.cameras import Camera
from robopolicy_deploy.robots import Robot
from robopolicy_deploy.robots.so101 import So101

CameraArguments = Annotated[Sequence[str], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=SOURCE")]
SO_ARMS = ("so101", "so100", "so101_follower", "so100_follower")


@dataclass(frozen=True)
class Rig:
    spec: Spec
    connect: Callable[[Spec], Robot]
    calibration: Calibration | None = None


def so_arm(
    port: str | None,
    calibration: Path | str | None,
    units: ArmUnits | None,
    fps: int | None,
    speed: float,
    acceleration: float,
) -> Rig:
    if not port or not calibration:
        raise UserError(
            "An SO-100 or SO-101 needs --port, and --calibration with the file that lerobot-calibrate wrote."
        )
    ranges = read_calibration(Path(calibration))
    return Rig(_arm_spec(NAMES, units, fps), partial(So101, port, ranges, speed, acceleration), ranges)


def other_robot(kind: str, config: Path | str | None, units: ArmUnits | None, fps: int | None) -> Rig:
    from robopolicy_deploy.robots.generic import GenericRobot, read_robot_file

    if not config:
        raise UserError(
            f"--robot {kind} is not so101, so100 or sim. Any other LeRobot robot needs --robot-config, with its limits."
        )
    file = read_robot_file(Path(config))
    return Rig(_arm_spec(tuple(file.limits), units, fps), partial(GenericRobot, kind, file))


def simulation(task: str | None, seed: int, instruction: str) -> Rig:
    from robopolicy_deploy.robots.simulated import SimulatedRobot
    from robopolicy_sims import make_task

    if task is None:
        raise UserError("--robot sim needs --task. `robopolicy list tasks` shows them.")
    connect = partial(SimulatedRobot, partial(make_task, task, threads=1), seed, instruction)
    return Rig(make_task(task, 1).spec, connect)


@contextlib.contextmanager
def opened_cameras(arguments: Sequence[str], allow_frozen: bool) -> Iterator[list[Camera]]:
    sources: dict[str, str] = {}
    for argument in [arguments] if isinstance(arguments, str) else arguments:
        name, _, source = (part.strip() for part in argument.partition("="))
        name = name.removeprefix("observation.images.")
        if not name.replace("-", "_").replace(".", "_").isidentifier() or not source:
            raise UserError(f"--camera takes NAME=SOURCE, such as front=0, and not '{argument}'.")
        if name in sources:
            raise UserError(f"Camera '{name}' is given twice.")
        sources[name] = source
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Camera(*pair, allow_frozen))) for pair in sources.items()]


def pose(flag: str, text: str | None, names: Sequence[str]) -> Floats | None:
    return None if text is None else numbers(flag, text, names)


def _arm_spec(names: tuple[str, ...], units: ArmUnits | None, fps: int | None) -> Spec:
    return Spec(state=names, action=names, fps=fps or USUAL_FPS, units=units, action_mode="absolute")
