"""PushT, with gym-pusht's own starts and physics so that results compare with published ones."""

import os
from typing import Any, ClassVar

import numpy as np

from robopolicy.arrays import Floats, Ints, Pixels
from robopolicy.contracts import Observation, Step
from robopolicy.errors import import_extra
from robopolicy.images import resize
from robopolicy.spec import ImageSize, Spec


class PushT:
    """The score is gym-pusht's reward: the overlap with the goal over the 95% that counts as success, at most 1."""

    CAMERAS: ClassVar = {"img": (96, 96)}  # named as in the published demonstrations
    instruction = "Push the T onto the green outline."
    max_steps = 300

    def __init__(self, num_envs: int, cameras: dict[str, ImageSize], threads: int) -> None:
        environment = _bare_environment()
        self.num_envs = num_envs
        self.spec = Spec(
            state=("pusher.x", "pusher.y", "block.x", "block.y", "block.angle"),  # the angle is in radians
            action=("pusher.x", "pusher.y"),
            fps=10,
            units="pixels",
            action_mode="absolute",
            cameras=cameras,
            sim_state=("pusher.vx", "pusher.vy"),
        )
        self.action_limits: Floats = np.array([[0, 0], [512, 512]], np.float32)
        self._envs = [environment(obs_type="state") for _ in range(num_envs)]
        self._state = np.zeros((num_envs, len(self.spec.state)), np.float32)
        self._velocity = np.zeros((num_envs, 2), np.float32)
        self._steps = np.zeros(num_envs, np.int64)

    def reset(self, ids: Ints, seeds: Ints) -> None:
        for env, seed in zip(ids, seeds.tolist(), strict=True):
            self._state[env], _ = self._envs[env].reset(seed=seed)
        self._velocity[ids], self._steps[ids] = 0, 0

    def step(self, ids: Ints, actions: Floats) -> Step:
        from pymunk import Vec2d

        actions = np.clip(actions, *self.action_limits)
        poses = np.empty((len(ids), 3))
        for row, (env, action) in enumerate(zip(ids, actions.tolist(), strict=True)):
            # pymunk's own vector gives the same result as an array, in half the time.
            state, _, _, _, info = self._envs[env].step(Vec2d(*action))
            self._state[env], self._velocity[env], poses[row] = state, info["vel_agent"], state[2:]
        overlap, needed = self._overlap(poses), self._envs[0].success_threshold
        success, score = overlap > needed, np.minimum(overlap / needed, 1)
        self._steps[ids] += 1
        truncated = ~success & (self._steps[ids] >= self.max_steps)
        return Step(actions, success.astype(np.float32), success, terminated=success, truncated=truncated, score=score)

    def observe(self, ids: Ints) -> Observation:
        images = {name: self._draw(ids, size)[:, None] for name, size in self.spec.cameras.items()}
        return Observation(self._state[ids, None], images, self._velocity[ids])

    def render(self, ids: Ints) -> Pixels:
        return np.stack([resize(self._envs[env].render(), (256, 256)) for env in ids])

    def _overlap(self, poses: Floats) -> Floats:
        """The share of the goal that a block covers at each pose (B, 3): x, y and angle."""
        import shapely

        any_env = self._envs[0]
        corners = np.array([shape.get_vertices() for shape in any_env.block.shapes]) @ [1, 1j]  # (2 bars, 4)
        x, y, angle = np.vstack([any_env.goal_pose, poses]).T[..., None, None]
        placed = corners * np.exp(1j * angle) + x + 1j * y
        bars = shapely.polygons(np.stack([placed.real, placed.imag], axis=-1))
        goal = shapely.union_all(bars[0], grid_size=1e-9)
        return shapely.area(shapely.intersection(bars[1:], goal)).sum(axis=1) / goal.area  # type: ignore[no-any-return]

    def _draw(self, ids: Ints, size: ImageSize) -> Pixels:
        """As the demonstrations were drawn: 96 pixels, and no marker for the action."""
        return resize(np.stack([self._envs[env]._render() for env in ids]), size)


def _bare_environment() -> Any:
    """gym-pusht's class without its scoring and its count of contacts, which take longer than its physics."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame would greet on standard output
    skipped = {"_get_coverage": lambda self: 0.0, "_handle_collision": lambda *_: None}
    return type("BarePushT", (import_extra("gym_pusht.envs", "pusht").PushTEnv,), skipped)
