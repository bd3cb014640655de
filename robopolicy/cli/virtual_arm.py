"""`robopolicy virtual-arm`."""

import shlex
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import msgspec

from robopolicy.cli.arguments import require_positive
from robopolicy.cli.signals import on_termination
from robopolicy.errors import UserError
from robopolicy.files import write_json
from robopolicy.seeds import require_seed
from robopolicy_deploy.journal import log
from robopolicy_sims import make_task
from robopolicy_sims.so101.streams import streaming
from robopolicy_sims.so101.task import So101Task
from robopolicy_sims.so101.virtual_arm import REST, VirtualArm


class Rehearsed(msgspec.Struct):
    outcomes: list[bool]

    def __rich__(self) -> str:
        return f"{sum(self.outcomes)} of {len(self.outcomes)} episodes succeeded."


def virtual_arm(task: str, /, *, image_size: int = 256, seconds: float | None = None, seed: int = 0) -> Rehearsed:
    """Simulate an SO-101 behind a serial port, with its cameras, until interrupted. It prints how to deploy to it.

    Args:
        task: one of the so101 tasks of `robopolicy list tasks`.
        image_size: pixels on each side of the cameras' images.
        seconds: end after this long.
        seed: chooses where the objects lie.
    """
    require_positive(image_size=image_size, seconds=seconds)
    require_seed(seed)
    simulation = make_task(task, 1, image_size)
    if not isinstance(simulation, So101Task) or simulation.stands:
        raise UserError(f"The task '{task}' is not one of ours for a single SO-101. Try so101-pick-place.")
    result, stop = Rehearsed([]), threading.Event()

    def judged(success: bool) -> None:
        result.outcomes.append(success)
        log("outcome", f"{'Success' if success else 'Failure'}: {result.__rich__()}", success=success)

    arm = VirtualArm(simulation, seed, judged)
    with closing(arm.bus), streaming(arm) as cameras, tempfile.TemporaryDirectory() as folder, on_termination(stop.set):
        write_json(calibration := Path(folder, "virtual.json"), arm.calibration)
        flags = ["--robot", "so101", "--port", arm.bus.path, "--calibration", str(calibration)]
        flags += [word for name, address in cameras.items() for word in ("--camera", f"{name}={address}")]
        flags += [
            f"--{name}={','.join(f'{value + 0:g}' for value in pose)}"
            for name, pose in (("home", arm.home), ("rest", REST))
        ]
        log(
            "ready",
            f"The arm is ready. In another terminal:\nrobopolicy deploy POLICY {shlex.join(flags)}",
            flags=flags,
        )
        if seconds:
            timer = threading.Timer(seconds, stop.set)
            timer.daemon = True
            timer.start()
        arm.run(stop)
    return result
