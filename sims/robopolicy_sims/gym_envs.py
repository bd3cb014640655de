"""Any task as a Gymnasium environment, single or vectorised."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from robopolicy.arrays import Pixels
from robopolicy.contracts import all_ids
from robopolicy.errors import UserError
from robopolicy_sims.arm_task import ArmTask
from robopolicy_sims.request import CameraChoice
from robopolicy_sims.tasks import make_task

type _Values = dict[str, Any]


class TaskVectorEnv(VectorEnv[_Values, np.ndarray, np.ndarray]):
    """Observations hold `state`, `sim_state`, `images.<camera>` and, with `depth`, `depth.<camera>` in metres.

    An ended episode restarts on the next step. `info["instruction"]` is given where it varies between episodes.
    """

    def __init__(
        self,
        task: str,
        num_envs: int,
        cameras: CameraChoice = None,
        render_mode: str | None = None,
        threads: int = 0,
        depth: bool = False,
        **settings: Any,
    ) -> None:
        self.task = make_task(task, num_envs, cameras, threads, **settings)
        if depth and not isinstance(self.task, ArmTask):
            raise UserError(f"The task '{task}' has no depth images.")
        self._depths = self.task.spec.cameras if depth else {}
        self.num_envs, self.render_mode = num_envs, render_mode
        spec = self.task.spec
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": spec.fps,
        }
        self.single_observation_space = spaces.Dict(
            {name: spaces.Box(-np.inf, np.inf, (len(getattr(spec, name)),)) for name in ("state", "sim_state")}
            | {f"images.{name}": spaces.Box(0, 255, (*size, 3), np.uint8) for name, size in spec.cameras.items()}
            | {f"depth.{name}": spaces.Box(0, np.inf, size) for name, size in self._depths.items()}
        )
        self.single_action_space = spaces.Box(*self.task.action_limits)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._ids, self._ended = all_ids(num_envs), np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: _Values | None = None) -> tuple[_Values, _Values]:
        super().reset(seed=seed)
        self._ended[:] = True
        self._restart()
        self._ended[:] = False
        return self._observe()

    def step(self, actions: np.ndarray) -> tuple[_Values, np.ndarray, np.ndarray, np.ndarray, _Values]:
        running = ~self._ended
        reward, (terminated, truncated, success) = np.zeros(self.num_envs), np.zeros((3, self.num_envs), bool)
        if running.any():
            step = self.task.step(self._ids[running], np.asarray(actions)[running])
            reward[running], success[running] = step.reward, step.success
            terminated[running], truncated[running] = step.terminated, step.truncated
        self._restart()
        self._ended = terminated | truncated
        observation, info = self._observe()
        return observation, reward, terminated, truncated, info | {"is_success": success, "_is_success": running}

    def render(self) -> tuple[Any, ...]:
        return tuple(self.task.render(self._ids))

    def _restart(self) -> None:
        if self._ended.any():
            # Below every range in `robopolicy.seeds`, so that training here never meets a reported start.
            self.task.reset(self._ids[self._ended], self.np_random.integers(2**60, size=self._ended.sum()))

    def _observe(self) -> tuple[_Values, _Values]:
        frame = self.task.observe(self._ids)
        images: _Values = {f"images.{name}": pixels[:, 0] for name, pixels in frame.images.items()}
        if isinstance(self.task, ArmTask):
            images |= {
                f"depth.{name}": self.task.world.depth(name, size, self._ids) for name, size in self._depths.items()
            }
        info = {} if frame.instruction is None else {"instruction": frame.instruction}
        return {"state": frame.state[:, 0], "sim_state": frame.sim_state, **images}, info


class TaskEnv(gymnasium.Env[_Values, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, **options: Any) -> None:
        self._batch = TaskVectorEnv(task, 1, **options)
        self.task, self.render_mode = self._batch.task, render_mode
        self.metadata = self.metadata | {"render_fps": self._batch.metadata["render_fps"]}
        self.observation_space, self.action_space = (
            self._batch.single_observation_space,
            self._batch.single_action_space,
        )

    def reset(self, *, seed: int | None = None, options: _Values | None = None) -> tuple[_Values, _Values]:
        super().reset(seed=seed)
        observation, info = self._batch.reset(seed=seed)
        return _first(observation), _first(info)

    def step(self, action: np.ndarray) -> tuple[_Values, float, bool, bool, _Values]:
        observation, reward, terminated, truncated, info = self._batch.step(np.asarray(action)[None])
        info = _first(info) | {"is_success": bool(info["is_success"][0])}
        return _first(observation), float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Pixels:
        return self._batch.render()[0]  # type: ignore[no-any-return]


def _first(batch: _Values) -> _Values:
    return {name: values[0] for name, values in batch.items() if not name.startswith("_")}
