"""`robopolicy deploy`."""

import math
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import platformdirs

from robopolicy.calibration import ArmUnits
from robopolicy.cli import rigs
from robopolicy.cli.arguments import PathArgument, require_positive
from robopolicy.cli.policies import load
from robopolicy.cli.signals import on_termination
from robopolicy.errors import UserError
from robopolicy.progress import note
from robopolicy.seeds import require_seed
from robopolicy.spec import Spec
from robopolicy_deploy.controller import Poses
from robopolicy_deploy.ctl import claimed, listening, socket_path
from robopolicy_deploy.daemon import Daemon, Setup
from robopolicy_deploy.episodes import Recorder
from robopolicy_deploy.page import page
from robopolicy_deploy.robots.so101 import ACCELERATION, SPEED
from robopolicy_deploy.status import Status

_SIMULATED_EPISODES = 5


class Deployed(Status):
    @property
    def exit_status(self) -> int:
        return int(self.fault is not None)


def deploy(
    policy: PathArgument,
    /,
    *,
    robot: str,
    port: str | None = None,
    calibration: PathArgument | None = None,
    camera: rigs.CameraArguments = (),
    units: ArmUnits | None = None,
    start: bool = False,
    seconds: float | None = None,
    episodes: int | None = None,
    task: str | None = None,
    home: str | None = None,
    rest: str | None = None,
    max_speed: float = SPEED,
    max_acceleration: float = ACCELERATION,
    record: PathArgument | None = None,
    no_record: bool = False,
    instruction: str = "",
    fps: int | None = None,
    robot_config: PathArgument | None = None,
    allow_frozen_cameras: bool = False,
    inference_delay: float = 0.0,
    socket: PathArgument | None = None,
    page_port: int = 0,
    seed: int = 0,
) -> Deployed:
    """Run a policy on a robot, under limits, until interrupted. When this ends, the arm holds still with its torque on.

    Args:
        policy: a bundle, a run, a LeRobot checkpoint or a ws:// server.
        robot: so101, so100, sim, or the type of any other LeRobot robot.
        port: an SO arm's serial port.
        calibration: its file from lerobot-calibrate.
        camera: a camera's name in the policy, and a device number, path or stream; add @640x480 to ask for a size.
        units: those of the policy's data, if it does not record them.
        start: begin an episode at once, instead of on `robopolicy ctl start`. sim always does.
        seconds: end after this long.
        episodes: end after this many; for sim, 5 unless --seconds is given.
        task: for sim; see `robopolicy list tasks`.
        home: move slowly to this pose before each episode: one number a joint, with commas between.
        rest: the pose in which parking lets the arm go; by default, the one in which it was found limp.
        max_speed: of an SO arm's joints, in degrees a second.
        max_acceleration: the same, in degrees a second squared.
        record: the folder in which each run of the daemon leaves a dataset; by default, one in the user's data folder.
        no_record: record nothing, as sim does without --record.
        instruction: what to tell a policy or a server that reads one. It is recorded with each episode.
        fps: declare the rate of a LeRobot checkpoint, or of a server that does not say.
        robot_config: for any other robot, a YAML file of its LeRobot `config` and its `limits`.
        allow_frozen_cameras: accept a camera that repeats one image, as a simulator's may.
        inference_delay: seconds to add to each chunk's time, to rehearse a slower machine.
        socket: for `robopolicy ctl`; only a second daemon needs its own.
        page_port: of the local page; any free one by default.
        seed: sets the policy's noise, and for sim the starts, which are those of `eval` with the same seed.
    """
    require_positive(
        episodes=episodes, seconds=seconds, fps=fps, max_speed=max_speed, max_acceleration=max_acceleration
    )
    require_seed(seed)
    if not 0 <= inference_delay <= 10:
        raise UserError(f"--inference-delay must be from 0 to 10 seconds, not {inference_delay}.")
    simulated = robot == "sim"
    if robot not in rigs.SO_ARMS and (port or calibration or (max_speed, max_acceleration) != (SPEED, ACCELERATION)):
        raise UserError(
            f"--port, --calibration, --max-speed and --max-acceleration are for so101 and so100, not {robot}."
        )
    if task and not simulated:
        raise UserError(f"--task is for --robot sim. To say what {robot} is doing, use --instruction.")
    if camera and simulated:
        raise UserError("--robot sim has its task's own cameras, so it takes no --camera.")
    if simulated:
        rig = rigs.simulation(task, seed, instruction)
        episodes = episodes or (None if seconds else _SIMULATED_EPISODES)
    elif robot in rigs.SO_ARMS:
        rig = rigs.so_arm(port, calibration, units, fps, max_speed, max_acceleration)
    else:
        rig = rigs.other_robot(robot, robot_config, units, fps)
    poses = Poses(rigs.pose("--home", home, rig.spec.action), rigs.pose("--rest", rest, rig.spec.action))
    if not (record or simulated):
        record = platformdirs.user_data_path("robopolicy") / "recordings"
    recordings = Path(record).resolve() if record and not no_record else None
    if recordings:
        recordings.mkdir(parents=True, exist_ok=True)  # so that a bad place is refused before any episode is lost

    with ExitStack() as stack:
        stack.enter_context(claimed(socket_path(socket)))
        setup = Setup(
            policy=str(policy),
            load=partial(load, task=task, fps=fps, instruction=instruction),
            robot=rig.spec,
            fixed_rate=simulated or fps is not None,
            connect=rig.connect,
            calibration=rig.calibration,
            cameras=stack.enter_context(rigs.opened_cameras(camera, allow_frozen_cameras)),
            poses=poses,
            recorder=partial(_recorder, recordings, robot, instruction) if recordings else None,
            recording=str(recordings) if recordings else None,
            instructs=simulated,
            start=start or simulated,
            restart=simulated,
            episodes=episodes or math.inf,
            seconds=seconds or math.inf,
            inference_delay=inference_delay,
            seed=seed,
        )
        daemon = Daemon(setup)

        def ready() -> None:
            stack.enter_context(listening(socket_path(socket), daemon.command))
            daemon.page = stack.enter_context(page(daemon, page_port))
            if sys.stderr.isatty():  # The token stays out of logs.
                note(f"Page: {daemon.page}" + ("" if setup.start else "\n`robopolicy ctl start` begins an episode."))

        stack.enter_context(on_termination(daemon.shut_down))
        status = daemon.run(ready)
    return Deployed(**{name: getattr(status, name) for name in status.__struct_fields__})


def _recorder(folder: Path, robot: str, instruction: str, spec: Spec) -> Recorder:
    from robopolicy_datasets.live import LiveRecorder  # only in the process that records

    return LiveRecorder(folder, spec, robot, instruction)
