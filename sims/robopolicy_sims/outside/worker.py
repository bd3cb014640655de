"""Gymnasium environments behind one small interface, in this process or, run as a script, in a suite's own Python.

It imports nothing of ours, since a suite's environment has none of it.
"""

import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

type Frame = tuple[np.ndarray, dict[str, np.ndarray]]
"""The state (S,), and RGB images by name."""

_USUAL_STEPS, _USUAL_FPS = 500, 30  # where an environment does not say


class Environments:
    """They are numbered, and each is made when it is first reset."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._suite, _, self._name = name.partition(":")
        self._options = options
        self._envs: dict[int, Any] = {}

    def describe(self) -> dict[str, Any]:
        ((state, images),) = self.reset([0], [0])
        env = self._envs[0]
        if not isinstance(env.action_space, spaces.Box) or len(env.action_space.shape) != 1:
            raise ValueError(f"its actions are {env.action_space}, and a policy gives a vector of numbers")
        self.step([0], np.clip(0, env.action_space.low, env.action_space.high)[None])  # Does it report success?
        return {
            "state_size": len(state),
            "cameras": {name: image.shape[:2] for name, image in images.items()},
            "limits": np.stack([env.action_space.low, env.action_space.high]),
            "fps": round(env.metadata.get("render_fps") or _USUAL_FPS),
            "max_steps": (env.spec and env.spec.max_episode_steps) or _USUAL_STEPS,
            "instruction": getattr(env.unwrapped, "task_description", self._name),
        }

    def reset(self, ids: list[int], seeds: list[int]) -> list[Frame]:
        frames = []
        for number, seed in zip(ids, seeds, strict=True):
            if number not in self._envs:
                self._envs[number] = _MAKERS[self._suite](self._name, render_mode="rgb_array", **self._options)
            env, seed = self._envs[number], int(np.random.SeedSequence(seed).generate_state(1)[0])  # Some take 32 bits.
            np.random.seed(seed)  # noqa: NPY002  Some draw from the global generator,
            env.action_space.seed(seed)  # and some take random actions.
            frames.append(_frame(env.reset(seed=seed)[0]))
        return frames

    def step(self, ids: list[int], actions: np.ndarray) -> list[tuple[Frame, bool, bool, bool]]:
        """Each one's frame, success, terminated and truncated."""
        results = []
        for number, action in zip(ids, actions, strict=True):
            observation, _, terminated, truncated, info = self._envs[number].step(action)
            success = info.get("success", info.get("is_success"))
            if success is None:
                raise ValueError("its steps report neither `success` nor `is_success`")
            results.append((_frame(observation), bool(success), bool(terminated), bool(truncated)))
        return results

    def render(self, ids: list[int]) -> list[np.ndarray]:
        return [self._envs[number].render() for number in ids]

    def expert(self, states: np.ndarray) -> np.ndarray:
        from metaworld.policies import ENV_POLICY_MAP

        script = ENV_POLICY_MAP[self._name]()
        return np.clip([script.get_action(state.astype(float)) for state in states], -1, 1)  # type: ignore[no-any-return]


def _frame(observation: Any, name: str = "pixels") -> Frame:
    if isinstance(observation, dict):
        parts = [_frame(observation[key], key) for key in sorted(observation)]
        return np.concatenate([state for state, _ in parts]), {k: v for _, images in parts for k, v in images.items()}
    values = np.asarray(observation)
    if values.dtype == np.uint8 and values.shape[2:] == (3,):
        return np.zeros(0, np.float32), {name: values}
    return values.astype(np.float32).ravel(), {}


class _MetaWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """With the goal in the observation, and a new start for every seed: Meta-World's own `reset` ignores it."""

    def __init__(self, name: str, render_mode: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE as CLASSES

        if f"{name}-goal-observable" not in CLASSES:
            raise ValueError(f"choose from {', '.join(key.removesuffix('-goal-observable') for key in CLASSES)}")
        env = CLASSES[f"{name}-goal-observable"](seed=0, render_mode=render_mode)
        env._freeze_rand_vec, env.seeded_rand_vec = False, True
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env.seed(seed)  # type: ignore[attr-defined]
        return self.env.reset()


def _nexus(name: str, **options: Any) -> Any:
    return gymnasium.make(f"so101_nexus.mujoco:{name}", **options)


class _Libero(gymnasium.Env[Any, Any]):
    """SUITE/NUMBER, from LIBERO's random starts rather than its fifty fixed ones."""

    metadata = {"render_fps": 20}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (7,))
    _SETTLING_STEPS = 10  # Objects start a little above the table.

    def __init__(self, name: str, render_mode: str, image_size: int = 128) -> None:
        from libero.libero import benchmark, get_libero_path
        from libero.libero.envs import OffScreenRenderEnv

        suite, _, number = name.partition("/")
        task = benchmark.get_benchmark_dict()[suite]().get_task(int(number))
        file = Path(get_libero_path("bddl_files"), task.problem_folder, task.bddl_file)
        self._env = OffScreenRenderEnv(bddl_file_name=str(file), camera_heights=image_size, camera_widths=image_size)
        self.task_description = task.language

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._env.seed(seed)
        self._env.reset()
        return [self.step(np.array([0, 0, 0, 0, 0, 0, -1]))[0] for _ in range(self._SETTLING_STEPS)][-1], {}

    def step(self, action: Any) -> Any:
        seen, reward, _, _ = self._env.step(action)
        self._images = {name: seen[f"{name}_image"][::-1] for name in ("agentview", "robot0_eye_in_hand")}
        state = np.concatenate([seen[f"robot0_{part}"] for part in ("eef_pos", "eef_quat", "gripper_qpos")])
        return {"state": state, **self._images}, reward, False, False, {"success": self._env.check_success()}

    def render(self) -> Any:
        return self._images["agentview"]


_MAKERS: dict[str, Any] = {"gym": gymnasium.make, "metaworld": _MetaWorld, "nexus": _nexus, "libero": _Libero}


def _serve(connection: Connection) -> None:
    """Answers each (method, arguments) with (error, result), until our own parent process closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    environments = Environments(*connection.recv())
    reply: tuple[str | None, Any]
    try:
        while True:
            method, arguments = connection.recv()
            try:
                reply = None, getattr(environments, method)(*arguments)
            except Exception as error:
                reply = f"{type(error).__name__}: {error}", None
            connection.send(reply)
    except (EOFError, ConnectionError):
        os._exit(0)  # Renderers complain when they are torn down in the usual order.


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
