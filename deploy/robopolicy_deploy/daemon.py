"""The daemon: joins the control process, the cameras, the policy's process and the operator.

Everything that happens arrives as an event on one queue, and only the thread that reads it changes any state.
"""

import math
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import msgspec
import numpy as np

from robopolicy.arrays import Pixels
from robopolicy.calibration import Calibration
from robopolicy.contracts import Observation, Policy, all_ids
from robopolicy.errors import UserError, look_up
from robopolicy.executor import History
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy.spec import Spec
from robopolicy_deploy.cameras import Camera
from robopolicy_deploy.children import Child, Ended
from robopolicy_deploy.control import QUIT, run_control
from robopolicy_deploy.controller import Poses
from robopolicy_deploy.episodes import Episodes, Recorder
from robopolicy_deploy.fit import require_fit
from robopolicy_deploy.inference import Loaded, run_inference
from robopolicy_deploy.journal import log, notify_systemd
from robopolicy_deploy.messages import Answer, Chunk, Fault, Order, Start, Tick
from robopolicy_deploy.robots import Robot
from robopolicy_deploy.status import Status, Timings

_ONE = all_ids(1)
_PATIENCE_SECONDS, _PATIENCE_CHUNKS = 1.0, 3  # for a chunk: this long, and the time of this many more
_RELOAD_SECONDS = 2.0
_ANSWER_SECONDS = 300.0  # A swap may load gigabytes.
_EXIT_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The callables are sent to other processes, so they must be picklable."""

    policy: str
    load: Callable[..., Policy]  # (policy, offered=spec)
    robot: Spec  # with any cameras of its own, and with units only if they are fixed or declared
    fixed_rate: bool  # otherwise the first policy sets it
    connect: Callable[[Spec], Robot]
    calibration: Calibration | None = None
    cameras: list[Camera] = field(default_factory=list)
    poses: Poses = field(default_factory=Poses)
    recorder: Callable[[Spec], Recorder] | None = None
    recording: str | None = None  # where to, for the status
    instructs: bool = False  # whether the robot's readings say what is to be done
    start: bool = False
    restart: bool = False  # begin another episode whenever the robot ends one
    episodes: float = math.inf
    seconds: float = math.inf
    inference_delay: float = 0.0
    seed: int = 0


@dataclass
class _Worker:
    name: str
    child: Child
    loaded: Loaded | None = None  # once it is ready


class Daemon:
    def __init__(self, setup: Setup) -> None:
        self.page: str | None = None
        self.timings = Timings()
        self._setup = setup
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answers: deque[Callable[[Answer], None]] = deque()  # for the orders that are on their way
        self._after_tick: list[Callable[[], None]] = []
        self._children: list[Child] = []
        self._previous: str | None = None
        self._swap: tuple[_Worker, Future[Status]] | None = None
        self._tick: Tick | None = None
        self._tick_is_outdated = False  # by an order that was carried out since
        self._episodes = Episodes(None)
        self._asked_at = self._watchdog_at = 0.0
        self._reload_at = math.inf
        self._attempt = 0
        self._camera_fault_sent = self._ending = self._control_ended = False

    # These three may be called from any thread.

    def command(self, name: str, argument: str = "") -> Status:
        """Do what the operator asks, and return the status once it has taken effect."""
        result: Future[Status] = Future()
        self._events.put(partial(self._command, name, argument, result))
        return result.result(_ANSWER_SECONDS)

    def shut_down(self) -> None:
        """Also safe in a signal handler."""
        self._ending = True
        self._events.put(lambda: None)

    def images(self) -> dict[str, Pixels]:
        own = self._tick.reading.images if self._tick else {}
        return own | {camera.name: camera.frame() for camera in self._setup.cameras}

    def run(self, ready: Callable[[], None]) -> Status:
        """Returns with the arm holding still. `ready` is called once all is checked, before anything moves."""
        try:
            self._attach()
            ready()
            notify_systemd("READY=1")
            if self._setup.start:
                self._start(lambda answer: self._refuse(answer.refusal))
            until = time.monotonic() + self._setup.seconds
            self._handle_until(lambda: time.monotonic() > until or self._episodes.count >= self._setup.episodes)
        finally:
            self._detach()
        return self._status()

    def _attach(self) -> None:
        setup = self._setup
        sizes = {camera.name: camera.wait_until_open() for camera in setup.cameras}
        self._offered = msgspec.structs.replace(setup.robot, cameras=setup.robot.cameras | sizes)
        self._worker = self._spawn(setup.policy)
        self._handle_until(lambda: self._worker.loaded is not None)
        if self._worker.loaded is None:
            raise KeyboardInterrupt
        policy = self._worker.loaded.spec
        # A simulator draws its cameras at the size that the policy was trained on.
        drawn = {name: policy.cameras.get(name, size) for name, size in setup.robot.cameras.items()}
        self._offered = msgspec.structs.replace(
            self._offered, fps=setup.robot.fps if setup.fixed_rate else policy.fps, cameras=drawn | sizes
        )
        require_fit(setup.policy, self._worker.loaded, self._offered, setup.calibration, setup.instructs)
        self._spec = msgspec.structs.replace(self._offered, units=self._offered.units or policy.units)
        self._episodes = Episodes(partial(setup.recorder, self._spec) if setup.recorder else None)
        self._control = self._child(self._from_control, run_control, setup.connect, self._spec, setup.poses)
        self._handle_until(lambda: self._tick is not None)
        if self._tick is None:
            raise KeyboardInterrupt

    def _detach(self) -> None:
        notify_systemd("STOPPING=1")
        self._ending = True
        if self._tick is not None:
            self._control.send(QUIT)
            deadline = time.monotonic() + _EXIT_SECONDS
            while not self._control_ended and time.monotonic() < deadline:
                self._handle_one(timeout=0.1)
        for child in self._children:
            child.kill()
        self._episodes.finish()

    def _handle_until(self, done: Callable[[], bool]) -> None:
        while not (self._ending or done()):
            self._handle_one(timeout=0.1)
            if time.monotonic() > self._reload_at:
                self._worker, self._reload_at = self._spawn(self._worker.name), math.inf

    def _handle_one(self, timeout: float) -> None:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        event()

    def _child(self, handler: Callable[[Child, Any], None], target: Callable[..., None], *arguments: object) -> Child:
        child = Child(lambda child, message: self._events.put(partial(handler, child, message)), target, *arguments)
        self._children = [*(other for other in self._children if other.process.poll() is None), child]
        return child

    def _spawn(self, name: str) -> _Worker:
        load = partial(self._setup.load, name, offered=self._offered)
        return _Worker(name, self._child(self._from_worker, run_inference, load, self._setup.inference_delay))

    def _from_control(self, _: Child, message: Tick | Answer | Ended) -> None:
        if isinstance(message, Tick):
            self._on_tick(message)
        elif isinstance(message, Answer):
            self._tick_is_outdated = True
            self._answers.popleft()(message)
        else:
            asked, self._ending, self._control_ended = self._ending, True, True
            if message.reason and not asked:
                raise UserError(f"The control process ended. {message.reason}" if self._tick else message.reason)

    def _on_tick(self, tick: Tick) -> None:
        before, self._tick, self._tick_is_outdated = self._tick, tick, False
        self.timings.add(tick)
        if tick.state == "running" and not self._camera_fault_sent and (problem := self._camera_problem()):
            self._camera_fault_sent = True
            self._order(Fault("camera", problem))
        if tick.new_step and self._worker.loaded and not self._camera_fault_sent:
            self._observe(tick, self._worker.loaded)
        self._episodes.add(tick, self.images, self._worker.name)

        if before is None or (tick.state, tick.fault, tick.torque) != (before.state, before.fault, before.torque):
            detail = f" {tick.fault.detail}" if tick.fault else ""
            fault = tick.fault and tick.fault.name
            log(
                "state",
                f"{tick.state}, torque {tick.torque}.{detail}",
                state=tick.state,
                torque=tick.torque,
                fault=fault,
            )
            if fault == "inference" and before and not before.fault and self._worker.loaded:
                self._worker.child.kill()  # It is loaded again when its end is noticed.
        if tick.reading.success is not None:
            self._episodes.close(tick.reading.success)
            if self._setup.restart and self._episodes.count < self._setup.episodes and not self._ending:
                self._start(lambda answer: self._refuse(answer.refusal))
        if self._setup.restart and tick.fault:
            self._ending = True
        while self._after_tick:
            self._after_tick.pop(0)()
        if time.monotonic() > self._watchdog_at:  # Only a tick proves that both processes are alive.
            self._watchdog_at = time.monotonic() + 1
            notify_systemd(f"WATCHDOG=1\nSTATUS={tick.state}")

    def _observe(self, tick: Tick, policy: Loaded) -> None:
        if not tick.ask and policy.timing.history == 1:
            return
        images = {name: rgb[None, None] for name, rgb in self.images().items()}
        said = np.array([tick.reading.instruction], object) if policy.spec.needs_instruction else None
        frame = Observation(tick.reading.state[None, None], images, instruction=said)
        if tick.ask and tick.ask.attempt != self._attempt:
            self._attempt, self._history = tick.ask.attempt, History(policy.spec, policy.timing, 1)
            self._history.start(_ONE, episode_seeds(Purpose.REPORT, self._setup.seed, 1, tick.episode - 1), frame)
        self._history.record(_ONE, frame)
        if tick.ask:
            self._asked_at = time.monotonic()
            self._worker.child.send((tick.ask, self._history.observation(_ONE, np.array([int(tick.ask.step)]))))

    def _camera_problem(self) -> str | None:
        used = self._worker.loaded.spec.cameras if self._worker.loaded else ()
        return next(filter(None, (camera.problem() for camera in self._setup.cameras if camera.name in used)), None)

    def _from_worker(self, child: Child, message: Loaded | Chunk | Ended) -> None:
        if self._swap and child is self._swap[0].child:
            assert not isinstance(message, Chunk)
            self._finish_swap(message)
        elif child is not self._worker.child or self._ending:
            return
        elif isinstance(message, Chunk):
            self._control.send(message)
            self.timings.inference_ms.append(1000 * (time.monotonic() - self._asked_at))
        elif isinstance(message, Loaded):
            if self._tick and (misfit := self._misfit(self._worker.name, message)):  # It changed since it was checked.
                log("policy", misfit)
                child.kill()
            else:
                self._worker.loaded = message
        elif self._tick is None:
            raise UserError(f"Cannot run {self._worker.name}. {message.reason}")
        else:
            if self._worker.loaded:
                self._order(Fault("inference", f"The policy stopped. {message.reason}"))
            self._reload_at = time.monotonic() + (0 if self._worker.loaded else _RELOAD_SECONDS)
            self._worker.loaded = None

    def _misfit(self, name: str, policy: Loaded) -> str | None:
        try:
            robot = self._offered if policy.spec.units is None else self._spec
            require_fit(name, policy, robot, self._setup.calibration, self._setup.instructs)
        except UserError as error:
            return str(error)
        return None

    def _command(self, name: str, argument: str, result: Future[Status]) -> None:
        def answered(answer: Answer) -> None:
            if answer.refusal:
                result.set_exception(UserError(answer.refusal))
            else:  # The tick that follows an answer is the first to show its effect.
                self._after_tick.append(lambda: result.set_result(self._status()))

        def stopped(answer: Answer) -> None:
            try:
                if name != "stop":
                    self._episodes.mark(name == "success")
                elif self._tick and self._tick.state == "running":
                    self._episodes.override()
            except UserError as error:
                answer = Answer(str(error))
            answered(answer)

        actions: dict[str, Callable[[], None]] = {
            "status": lambda: result.set_result(self._status()),
            "start": lambda: self._start(answered),
            "park": lambda: self._order("park", answered),
            "release": lambda: self._order("release", answered),
            **dict.fromkeys(("stop", "success", "failure"), lambda: self._order("stop", stopped)),
            "swap": lambda: self._begin_swap(argument, result),
            "rollback": lambda: self._begin_swap(self._previous, result),
        }
        try:
            self._refuse("The daemon is shutting down." if self._ending else None)
            look_up("command", name, actions)()
        except UserError as error:
            result.set_exception(error)

    def _start(self, then: Callable[[Answer], None]) -> None:
        policy = self._worker.loaded
        if policy is None or self._swap:
            raise UserError("The policy is being loaded. Try again in a moment.")
        self._refuse(self._camera_problem())
        self._camera_fault_sent = False
        self._order(Start(policy.timing, _PATIENCE_SECONDS + _PATIENCE_CHUNKS * policy.seconds, policy.reflex), then)

    def _order(self, order: Order, then: Callable[[Answer], None] = lambda _: None) -> None:
        self._answers.append(then)
        self._control.send(order)

    def _begin_swap(self, name: str | None, result: Future[Status]) -> None:
        if not name:
            raise UserError(
                "There is no earlier policy to go back to." if name is None else "Name the policy to swap in."
            )
        if (
            self._swap
            or self._answers
            or self._tick_is_outdated
            or (self._tick and self._tick.state in ("homing", "running"))
        ):
            raise UserError("Policies are swapped between episodes, one at a time. Stop the arm first.")
        self._swap = self._spawn(name), result

    def _finish_swap(self, message: Loaded | Ended) -> None:
        assert self._swap is not None
        (candidate, result), self._swap = self._swap, None
        if isinstance(message, Ended) or (refusal := self._misfit(candidate.name, message)):
            candidate.child.kill()
            reason = message.reason if isinstance(message, Ended) else refusal
            result.set_exception(UserError(f"{reason} The policy is still {self._worker.name}."))
            return
        self._worker.child.kill()
        self._previous, self._worker, candidate.loaded = self._worker.name, candidate, message
        self._reload_at = math.inf
        log("policy", f"The policy is now {candidate.name}.", policy=candidate.name)
        result.set_result(self._status())

    @staticmethod
    def _refuse(reason: str | None) -> None:
        if reason:
            raise UserError(reason)

    def _status(self) -> Status:
        tick, timings, episodes = self._tick, self.timings, self._episodes
        assert tick is not None
        return Status(
            state=tick.state,
            fault=tick.fault,
            torque=tick.torque,
            policy=self._worker.name,
            previous_policy=self._previous,
            joints=dict(zip(self._spec.state, tick.reading.state.tolist(), strict=True)),
            units=self._spec.units,
            camera_age_ms={camera.name: 1000 * camera.age() for camera in self._setup.cameras},
            episodes=episodes.count,
            successes=episodes.successes,
            failures=episodes.failures,
            ticks=timings.ticks,
            limited_ticks=timings.limited,
            lateness_p99_ms=timings.lateness_p99_ms(),
            lateness_max_ms=timings.worst_ms,
            inference_ms=median(timings.inference_ms) if timings.inference_ms else None,
            pace=tick.pace,
            bad_replies=tick.bad_replies,
            recording=self._setup.recording,
            recording_error=episodes.recording_error,
            page=None if self._ending else self.page,
        )
