"""PushT, on gym-pusht's own scenes and starts. Its steps and scores are repeated here for a whole batch at once."""

import os
from typing import Any

import numpy as np

from robopolicy.arrays import Floats, Ints, Pixels
from robopolicy.contracts import Observation, Step
from robopolicy.errors import import_extra
from robopolicy.images import resize
from robopolicy.spec import ImageSize, Spec
from robopolicy_sims.request import Request


class PushT:
    """The score is gym-pusht's reward: the overlap with the goal over the 95% that counts as success, at most 1."""

    instruction = "Push the T onto the green outline."
    max_steps = 300

    def __init__(self, request: Request) -> None:
        request.require_no_settings()
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame would greet on standard output
        environment = import_extra("gym_pusht.envs", "pusht").PushTEnv
        self.num_envs = num_envs = request.num_envs
        self.spec = Spec(
            state=("pusher.x", "pusher.y", "block.x", "block.y", "block.angle"),  # the angle is in radians
            action=("pusher.x", "pusher.y"),
            fps=10,
            units="pixels",
            action_mode="absolute",
            cameras=request.cameras_from({"img": (96, 96)}),  # named as in the published demonstrations
            sim_state=("pusher.vx", "pusher.vy"),
        )
        self.action_limits: Floats = np.array([[0, 0], [512, 512]], np.float32)
        self._envs = [environment(obs_type="state") for _ in range(num_envs)]
        self._pusher, self._velocity = np.zeros((2, num_envs, 2))
        self._block = np.zeros((num_envs, 3))  # x, y and angle
        self._overlap, self._steps = np.zeros(num_envs), np.zeros(num_envs, np.int64)

    def reset(self, ids: Ints, seeds: Ints) -> None:
        for env, seed in zip(ids, seeds.tolist(), strict=True):
            scene = self._envs[env]
            self._pusher[env], self._block[env] = np.split(scene.reset(seed=seed)[0], [2])
            for shape in scene.space.shapes:
                shape.collision_type = 1  # Type 0 calls back to count contacts, which takes longer than the physics.
        self._velocity[ids], self._steps[ids] = 0, 0
        self._measure_overlap(ids)

    def step(self, ids: Ints, actions: Floats) -> Step:
        actions, rules = np.clip(actions, *self.action_limits), self._envs[0]
        # Nothing can push the pusher back, so its whole path is known beforehand.
        position, velocity, velocities = self._pusher[ids], self._velocity[ids], []
        for _ in range(int(1 / (rules.dt * rules.control_hz))):
            velocity = velocity + (rules.k_p * (actions - position) - rules.k_v * velocity) * rules.dt
            position = position + velocity * rules.dt
            velocities.append(velocity)
        paths = np.stack(velocities, axis=1).tolist()
        poses = np.array([_follow(self._envs[env], path) for env, path in zip(ids, paths, strict=True)])
        moved = ids[(poses != self._block[ids]).any(axis=1)]
        self._pusher[ids], self._velocity[ids], self._block[ids] = position, velocity, poses
        self._measure_overlap(moved)

        self._steps[ids] += 1
        success = self._overlap[ids] > rules.success_threshold
        score = np.minimum(self._overlap[ids] / rules.success_threshold, 1)
        truncated = ~success & (self._steps[ids] >= self.max_steps)
        return Step(actions, success.astype(np.float32), success, success, truncated, score, np.zeros_like(success))

    def observe(self, ids: Ints, images: bool = True) -> Observation:
        seen = {name: self._draw(ids, size)[:, None] for name, size in self.spec.cameras.items() if images}
        state = np.column_stack([self._pusher[ids], self._block[ids, :2], self._block[ids, 2] % (2 * np.pi)])
        return Observation(state[:, None].astype(np.float32), seen, self._velocity[ids].astype(np.float32))

    def render(self, ids: Ints) -> Pixels:
        return np.stack([resize(self._envs[env].render(), (256, 256)) for env in ids])

    def _measure_overlap(self, ids: Ints) -> None:
        """The share of the goal that each block covers. In the goal's own frame its two bars are upright boxes."""
        import shapely

        if not len(ids):
            return
        scene = self._envs[ids[0]]
        corners = np.array([shape.get_vertices() for shape in scene.block.shapes])  # (2 bars, 4, 2)
        x, y, angle = (self._block[ids] - scene.goal_pose).T[..., None, None]
        placed = corners @ [1, 1j] * np.exp(1j * angle) + (x + 1j * y) * np.exp(-1j * scene.goal_pose[2])
        bars = shapely.polygons(np.stack([placed.real, placed.imag], axis=-1))
        covered = [shapely.area(shapely.clip_by_rect(bars, *bar.min(axis=0), *bar.max(axis=0))) for bar in corners]
        self._overlap[ids] = np.sum(covered, axis=(0, 2)) / np.ptp(corners, axis=1).prod(axis=1).sum()

    def _draw(self, ids: Ints, size: ImageSize) -> Pixels:
        """As the demonstrations were drawn: 96 pixels, and no marker for the action."""
        return resize(np.stack([self._envs[env]._render() for env in ids]), size)


def _follow(scene: Any, velocities: list[list[float]]) -> tuple[float, float, float]:
    """Step one scene with the pusher at each velocity in turn, and return the block's pose."""
    for velocity in velocities:
        scene.agent.velocity = velocity
        scene.space.step(scene.dt)
    return (*scene.block.position, scene.block.angle)
